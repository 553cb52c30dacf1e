"""A model with its optimizers: their first values, and one step."""

import contextlib
import inspect
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from forerec.data import Batch, Encoder
from forerec.graphs import graphed
from forerec.models.base import ClickModel
from forerec.models.description import Architecture
from forerec.optim import RowWiseAdagrad
from forerec.sparse import KeyedJaggedTensor
from forerec.tables import communicator_of, dense_parameters, named_tables, unwrap
from forerec.training.measuring import labels_of
from forerec.training.recipe.choice import Recipe
from forerec.training.recipe.evidence import DENSE, USUAL
from forerec.training.recipe.penalty import RowPenalty
from forerec.training.recipe.rates import layer_gains, table_rates

# The loss of a step is its rows' sum over this number, so optimizer state means the same at any batch size.
UNIT = 1024
# Far above the usual 1e-8, so that rounding noise is not blown up into whole steps that differ between plans.
DENSE_EPS = 1e-5
LINEAR_RATE = 12  # Times `dense_lr`: a linear weight has further to go than one of a layer's many.
_LINEAR_TABLES = "linear.tables"


class Adam(torch.optim.Adam):
    """Torch's, without the wrappers that import its compiler, which takes longer than many runs train."""

    add_param_group = inspect.unwrap(torch.optim.Adam.add_param_group)
    zero_grad = inspect.unwrap(torch.optim.Adam.zero_grad)
    state_dict = inspect.unwrap(torch.optim.Adam.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Adam.load_state_dict)
    step = torch.no_grad()(inspect.unwrap(torch.optim.Adam.step))


class Learner:
    def __init__(
        self,
        model: nn.Module,
        architecture: Architecture,
        recipe: Recipe,
        encoder: Encoder,
        uses: Mapping[str, np.ndarray],
        rows: int,
        linear_penalties: Mapping[str, float],
    ) -> None:
        """`uses` counts each feature's rows in all the `rows` that the model has had or will get."""
        self.model, self.module, self.recipe, self._rows = model, unwrap(model), recipe, rows
        self._objective, comm = encoder.objective, communicator_of(model)
        self._scale = (1 if comm is None else comm.world_size) / UNIT  # Ranks average their gradients.
        self._mean_weight = encoder.moments[encoder.weight][0] if encoder.weight else 1.0
        has_linear = isinstance(self.module, ClickModel) and self.module.linear is not None
        groups: dict[str, list[Tensor]] = {"layers": [], "linear": []}
        dense = set(dense_parameters(model))
        for name, parameter in self.module.named_parameters():
            if parameter in dense and parameter.requires_grad:
                groups["linear" if has_linear and name.startswith("linear.") else "layers"].append(parameter)
        self.tables = RowWiseAdagrad(model)
        self.dense = Adam(
            [{"name": k, "params": own} for k, own in groups.items()], eps=DENSE_EPS, fused=True
        )
        self.optimizers: list[torch.optim.Optimizer] = [self.tables, self.dense]
        device = next(iter(dense), torch.empty(0)).device
        own = {name: linear_penalties.get(name, USUAL) for name in (DENSE, *encoder.keys)}
        self._dense_penalty = own.pop(DENSE)
        linear = {
            key: own[table.spec.name]
            for key, table in named_tables(model).items()
            if has_linear and key.startswith(_LINEAR_TABLES)
        }
        self._rates = table_rates(model, recipe, uses, linear, architecture.has_pairs)
        strengths = torch.tensor([*own.values()], device=device) * self._scale
        self._others = {_LINEAR_TABLES: strengths} if has_linear else {}
        self._row_penalty = None
        if recipe.epochs > 1:  # In a single pass, no row is fitted twice to one sample.
            self._row_penalty = RowPenalty(self.module, encoder.features, uses, device)
        self._uses = uses
        self._pace: tuple[float, float] | None = None
        # A user's forward may need the host.
        self._learn = self._take_step if architecture.is_custom else graphed(model, self._take_step)

    def start(self, seed: int) -> None:
        """Give a built-in model's layers first values that depend on the seed alone."""
        if isinstance(self.module, ClickModel):
            torch.manual_seed(seed)
            self.module.start_from(self._objective.first_outputs, layer_gains(self.module, self._uses))

    def set_pace(self, rate: float, penalty: float) -> None:
        """From now on, train at `rate` times the learning rates, and under this penalty."""
        if self._pace == (rate, penalty):
            return
        self._pace = rate, penalty
        for group in self.tables.param_groups:
            own = self._rates[group["name"]]
            group["lr"], group["eps"] = rate * own.lr, own.eps_at(penalty) / UNIT
        layers, linear = self.dense.param_groups
        layers["lr"] = rate * self.recipe.rate**4 * self.recipe.dense_lr
        linear["lr"] = rate * self.recipe.rate * self.recipe.dense_lr * LINEAR_RATE
        if self._row_penalty is not None:
            linear["weight_decay"] = self._dense_penalty * self.recipe.batch_size / self._rows / UNIT

    def step(self, batch: Batch) -> Tensor:
        """Train on a batch. Returns [2, labels]: the weighted sums of losses, and the sums of weights."""
        assert self._pace is not None
        labels = self._objective.in_output_units(labels_of(batch))
        weights = None if batch.weights is None else batch.weights / self._mean_weight
        bags = None if self._row_penalty is None else self._row_penalty.of_bags(batch.sparse)
        return self._learn(batch.dense, batch.sparse, labels, weights, bags, self._pace[1])

    def _take_step(
        self,
        dense: Tensor,
        sparse: KeyedJaggedTensor,
        labels: Tensor,
        weights: Tensor | None,
        bags: Tensor | None,
        penalty: float,
    ) -> Tensor:
        """The part that a CUDA graph can hold. `bags` has their shares of the penalty."""
        with contextlib.ExitStack() as stack:
            if self._row_penalty is not None and bags is not None:
                stack.enter_context(self._row_penalty.applied(bags, penalty * self._scale, self._others))
            if self.recipe.bf16:
                stack.enter_context(torch.autocast(dense.device.type, torch.bfloat16, cache_enabled=False))
            outputs = self._objective.checked(self.model(dense, sparse), len(dense)).float()
        losses, shares = self._objective.losses(outputs, labels, weights)
        (losses.sum() * self._scale).backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack([losses.detach().sum(0), shares.sum(0)])
