"""The interface between the data path and wherever rows live."""

import abc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from forerec.kernels.jobs import Ints
from forerec.specs import DataType, Rule, Shard
from forerec.storage.first_values import FirstValues

DTYPES = {DataType.FP32: torch.float32, DataType.BF16: torch.bfloat16}

# Called with `first`, `last` and the slots of rows[first:last], which stay put until it returns.
Visitor = Callable[[int, int, torch.Tensor], None]


@dataclass(frozen=True)
class RowBlock:
    """Some rows and columns of a table, with their optimizer state."""

    rows: torch.Tensor  # int64 [n]: ids in the table, each once
    columns: range
    weight: torch.Tensor  # [n, len(columns)]
    state: dict[str, torch.Tensor]  # float32 [n, k], as `specs.state_widths` says


@dataclass(frozen=True)
class Part:
    """A shard, and what its store must know of its table."""

    shard: Shard
    first: FirstValues

    @property
    def width(self) -> int:
        return len(self.shard.columns)

    @property
    def data_type(self) -> DataType:
        return self.first.config.data_type


@dataclass(frozen=True)
class Usage:
    """What a cache has done so far, and what it holds. A row counts once for each batch that looks it up."""

    hits: int = 0
    misses: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    pinned_rows: int = 0
    disk_bytes: int = 0


class Store(abc.ABC):
    """The rows of some shards, each with its optimizer state, in slots that kernels can address.

    Methods take rows as `rows` and `bounds`: part k's are rows[bounds[k]:bounds[k + 1]], each once, and
    numbered within the shard.
    """

    capacity: int | None = None  # Rows that can have a slot at once. None: every row is its own slot.

    def __init__(self, parts: list[Part], device: torch.device) -> None:
        self.parts, self.device = parts, device
        self.rule: Rule | None = None

    @abc.abstractmethod
    def matrices(self, part: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The weights and state that a part's slots index."""

    @abc.abstractmethod
    def addresses(self) -> Ints:
        """[parts, 3]: the addresses of each part's weights and its two state matrices."""

    @abc.abstractmethod
    def visit(self, rows: torch.Tensor, bounds: Ints, visitor: Visitor, lease: Any, write: bool) -> None:
        """Give the rows slots and call `visitor`: once, or once for every `capacity` rows."""

    @abc.abstractmethod
    def set_rule(self, rule: Rule) -> None:
        """Give every row this optimizer's state, at zero."""

    @abc.abstractmethod
    def reset(self, part: int) -> None:
        """Return a part's rows to their first values, and their state to zero."""

    @abc.abstractmethod
    def read_blocks(self, part: int, max_bytes: int) -> Iterator[RowBlock]:
        """Copies of the part's rows that exist."""

    def announce(self, rows: torch.Tensor, bounds: Ints) -> Callable[[Callable[[], bool]], Any]:
        """Tell of a coming visit. Gives `reserve(cancelled)`, which pins the rows: a lease, or None."""
        return lambda cancelled: None

    def usage(self) -> Usage:
        return Usage()

    def write_block(self, part: int, block: RowBlock) -> None:
        """Keep those of a block's rows and columns that belong to a part."""
        shard = self.parts[part].shard
        low, high = max(block.columns.start, shard.columns.start), min(block.columns.stop, shard.columns.stop)
        offsets = block.rows - shard.rows.start
        held = (offsets >= 0) & (block.rows < shard.rows.stop) & (offsets % shard.rows.step == 0)
        if low >= high or not held.any():
            return
        rows = (offsets[held] // shard.rows.step).to(self.device)
        chosen = None if len(rows) == len(held) else held.nonzero()[:, 0]
        theirs = slice(low - block.columns.start, high - block.columns.start)
        ours = slice(low - shard.columns.start, high - shard.columns.start)

        def put(first: int, last: int, slots: torch.Tensor) -> None:
            weights, state = self.matrices(part)
            window = slice(first, last) if chosen is None else chosen[first:last]
            weights[:, ours].index_copy_(0, slots, block.weight[window, theirs].to(weights))
            for name, values in block.state.items():
                into, source = (slice(None), slice(None)) if name == "row_sum" else (ours, theirs)
                state[name][:, into].index_copy_(0, slots, values[window, source].to(state[name]))

        bounds = np.where(np.arange(len(self.parts) + 1) > part, len(rows), 0)
        with torch.no_grad():
            self.visit(rows, bounds, put, None, write=True)


def addresses_of(weights: torch.Tensor, state: dict[str, torch.Tensor]) -> list[int]:
    return [weights.data_ptr(), *(matrix.data_ptr() for matrix in state.values()), 0, 0][:3]
