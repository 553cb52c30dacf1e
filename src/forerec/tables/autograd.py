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
    if (
        collection.optimizer is not None
    ):  # Nothing flows to the tables: one of them is enough to be called back.
        tables = [tables[int(trainable.argmax())]]
    return _Lookup.apply(collection, lookup, trainable, weights, *tables)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, collection: "Collection", lookup: Lookup, trainable: np.ndarray, weights: Any, *tables: Any
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.collection, ctx.lookup, ctx.trainable, ctx.tables = collection, lookup, trainable, len(tables)
        ctx.weights = None if weights is None else len(weights)
        return tuple(lookup.take_outputs())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[Any, ...]:
        collection, lookup, trainable = ctx.collection, ctx.lookup, ctx.trainable
        if lookup is None:
            raise UsageError("backward ran twice through one lookup: pass retain_graph=True the first time")
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.lookup = None  # A kept loss must not keep its batch's ids.
        deferred = collection.optimizer is not None
        if trainable.any() and not deferred and (collection.sharded or ctx.tables < len(trainable)):
            raise UsageError(
                f"nothing would train the tables {[table.spec.name for table in collection.tables]}: build a "
                "forerec.optim optimizer for the model and keep it, or freeze them with requires_grad_(False)"
            )
        contribution, selected = lookup.backward(given, trainable)
        path, tables = lookup.route.path, [None] * ctx.tables
        if deferred and trainable.any():
            collection.drop_cleared_gradients()
            path.gradients.add(contribution)
            for table in np.flatnonzero(trainable).tolist():
                collection.routed[table].mark_gradient()
        elif trainable.any() and contribution.received[2]:
            alone = path.new_gradients()
            alone.add(contribution)
            tables = path.updater.dense_gradients(alone.summed(), trainable)
        weights = None
        if selected is not None and ctx.weights is not None:
            weights = selected.new_zeros(ctx.weights).index_add_(0, lookup.route.selection.origin, selected)
        return None, None, None, weights, *tables
