"""The records that kernels take and give.

A kernel serves all tables of a collection in one launch: it gets an array of jobs that point into tensors
by address. Addresses and strides are in bytes, and an address of 0 means "none". Whoever builds a job
keeps its tensors alive until the kernel has run.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from forerec.specs import DataType

Jobs = NDArray[Any]
Ints = NDArray[np.int64]

FORMATS = {data_type: code for code, data_type in enumerate(DataType)}
FP32, BF16, FP16, INT8, INT4 = FORMATS.values()


def job_record(integers: str, floats: str = "") -> np.dtype[Any]:
    return np.dtype([(name, "i8") for name in integers.split()] + [(name, "f8") for name in floats.split()])


# One feature's ids, checked and copied for one table. `key` is the feature's place in the batch. Ids from
# 0 to `rows` pass, and `padding` (or -1) is dropped. With `groups` above 1, an id is renumbered as
# (id % groups) * ceil(rows / groups) + id // groups, so that sorting gathers each strided row group.
SELECT = job_record("key rows padding groups first_bag")

# A run of bags. Bag b holds positions offsets[b] to offsets[b + 1], or `length` positions each if there
# are no offsets. Position j stands for the row at source + index[j] * source_stride (j itself if there is
# no index), times weights[j]. `mean` is a second offsets array, whose differences divide the sums. Bag b's
# float32 vector, its sum or its gradient, is at target + b * target_stride. `single` promises that the
# offsets give every bag one position.
BAGS = job_record(
    "bags width source source_stride format index offsets length weights mean target target_stride single",
    "scale",
)

# The unique rows `first` to `last` of a `Groups`, all of one shard. Row u sits in slot slots[u - first] of
# `weights` and of the two state matrices. Its id in the table is row_start + rows[u] * row_step.
UPDATE = job_record(
    "first last slots width format weights weight_stride state0 state1 "
    "row_start row_step column full_width noise",
    "lr eps beta1 beta2",
)

# First values of `count` rows: ids row_start + rows[i] * row_step, or i itself if there are no rows.
INITIALISE = job_record("count width rows row_start row_step column seed target", "low high")

# `bytes` bytes, from one address to another.
COPY = job_record("source target bytes")

# `count` rows of `bytes` bytes. Row i is number index[i] on a side that has an index, and number i if not.
MOVE = job_record("count bytes source source_stride source_index target target_stride target_index")

# One feature's bags, divided among the `groups` row groups whose unique rows start at edges[edge + g].
SPLIT = job_record("first_bag bags groups edge cell lengths")

# One received run of bags. Position j is unique[positions[j]] - base. With no positions, each unique row
# is a bag of one.
UNPACK = job_record("bags ids unique base positions lengths weights first_bag first_id")

MAX_SLOTS = 2**29  # Of a cache.
SLOT_SPREAD = 4  # Entries of its index's hash table for each slot.
SLOT_CANDIDATES = 24  # Slots compared for one eviction.


class Swap(NamedTuple):
    """Slots of a cache that change their rows. An empty one has the key -1."""

    slots: Ints
    leaving: Ints  # Keys.
    dirty: NDArray[np.bool_]
    coming: Ints


@dataclass(frozen=True)
class Bags:
    """Bags of ids in consecutive segments, such as one segment for each feature."""

    ids: torch.Tensor  # int64 [ids]
    offsets: torch.Tensor  # int64 [bags + 1]
    weights: torch.Tensor | None  # float32 [ids]
    first_bag: Ints  # [segments + 1]
    first_id: Ints  # [segments + 1]
    single: bool = False  # Every bag is known to have one id.

    @property
    def counts(self) -> Ints:
        """The bags in each segment."""
        return self.first_bag[1:] - self.first_bag[:-1]

    @property
    def offset_addresses(self) -> Ints:
        """Where each segment's offsets start."""
        return self.offsets.data_ptr() + 8 * self.first_bag[:-1]


@dataclass(frozen=True)
class Groups:
    """Ids sorted, table by table, with equal ones grouped in their original order."""

    rows: torch.Tensor  # int64 [unique]
    starts: torch.Tensor  # int64 [unique + 1]: each row's run in the sorted order
    place: torch.Tensor  # int32 [ids]: each id's place in the sorted order
    inverse: torch.Tensor | None  # int64 [ids]: each id's place in `rows`
    bounds: Ints  # [tables + 1]: each table's part of `rows`


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def starts_of(sizes: NDArray[Any]) -> Ints:
    """Where parts of these sizes start when laid end to end, and where the last one ends."""
    starts = np.zeros(sizes.size + 1, np.int64)
    sizes.cumsum(out=starts[1:])
    return starts


def bag_jobs(count: int, **fields: Any) -> Jobs:
    """`BAGS` jobs. Fields left out mean float32 rows, each a bag of its own."""
    return jobs_of(BAGS, count, **{"length": 1, "scale": 1.0, **fields})


def copy_of(jobs: Jobs) -> Jobs:
    """NumPy's own copy goes field by field, which takes several times as long."""
    return np.frombuffer(bytearray(jobs.tobytes()), jobs.dtype)


def jobs_of(record: np.dtype[Any], count: int, /, **fields: Any) -> Jobs:
    jobs = np.zeros(count, record)
    for name, value in fields.items():
        jobs[name] = value
    return jobs
