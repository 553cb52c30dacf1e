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
    "rows padding groups first size start bags values weights offsets before ids ends kept origin report"
)


def scan(launcher: Launcher, lengths: torch.Tensor, keys: int, stride: int) -> tuple[torch.Tensor, Ints]:
    offsets = launcher.zeros((keys * stride + 1,), torch.int64)
    if not keys * stride:
        return offsets, np.zeros(keys + 1, np.int64)
    torch.cumsum(lengths, 0, dtype=torch.int64, out=offsets[1:])
    lowest = torch.minimum(lengths, offsets[1:]).min()  # An overflow shows as a negative offset.
    found = torch.cat([offsets[::stride], lowest[None]]).cpu().numpy()
    if found[-1] < 0:
        found[-2] = -1
    return offsets, found[:-1]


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
        report = array(job + _SELECT.report, tl.int64)
        tl.store(report, 1, largest((live & ((ids < 0) | (ids >= rows))).to(tl.int32)) > 0)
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
    count, sizes = len(jobs), np.diff(edges)[jobs["key"]]
    first_id, bags = starts_of(sizes), sizes if sequence else np.full(count, stride)
    first_bag, room = starts_of(bags), int(first_id[-1])
    jobs["first_bag"] = first_bag[:-1]
    ids, ends = launcher.empty((room,), torch.int64), launcher.zeros((int(first_bag[-1]) + 1,), torch.int64)
    kept = None if weights is None else launcher.empty((room,))
    origin = None if weights is None else launcher.empty((room,), torch.int64)
    before = launcher.zeros((room + 1,), torch.int64) if (jobs["padding"] >= 0).any() else None
    faults = launcher.zeros((count,), torch.int64)
    tensors = {
        "values": values,
        "weights": weights,
        "before": before,
        "ids": ids,
        "kept": kept,
        "origin": origin,
    }
    fields = fields_of(jobs) | {name: address(tensor) for name, tensor in tensors.items()}
    fields |= {"first": edges[jobs["key"]], "size": sizes, "start": first_id[:-1], "bags": bags}
    fields["offsets"] = 0 if sequence else address(offsets) + 8 * stride * jobs["key"]
    fields["ends"], fields["report"] = (
        address(ends) + 8 * first_bag[:-1],
        address(faults) + 8 * np.arange(count),
    )
    tasks = blocks(np.maximum(sizes, bags), BLOCK.value)
    if before is not None:
        launcher.run(_select, _SELECT, tasks, fields, counting=True)
        before.cumsum_(0)
    launcher.run(_select, _SELECT, tasks, fields, counting=False)
    if before is not None:
        first_id = before[launcher.upload(first_id)].cpu().numpy()
        ids = ids[: first_id[-1]]
        if kept is not None and origin is not None:
            kept, origin = kept[: len(ids)], origin[: len(ids)]
    return Bags(ids, ends, kept, first_bag, first_id), origin, faults.cpu().numpy()
