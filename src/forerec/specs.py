"""Records of tables and of where their rows live. They hold no tensors."""

import enum
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from forerec.errors import InputError, PlanError

Sharding = Literal["table", "row", "column", "grid", "replicated"]
Tier = Literal["device", "host", "disk"]
Exchange = Literal["rows", "pooled"]
Rule = Literal["sgd", "adagrad", "rowwise_adagrad", "adam"]

MAX_WIDTH = 16_384  # An update keeps one row's gradient on the stack.
QUANTISED_HEADER = 8  # Bytes: a float32 scale and bias.
MAX_ROWS = 2**56  # Leaves room to number the rows of many tables in one 64-bit key space.
MAX_KEYED_ROWS = 2**31 - 2  # In one shard of a keyed table.
MAX_KEYED_STEPS = 2**30  # Of `admit_after` and `expire_after`.
KEYED_BYTES_PER_ID = 40  # An id's share of a keyed shard's directory, on average.
_KEYED_INIT = 0.01


class PoolingType(enum.Enum):
    """How the rows of a bag become one vector."""

    SUM = "SUM"
    MEAN = "MEAN"


class DataType(enum.Enum):
    """How a table stores its weights. Lookups always give float32. Only FP32 and BF16 tables train."""

    FP32 = "FP32"
    BF16 = "BF16"
    FP16 = "FP16"
    INT8 = "INT8"
    INT4 = "INT4"

    @property
    def bits(self) -> int:
        return {"FP32": 32, "INT8": 8, "INT4": 4}.get(self.value, 16)

    @property
    def trains(self) -> bool:
        return self in (DataType.FP32, DataType.BF16)

    @property
    def coded(self) -> bool:
        """Whether a row is a scale and a bias, then integer codes."""
        return self.bits <= 8

    def row_bytes(self, width: int) -> int:
        return QUANTISED_HEADER * self.coded + -(-width * self.bits // 8)


@dataclass
class EmbeddingConfig:
    """A table whose features are looked up id by id, as sequences.

    Rows start uniform in [weight_init_min, weight_init_max], by default ±sqrt(1 / num_embeddings).
    `init_fn` replaces that: it fills, in place, a tensor of the table's shape. `padding_idx` names an id
    that stands for nothing: it reads as zeros, is not counted in a mean and gets no gradient.

    With `num_embeddings=None` the table is *keyed*: every int64 has a row of its own. Rows then start in
    ±0.01 by default, and `init_fn` fills one row at a time, as a tensor of shape [1, embedding_dim].
    `expected_rows` guides the planner, and is no limit. An id reads as zeros, and is not trained, until it
    has been in `admit_after` earlier steps. One that was in none of the last `expire_after` steps is as if
    it had never been seen.
    """

    num_embeddings: int | None
    embedding_dim: int
    name: str = ""
    data_type: DataType = DataType.FP32
    feature_names: list[str] = field(default_factory=list)
    weight_init_max: float | None = None
    weight_init_min: float | None = None
    _: KW_ONLY
    init_fn: Callable[[Any], object] | None = None
    padding_idx: int | None = None
    expected_rows: int = 1_000_000
    admit_after: int = 0
    expire_after: int | None = None

    def __post_init__(self) -> None:
        rows = self.num_embeddings
        if rows is not None and (self.admit_after or self.expire_after is not None):
            raise self._refuse("admit_after and expire_after are for keyed tables: give num_embeddings=None")
        self._check_integer("num_embeddings", 1, MAX_ROWS, optional=True)
        self._check_integer("embedding_dim", 1, MAX_WIDTH)
        self._check_integer("expected_rows", 1, MAX_ROWS)
        self._check_integer("admit_after", 0, MAX_KEYED_STEPS)
        self._check_integer("expire_after", 1, MAX_KEYED_STEPS, optional=True)
        if rows is None:
            self._check_integer("padding_idx", -(2**63), 2**63 - 1, optional=True)
        elif self.padding_idx is not None and not 0 <= self.padding_idx < rows:
            raise self._refuse(f"padding_idx {self.padding_idx} is not a row from 0 to {rows - 1}")
        if not isinstance(self.data_type, DataType):
            raise self._refuse(f"data_type must be a forerec.DataType, not {self.data_type!r}")
        if isinstance(self.feature_names, str) or len(set(self.feature_names)) != len(self.feature_names):
            raise self._refuse(f"feature_names must be a list of distinct names, not {self.feature_names!r}")
        if not self.get_weight_init_min() <= self.get_weight_init_max():
            raise self._refuse(
                f"weight_init_min {self.get_weight_init_min()} is above "
                f"weight_init_max {self.get_weight_init_max()}"
            )

    def _check_integer(self, label: str, least: int, most: int, optional: bool = False) -> None:
        if (value := getattr(self, label)) is None and optional:
            return
        if not hasattr(value, "__index__") or not least <= value <= most:
            raise self._refuse(f"{label} must be an integer from {least:,} to {most:,}, not {value!r}")
        setattr(self, label, int(value))

    def _refuse(self, reason: str) -> InputError:
        return InputError(f"table {self.name!r}: {reason}")

    @property
    def _init_bound(self) -> float:
        return _KEYED_INIT if self.num_embeddings is None else math.sqrt(1 / self.num_embeddings)

    def get_weight_init_max(self) -> float:
        return self._init_bound if self.weight_init_max is None else self.weight_init_max

    def get_weight_init_min(self) -> float:
        return -self._init_bound if self.weight_init_min is None else self.weight_init_min

    def num_features(self) -> int:
        return len(self.feature_names)


@dataclass
class EmbeddingBagConfig(EmbeddingConfig):
    """A table whose features are pooled bag by bag."""

    pooling: PoolingType = field(default=PoolingType.SUM, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.pooling, PoolingType):
            raise self._refuse(f"pooling must be a forerec.PoolingType, not {self.pooling!r}")


@dataclass(frozen=True, kw_only=True)
class TableSpec:
    """What planning and routing need to know of a table."""

    name: str
    rows: int  # Of a keyed table, those that are expected.
    width: int
    features: tuple[str, ...]
    collection: str = ""  # The collection's path in the model.
    data_type: DataType = DataType.FP32
    pooling: PoolingType | None = PoolingType.SUM  # None for a sequence table.
    weighted: bool = False
    padding: int | None = None
    keyed: bool = False

    @property
    def key(self) -> str:
        """The table's name in plans and checkpoints, unique within a model."""
        return f"{self.collection}.{self.name}" if self.collection else self.name


@dataclass(frozen=True, kw_only=True)
class Shard:
    """Some rows and columns of a table, on one rank and tier.

    The `device` tier holds every row. `host` and `disk` keep `cache_rows` of them on the device.
    Of a keyed table, `rows` only gives a row group's expected size: an id's hash chooses its group.
    """

    table: str  # A `TableSpec.key`.
    rows: range
    columns: range
    rank: int
    tier: Tier = "device"
    cache_rows: int = 0


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where all of one table lives, and how its lookups travel.

    The shards are a full grid of row groups by column groups, listed row group by row group. Row groups
    are either strided (`range(g, rows, groups)`) or consecutive blocks. A replicated table is the one
    other case: a whole shard on every rank, in rank order, with the `rows` exchange.
    """

    table: str
    sharding: Sharding
    exchange: Exchange
    shards: tuple[Shard, ...]
    reason: str = ""

    @property
    def row_groups(self) -> list[range]:
        return list(dict.fromkeys(shard.rows for shard in self.shards))

    @property
    def column_groups(self) -> list[range]:
        return list(dict.fromkeys(shard.columns for shard in self.shards))

    def check(self, spec: TableSpec, world_size: int) -> None:
        """Raise unless the shards cover the table exactly once, in the order described above."""
        rows, columns = self.row_groups, self.column_groups
        strided = [range(g, spec.rows, len(rows)) for g in range(len(rows))]
        grid = [(r, c) for r in rows for c in columns]
        if self.sharding == "replicated":
            grid *= world_size
            if [s.rank for s in self.shards] != list(range(world_size)) or self.exchange != "rows":
                raise self._refuse("a replicated table has one shard on every rank and the rows exchange")
        if not (rows and all(rows) and (rows == strided or _tiles(rows, spec.rows))):
            raise self._refuse(f"its shards do not hold each of the table's {spec.rows:,} rows once")
        if not _tiles(columns, spec.width):
            raise self._refuse(f"its shards do not hold each of the table's {spec.width} columns once")
        if [(s.rows, s.columns) for s in self.shards] != grid:
            raise self._refuse("its shards are not a full grid, listed row group by row group")
        for shard in self.shards:
            if not 0 <= shard.rank < world_size:
                raise self._refuse(f"rank {shard.rank} is not one of the {world_size} ranks")
            if shard.tier != "device" and shard.cache_rows < 1:
                raise self._refuse(f"a shard on the {shard.tier} tier needs cache_rows of 1 or more")

    def _refuse(self, reason: str) -> PlanError:
        return PlanError(f"the plan does not fit table {self.table!r}: {reason}")


def _tiles(parts: list[range], size: int) -> bool:
    starts = [0, *(part.stop for part in parts)]
    return starts[-1] == size and all(
        part and part.step == 1 and part.start == start for part, start in zip(parts, starts, strict=False)
    )


def whole_placement(spec: TableSpec) -> Placement:
    """An unsharded table: a plan of one shard."""
    shard = Shard(table=spec.key, rows=range(spec.rows), columns=range(spec.width), rank=0)
    return Placement(table=spec.key, sharding="table", exchange="pooled", shards=(shard,))


def state_widths(rule: Rule | None, width: int) -> dict[str, int]:
    """The float32 values that an optimizer keeps for each row of a shard this wide, by name."""
    match rule:
        case "adagrad":
            return {"sum": width}
        case "rowwise_adagrad":
            return {"row_sum": 1}  # Of the whole row: column shards of a row each keep the same value.
        case "adam":
            return {"exp_avg": width, "exp_avg_sq": width}
    return {}


CACHE_BYTES_PER_SLOT = 32  # A slot's key, pin count, frequency, flags and share of the hash map.


def shard_bytes(spec: TableSpec, shard: Shard, rule: Rule | None) -> dict[Tier, int]:
    """What a shard takes on each tier. On `host` and `disk` that is once every row has been written."""
    width = len(shard.columns)
    row = spec.data_type.row_bytes(width) + 4 * sum(state_widths(rule, width).values())
    directory = KEYED_BYTES_PER_ID * spec.keyed
    if shard.tier == "device":
        return {"device": len(shard.rows) * (row + directory)}
    cache = min(shard.cache_rows, len(shard.rows)) * (row + CACHE_BYTES_PER_SLOT)
    stored = row + directory + 12  # With a key and an index entry.
    return {"device": cache, shard.tier: len(shard.rows) * stored}
