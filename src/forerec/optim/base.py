"""What the four table optimizers share."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from forerec.errors import InputError, UsageError
from forerec.exchange import Settings
from forerec.specs import DataType, Rule
from forerec.storage import derive_seed
from forerec.tables import Collection, Table, named_collections, named_tables

_GLOBAL_HOOKS = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
_EXACT = DataType.FP32


class TableOptimizer(torch.optim.Optimizer):
    """Updates a model's tables in `step()`, from the gradients that backward left with their ids.

    There is one parameter group for each table, with the table's key as its "name". Freeze a table with
    `table.requires_grad_(False)`. A row's state lives with the row, wherever that is.
    """

    rule: ClassVar[Rule]
    _step_supports_amp_scaling = True  # So that a GradScaler shows itself to `step`, which refuses it.

    def __init__(self, model: nn.Module, defaults: dict[str, Any], unsupported: dict[str, Any]) -> None:
        if unsupported:
            raise InputError(
                f"{self._title} takes {sorted(defaults)}, and does not support {sorted(unsupported)}"
            )
        if not isinstance(model, nn.Module):
            raise InputError(f"{self._title} takes the model itself, not its parameters")
        self._tables = named_tables(model)
        self._collections = list(named_collections(model).values())
        if not self._tables:
            raise InputError(f"{self._title} found no forerec tables in the model")
        self.param_groups = []
        super().__init__([{"params": [t.weight], "name": key} for key, t in self._tables.items()], defaults)
        for group in self.param_groups:
            self._settings(group, 1)
        for collection in self._collections:
            collection.attach(self, self.rule)

    @property
    def _title(self) -> str:
        return f"forerec.optim.{type(self).__name__}"

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self.param_groups) == len(self._tables):
            raise UsageError(
                f"{self._title} has one group for each table: give other parameters a torch optimizer"
            )
        self.param_groups.append({**self.defaults, **param_group})

    def _number(self, group: dict[str, Any], name: str, value: Any, limit: float = math.inf) -> float:
        if not 0 <= value < limit:
            raise InputError(
                f"{self._title}: table {group['name']!r} has {name} {value}, outside [0, {limit})"
            )
        return float(value)

    def _settings(self, group: dict[str, Any], step: int) -> tuple[float, float, float, float]:
        """The learning rate, epsilon and betas that the kernel uses in a table's step number `step`."""
        return self._number(group, "lr", group["lr"]), self._number(group, "eps", group.get("eps", 0)), 0, 0

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        hooked = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks or any(_GLOBAL_HOOKS)
        if hooked or torch.autograd._profiler_enabled():
            return self.profile_hook_step(TableOptimizer._step)(self, closure)
        return self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]  # Torch's wrapper would add a tenth to a small step.

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        if hasattr(self, "found_inf"):
            raise UsageError("a GradScaler cannot see the gradients of tables: use forerec.optim.LossScaler")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups = dict(zip(self._tables.values(), self.param_groups, strict=True))
        for collection in self._collections:
            self._update(collection, groups)
        return loss

    def _update(self, collection: Collection, groups: dict[Table, dict[str, Any]]) -> None:
        if collection.optimizer is not self:
            raise UsageError(f"a newer optimizer has taken over the tables of this {self._title}")
        collection.drop_cleared_gradients()
        path = collection.data_path()
        touched = path.gradients.touched().tolist()
        settings = self._all_settings(collection.routed, groups)
        with path.changing(stepped=True):
            if any(touched):
                path.updater.apply(self.rule, path.gradients, settings)
            for table, has_gradient in zip(collection.routed, touched, strict=True):
                vars(table)["steps"] += has_gradient  # Past nn.Module's slow __setattr__.

    def _all_settings(self, tables: list[Table], groups: dict[Table, dict[str, Any]]) -> list[Settings]:
        """Neighbouring tables mostly have the very same options, which are then checked once."""
        result, last = [], None
        for table in tables:
            group = groups[table]
            options = id(group["lr"]), id(group.get("eps")), id(group.get("betas")), table.steps
            if options != last:
                last, numbers = options, self._settings(group, table.steps + 1)
            result.append((_noise(table), *numbers))
        return result

    def zero_grad(self, set_to_none: bool = True) -> None:
        for collection in self._collections:
            collection.data_path().gradients.clear()
            for weight in collection.routed_weights():
                weight.grad = None

    def settings_dict(self) -> dict[str, Any]:
        """A state dict without the rows' state, which checkpoints stream with the rows."""
        return {"state": {}, "param_groups": [{**g, "params": [n]} for n, g in enumerate(self.param_groups)]}

    def load_settings_dict(self, packed: dict[str, Any]) -> None:
        for group, saved in zip(self.param_groups, packed["param_groups"], strict=True):
            group.update(saved, params=group["params"], name=group["name"])

    def state_dict(self) -> dict[str, Any]:
        """As torch's, for unsharded tables. `forerec.save` stores any."""
        if any(collection.sharded for collection in self._collections):
            raise UsageError("a state dict cannot hold the state of sharded tables: use forerec.save")
        states = [
            {
                "step": table.steps,
                "seed": table.seed,
                **collection.data_path().owner.stores[0].matrices(part)[1],
            }
            for collection in self._collections
            for part, table in enumerate(collection.tables)
        ]
        return {**self.settings_dict(), "state": dict(enumerate(states))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own, given = self.state_dict()["state"], state_dict["state"]
        if _shapes(given) != _shapes(own):
            raise InputError(f"{self._title} has the state {_shapes(own)}, not {_shapes(given)}")
        self.load_settings_dict(state_dict)
        for number, table in enumerate(self._tables.values()):
            table.steps, table.first.seed = int(given[number]["step"]), int(given[number]["seed"])
            for name in own[number].keys() - {"step", "seed"}:
                own[number][name].copy_(given[number][name])


def _shapes(states: dict[int, dict[str, Any]]) -> dict[int, dict[str, list[int]]]:
    return {
        n: {name: list(getattr(v, "shape", ())) for name, v in state.items()} for n, state in states.items()
    }


def _noise(table: Table) -> int:
    """The key of this step's stochastic rounding."""
    return 0 if table.spec.data_type is _EXACT else derive_seed(~table.seed, table.steps)
