"""One table of a collection."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from forerec.errors import InputError, UsageError
from forerec.handles import Handle
from forerec.specs import EmbeddingConfig, Placement, Rule, TableSpec, state_widths, whole_placement
from forerec.storage import DTYPES, FirstValues, Part, RowBlock, Store, allocate, stored_as
from forerec.tables.gradient import Elsewhere, Gradient, have_gradients, mark_gradients


def new_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


class Table(nn.Module):
    """One table's weight and records. Calling its collection looks rows up."""

    _collection: Any  # The one that this table is in.

    def __init__(
        self,
        collection: nn.Module,
        config: EmbeddingConfig,
        spec: TableSpec,
        device: torch.device,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        vars(self)["_collection"] = collection  # Not as a submodule.
        self.config, self.spec = config, spec
        self.placement: Placement = whole_placement(spec)
        self.first = FirstValues(config, new_seed() if seed is None else seed)
        self._steps = 0  # While the collection has no program.
        self.sharded = False
        self._parameters["weight"] = nn.Parameter(self.new_weights(device), spec.data_type.trains)
        self.loaded = True  # False while a quantised table from the meta device waits for its rows.
        self.gradient = Gradient(self)

    @property
    def stored(self) -> Any:
        """The parameter: the rows as they are stored or, once the table is sharded, a handle."""
        return self._parameters["weight"]

    @property
    def weight(self) -> Any:
        """The rows. If they are sharded or packed into bytes, a handle that only has their shape."""
        stored: Any = self._parameters["weight"]
        if stored.dtype is torch.uint8:
            return self._handle(stored.device, False)
        return stored

    @weight.setter
    def weight(self, parameter: nn.Parameter) -> None:
        self.register_parameter("weight", parameter)

    def _handle(self, device: torch.device, requires_grad: bool) -> nn.Parameter:
        spec = self.spec
        shape = min(spec.rows, 2**60 // spec.width), spec.width  # Torch counts a tensor's bytes in 64 bits.
        source = Elsewhere(spec.name, "sharded" if self.sharded else "quantised")
        return nn.Parameter(Handle.of(source, shape, torch.float32, device), requires_grad)

    @property
    def seed(self) -> int:
        return self.first.seed

    @property
    def steps(self) -> int:
        """Updates so far: Adam's step count, and part of the key of stochastic rounding."""
        if (program := self._collection._program) is None:
            return self._steps
        return program.settings.steps_of(program.layout.number[self.spec.name])

    @steps.setter
    def steps(self, steps: int) -> None:
        self._steps = steps
        if (program := self._collection._program) is not None:
            program.settings.set_steps(program.layout.number[self.spec.name], steps)

    @property
    def rule(self) -> Rule | None:
        return self._collection.rule

    @property
    def num_embeddings(self) -> int:
        return self.spec.rows

    @property
    def embedding_dim(self) -> int:
        return self.spec.width

    def extra_repr(self) -> str:
        return f"{self.spec.rows}, {self.spec.width}" + f", sharding={self.placement.sharding}" * self.sharded

    def whole_part(self) -> Part:
        return Part(whole_placement(self.spec).shards[0], self.first)

    def new_weights(self, device: torch.device) -> torch.Tensor:
        if device.type == "meta":
            columns, dtype = stored_as(self.spec.data_type, self.spec.width)
            return torch.empty(self.spec.rows, columns, dtype=dtype, device=device)
        return allocate(self.whole_part(), device)

    def hand_over(self, spec: TableSpec, placement: Placement, device: torch.device) -> None:
        """Give up the weights: from now on they are in the stores of the collection's program."""
        self.spec, self.placement, self.sharded = spec, placement, True
        self._parameters["weight"] = self._handle(device, self.stored.requires_grad)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if self.sharded and name == "weight":
            self.weight.source.tensor()
        super().register_parameter(name, param)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """Handles are kept from `fn`: they have no memory to share or convert."""
        if self.sharded or not have_gradients([self])[0]:
            return self if self.sharded else super()._apply(fn, recurse)
        self.weight.grad = self.gradient.values
        try:
            return super()._apply(fn, recurse)
        finally:
            mark_gradients([self])

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "gradient": Gradient(self), "_steps": self.steps}

    def _local_parts(self) -> list[tuple[Store, int]]:
        (program := self._collection.program()).check_graphs()
        stores = program.owner.stores
        return [
            (s, number) for s in stores for number, part in enumerate(s.parts) if part.first is self.first
        ]

    def read_blocks(self, max_bytes: int, replicas: bool = False) -> Iterator[RowBlock]:
        """This rank's rows that exist: on the host and disk tiers, those that were written.

        Of a replicated table only rank 0 gives any, unless `replicas` is set.
        """
        if replicas or self.placement.sharding != "replicated" or not self._collection.program().layout.rank:
            for store, part in self._local_parts():
                yield from store.read_blocks(part, max_bytes)

    def write_block(self, block: RowBlock) -> None:
        """Keep this rank's share of a block. State that the block lacks stays as it is."""
        self._check(block)
        with self._collection.program().changing():
            for store, part in self._local_parts():
                store.write_block(part, block)
        self.loaded = True

    def _check(self, block: RowBlock) -> None:
        rows, columns, spec = block.rows, block.columns, self.spec
        shapes = {name: (len(rows), width) for name, width in state_widths(self.rule, len(columns)).items()}
        coded = block.weight.dtype == torch.uint8 and spec.data_type.coded
        if unknown := set(block.state) - set(shapes):
            raise UsageError(
                f"table {spec.name!r} has the optimizer {self.rule}, which keeps no {sorted(unknown)}"
            )
        if (
            block.weight.shape
            != (len(rows), stored_as(spec.data_type, len(columns))[0] if coded else len(columns))
            or not (coded or block.weight.is_floating_point())
            or any(values.shape != shapes[name] for name, values in block.state.items())
            or not 0 <= columns.start < columns.stop <= spec.width
            or (spec.data_type.coded and len(columns) < spec.width)  # A row is quantised as a whole.
            or (len(rows) and not 0 <= rows.min() <= rows.max() < spec.rows)
        ):
            raise InputError(
                f"a block of {len(rows):,} rows, {columns} and weights {list(block.weight.shape)} "
                f"does not fit table {spec.name!r} of {spec.rows:,} × {spec.width}"
            )

    def reset(self, seed: int) -> None:
        """Return every row to its first value for this seed, and the optimizer state to zero."""
        if self.stored.is_meta:
            self.first.seed = seed
            return
        with self._collection.program().changing():
            self.first.seed, self.steps = seed, 0
            for store, part in self._local_parts():
                store.reset(part)

    def reset_parameters(self) -> None:
        if self.sharded:
            raise UsageError(
                f"table {self.spec.name!r} is sharded, so all ranks need one seed: call reset(seed)"
            )
        self.reset(new_seed())

    def first_values(self, rows: torch.Tensor) -> torch.Tensor:
        """What these rows hold until they are written."""
        values = torch.empty(len(rows), self.spec.width, dtype=torch.float32, device="cpu")
        self.first.fill(values, rows.cpu().long().contiguous(), range(self.spec.rows), range(self.spec.width))
        return values.to(DTYPES[self.spec.data_type])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.sharded and not isinstance(destination, DenseState):
            raise UsageError(
                f"table {self.spec.name!r} is sharded, so state_dict() cannot hold it: "
                "use forerec.save or forerec.full_state_dict"
            )
        if not isinstance(destination, DenseState):
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        if self.sharded and f"{prefix}weight" in state:
            raise UsageError(
                f"table {self.spec.name!r} is sharded: use forerec.load or forerec.load_full_state_dict"
            )
        given = state.get(f"{prefix}weight")
        if given is not None and self.spec.data_type.coded == given.is_floating_point():
            raise UsageError(
                f"table {self.spec.name!r} is {self.spec.data_type.name}, but the state dict has "
                f"{given.dtype} weights for it: forerec.load_full_state_dict converts floats"
            )
        super()._load_from_state_dict(state, prefix, *rest)
        self.loaded = self.loaded or given is not None


class DenseState(dict[str, Any]):
    """A state dict that tables leave themselves out of."""


def weights_of(tables: Sequence[Table]) -> Callable[[], Iterator[Any]]:
    """A function that gives the tables' present weights, past nn.Module's slow `__getattr__`."""
    return functools.partial(map, operator.itemgetter("weight"), [table._parameters for table in tables])
