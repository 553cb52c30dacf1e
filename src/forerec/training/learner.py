"""A model with its optimizers: their first values, and one step."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from forerec.data import Batch
from forerec.graphs import graphed
from forerec.models import DeepFM
from forerec.models.base import ClickModel
from forerec.optim import RowWiseAdagrad
from forerec.sparse import KeyedJaggedTensor
from forerec.tables import dense_parameters, mean_loss, named_tables, unwrap
from forerec.training.measuring import labels_of
from forerec.training.penalty import RowPenalty, penalties_of
from forerec.training.recipe import Recipe

# Far above the usual 1e-8, so that rounding noise is not blown up into whole steps that differ between plans.
DENSE_EPS = 1e-5
# Times the learning rates: a linear weight has further to go than one of a row's many values.
LINEAR_RATE = 4


class Learner:
    def __init__(self, model: nn.Module, recipe: Recipe, seed: int) -> None:
        self.model, self.recipe, self.seed = model, recipe, seed
        self.module = cast(ClickModel, unwrap(model))
        linear = {id(p) for name, p in self.module.named_parameters() if name.startswith("linear.")}
        groups = [
            {"name": name, "params": [p for p in dense_parameters(model) if (id(p) in linear) == is_linear]}
            for name, is_linear in (("deep", False), ("linear.", True))
        ]
        self.tables = RowWiseAdagrad(model, lr=recipe.table_lr, eps=recipe.table_eps / recipe.batch_size)
        self.dense = torch.optim.Adam(
            [group for group in groups if group["params"]], recipe.dense_lr, eps=DENSE_EPS, fused=True
        )
        self.optimizers: list[torch.optim.Optimizer] = [self.tables, self.dense]
        self._learn = graphed(model, self._take_step)

    @torch.no_grad()
    def restart(self, base_logit: float, tables: bool) -> None:
        """Give all but a solved linear term its first values. New tables have theirs already."""
        torch.manual_seed(self.seed)
        for layer in self.module.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()
        self.module.output.bias.fill_(0.0 if self.recipe.solve_linear else base_logit)
        if isinstance(self.module, DeepFM):  # In the others, this would cut the tables off from the loss.
            self.module.output.weight.zero_()
        if self.module.linear is not None and not self.recipe.solve_linear:
            self.module.linear.reset_parameters()
        for key, table in named_tables(self.model).items():
            if tables and not (self.recipe.solve_linear and key.startswith("linear.")):
                table.reset(table.seed)
        self.dense.state.clear()

    @torch.no_grad()
    def use_deep_part(self, used: bool) -> None:
        if self.module.linear is not None:
            self.module.linear.gate.fill_(used)

    def step(self, batch: Batch, rate: float, penalty: float, shares: RowPenalty | None) -> Tensor:
        """Train on a batch at `rate` times the learning rates. Returns the sum of its log losses."""
        linear_rate = 0 if self.recipe.solve_linear else LINEAR_RATE
        for optimizer, lr in zip(self.optimizers, (self.recipe.table_lr, self.recipe.dense_lr), strict=True):
            for group in optimizer.param_groups:
                group["lr"] = lr * rate * (linear_rate if group["name"].startswith("linear.") else 1)
        weights = None if shares is None else penalty * shares.of_bags(batch.sparse)
        return self._learn(batch.dense, batch.sparse, labels_of(batch), batch.total, weights)

    def _take_step(
        self, dense: Tensor, sparse: KeyedJaggedTensor, labels: Tensor, total: int, weights: Tensor | None
    ) -> Tensor:
        """The part that a CUDA graph can hold. `weights` are those of the bags' penalties."""
        pooled: list[Tensor] = []
        with (
            self.module.tables.register_forward_hook(lambda _, __, out: pooled.append(out.values())),
            torch.autocast(dense.device.type, torch.bfloat16, enabled=self.recipe.bf16, cache_enabled=False),
        ):
            logits = self.model(dense, sparse).float()
        losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
        penalised = losses if weights is None else losses + penalties_of(pooled[0], weights)
        mean_loss(penalised, self.model, total).backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return losses.detach().sum()
