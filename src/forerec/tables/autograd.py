"""Puts a lookup into the autograd graph."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from forerec.errors import UsageError
from forerec.exchange import Lookup
from forerec.sparse import KeyedJaggedTensor

if TYPE_CHECKING:
    from forerec.tables.collection import Collection


def track(collection: "Collection", lookup: Lookup, features: KeyedJaggedTensor) -> Sequence[torch.Tensor]:
    tables = collection.routed_weights()
    trainable = np.array([weight.requires_grad for weight in tables])
    weights = features.weights() if lookup.route.learns_weights else None
    return _Lookup.apply(collection, lookup, trainable, weights, *tables)


def _asked_for(edges: Sequence[tuple[Any, int]]) -> np.ndarray:
    try:
        return np.array([node is not None and torch._C._will_engine_execute_node(node) for node, _ in edges])
    except RuntimeError:
        raise UsageError(
            "torch.autograd.grad cannot give the gradient of a table that has a forerec.optim optimizer: "
            "it exists only within step()"
        ) from None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, collection: "Collection", lookup: Lookup, trainable: np.ndarray, weights: Any, *tables: Any
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.collection, ctx.lookup, ctx.trainable, ctx.tables = collection, lookup, trainable, len(tables)
        ctx.deferred = collection.optimizer is not None
        ctx.weights = None if weights is None else len(weights)
        return tuple(lookup.take_outputs())

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[Any, ...]:
        collection, lookup, trainable = ctx.collection, ctx.lookup, ctx.trainable
        if lookup is None:
            raise UsageError("backward ran twice through one lookup: pass retain_graph=True the first time")
        if torch.is_grad_enabled():
            raise UsageError(
                "a lookup has no second derivative: use create_graph=True with torch.autograd.grad, "
                "and ask only for the gradients of dense parameters and dense inputs"
            )
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.lookup = None  # A kept loss must not keep its batch's ids.
        deferred = collection.optimizer is not None
        if not deferred and trainable.any() and (collection.sharded or ctx.deferred):
            raise UsageError(
                f"nothing would train the tables {[table.spec.name for table in collection.tables]}: build a "
                "forerec.optim optimizer for the model and keep it, or freeze them with requires_grad_(False)"
            )
        if deferred and not torch.autograd._is_checkpoint_valid():  # Only some gradients were asked for.
            trainable = _asked_for(ctx.next_functions[-ctx.tables :])
        contribution, selected = lookup.backward(given, trainable)
        path, tables = lookup.route.path, [None] * ctx.tables
        trained = np.flatnonzero(trainable).tolist()
        if deferred and trained:
            collection.drop_cleared_gradients()
            path.gradients.add(contribution)
            for table in trained:
                collection.routed[table].mark_gradient()
        elif trained and contribution.received[2]:
            alone = path.new_gradients()
            alone.add(contribution)
            tables = path.updater.dense_gradients(alone.summed(), trainable)
        weights = None
        if selected is not None and ctx.weights is not None:
            weights = selected.new_zeros(ctx.weights).index_add_(0, lookup.route.selection.origin, selected)
        return None, None, None, weights, *tables
