"""Checks a batch's lengths and ids, and copies the ids into table order."""

import numpy as np
import torch
import triton.language as tl

from forerec.kernels.cuda.launch import Launcher, blocks, fields_of, kernel, record
from forerec.kernels.cuda.memory import BLOCK, array, find_job, largest, optional, span
from forerec.kernels.jobs import Bags, Ints, Jobs, address, starts_of

# A feature's `size` ids start at `first` in the batch, and at `start` among those of all jobs. If any job
# drops its padding, `before` counts the kept ids before each of the latter. A sequence has no `offsets`.
_SELECT = record(
    "rows padding groups first_bag first size start bags values weights offsets before ids ends kept origin "
    "fault uneven"
)
# A key's `size` lengths, and the offsets of their ends. `end` reports the last of those.
_SCAN = record("size first lengths offsets end fault")


@kernel
def _check_lengths(table: tl.tensor, jobs: tl.tensor, stride: tl.tensor, kind: tl.constexpr) -> None:
    job, task = find_job(table, jobs, stride)
    first, offsets = tl.load(job + _SCAN.first), array(job + _SCAN.offsets, tl.int64)
    at, end = span(first + task * BLOCK, BLOCK), first + tl.load(job + _SCAN.size)
    lengths = tl.load(array(job + _SCAN.lengths, kind) + at, at < end, 0)
    ends = tl.load(offsets + at + 1, at < end, 0)  # An overflow shows as a negative offset.
    tl.store(job + _SCAN.fault, 1, largest(((lengths < 0) | (ends < 0)).to(tl.int32)) > 0)
    tl.store(job + _SCAN.end + 0 * at, ends, at == end - 1)
    tl.store(offsets + at, at, at == 0)


def scan(launcher: Launcher, lengths: torch.Tensor, keys: int, stride: int) -> tuple[torch.Tensor, Ints]:
    edges = np.zeros(keys + 1, np.int64)
    if not keys * stride:
        return launcher.zeros((1,), torch.int64), edges
    offsets = launcher.empty((keys * stride + 1,), torch.int64)
    torch.cumsum(lengths, 0, dtype=torch.int64, out=offsets[1:])
    first = np.arange(0, keys * stride, stride)
    fields = {"size": stride, "first": first, "lengths": address(lengths), "offsets": address(offsets)}
    kind = tl.int32 if lengths.dtype == torch.int32 else tl.int64
    tasks = np.full(keys, blocks(stride, BLOCK.value))
    found = launcher.run(_check_lengths, _SCAN, tasks, fields, kind=kind).read()
    edges[1:] = found["end"]
    if any(found["fault"].tolist()):
        edges[-1] = -1
    return offsets, edges


@kernel
def _select(table: tl.tensor, jobs: tl.tensor, stride: tl.tensor, counting: tl.constexpr) -> None:
    job, task = find_job(table, jobs, stride)
    first, start, at = tl.load(job + _SELECT.first), tl.load(job + _SELECT.start), span(task * BLOCK, BLOCK)
    live, padding = at < tl.load(job + _SELECT.size), tl.load(job + _SELECT.padding)
    ids = tl.load(array(job + _SELECT.values, tl.int64) + first + at, live, 0)
    keep = live & ((padding < 0) | (ids != padding))
    if counting:
        tl.store(array(job + _SELECT.before, tl.int64) + start + at + 1, keep.to(tl.int64), live)
    else:
        rows, groups = tl.load(job + _SELECT.rows), tl.load(job + _SELECT.groups)
        tl.store(job + _SELECT.fault, 1, largest((live & ((ids < 0) | (ids >= rows))).to(tl.int32)) > 0)
        if groups > 1:
            ids = ids % groups * ((rows - 1) // groups + 1) + ids // groups
        to = optional(job + _SELECT.before, tl.int64, start + at, keep, start + at)
        tl.store(array(job + _SELECT.ids, tl.int64) + to, ids, keep)
        if tl.load(job + _SELECT.weights) != 0:
            weights = tl.load(array(job + _SELECT.weights, tl.float32) + first + at, keep)
            tl.store(array(job + _SELECT.kept, tl.float32) + to, weights, keep)
            tl.store(array(job + _SELECT.origin, tl.int64) + to, first + at, keep)

        bags = tl.load(job + _SELECT.bags)
        ends = optional(job + _SELECT.offsets, tl.int64, at + 1, at < bags, first + at + 1) - first + start
        ends = optional(job + _SELECT.before, tl.int64, ends, at < bags, ends)
        tl.store(array(job + _SELECT.ends, tl.int64) + at + 1, ends, at < bags)
        uneven = (at < bags) & (ends != tl.load(job + _SELECT.first_bag) + at + 1)
        tl.store(job + _SELECT.uneven, 1, largest(uneven.to(tl.int32)) > 0)
        tl.store(array(job + _SELECT.ends, tl.int64), 0, tl.program_id(0) == 0)


def select(
    launcher: Launcher,
    jobs: Jobs,
    values: torch.Tensor,
    offsets: torch.Tensor,
    edges: Ints,
    weights: torch.Tensor | None,
    stride: int,
    sequence: bool,
) -> tuple[Bags, torch.Tensor | None, Ints]:
    first = edges[jobs["key"]]
    sizes = edges[1:][jobs["key"]] - first
    first_id, bags = starts_of(sizes), sizes if sequence else np.full(len(jobs), stride)
    first_bag, room = starts_of(bags), int(first_id[-1])
    jobs["first_bag"], count = first_bag[:-1], int(first_bag[-1])
    ids = launcher.empty((room,), torch.int64)
    ends = (launcher.empty if count else launcher.zeros)((count + 1,), torch.int64)
    kept = None if weights is None else launcher.empty((room,))
    origin = None if weights is None else launcher.empty((room,), torch.int64)
    before = launcher.zeros((room + 1,), torch.int64) if max(jobs["padding"].tolist()) >= 0 else None
    fields = fields_of(jobs) | {
        "first": first, "size": sizes, "start": first_id[:-1], "bags": bags, "values": address(values),
        "weights": address(weights), "before": address(before), "ids": address(ids), "kept": address(kept),
        "origin": address(origin), "ends": address(ends) + 8 * first_bag[:-1],
        "offsets": 0 if sequence else address(offsets) + 8 * stride * jobs["key"],
    }  # fmt: skip
    table = launcher.table(_SELECT, blocks(np.maximum(sizes, bags), BLOCK.value), fields)
    if before is not None:
        launcher.launch(_select, table.tasks, table.words, {"counting": True})
        before.cumsum_(0)
    launcher.launch(_select, table.tasks, table.words, {"counting": False})
    if before is not None:
        first_id = before[launcher.upload(first_id)].cpu().numpy()
        ids = ids[: first_id[-1]]
        if kept is not None and origin is not None:
            kept, origin = kept[: len(ids)], origin[: len(ids)]
    found = table.read()
    return (
        Bags(ids, ends, kept, first_bag, first_id, not any(found["uneven"].tolist())),
        origin,
        found["fault"],
    )
