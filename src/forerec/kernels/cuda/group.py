"""Groups equal ids with one stable sort for all tables."""

import numpy as np
import torch
import triton.language as tl

from forerec.kernels.cuda.launch import Launcher, blocks, kernel, record
from forerec.kernels.cuda.memory import BLOCK, array, find_job, span
from forerec.kernels.jobs import Groups, Ints, address, starts_of

# A table's ids are those from `first` to `end`, before the sort and after it. numbers[j] counts the changes
# of key up to the sorted place j + 1. `bound` reports the end of the table's unique rows.
_GROUP = record("first end base ids keys order numbers rows starts place inverse bound")


def sort_keys(keys: torch.Tensor, limit: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A stable sort of keys below `limit`. A radix sort of 32 bits takes half the passes."""
    return (keys.int() if limit < 2**31 else keys).sort(stable=True)


@kernel
def _make_keys(table: tl.tensor, jobs: tl.tensor, stride: tl.tensor, kind: tl.constexpr) -> None:
    job, task = find_job(table, jobs, stride)
    at = span(tl.load(job + _GROUP.first) + task * BLOCK, BLOCK)
    live = at < tl.load(job + _GROUP.end)
    keys = tl.load(array(job + _GROUP.ids, tl.int64) + at, live, 0) + tl.load(job + _GROUP.base)
    tl.store(array(job + _GROUP.keys, kind) + at, keys.to(kind), live)


def shift(launcher: Launcher, ids: torch.Tensor, edges: Ints, bases: Ints) -> torch.Tensor:
    keys = launcher.empty((int(edges[-1] - edges[0]),), torch.int64)
    fields = {"first": edges[:-1], "end": edges[1:], "base": bases, "ids": address(ids)}
    fields["keys"] = address(keys) - 8 * edges[0]
    launcher.run(_make_keys, _GROUP, blocks(edges[1:] - edges[:-1], BLOCK.value), fields, kind=tl.int64)
    return keys


@kernel
def _find_runs(table: tl.tensor, jobs: tl.tensor, stride: tl.tensor) -> None:
    job, task = find_job(table, jobs, stride)
    at, end = span(tl.load(job + _GROUP.first) + task * BLOCK, BLOCK), tl.load(job + _GROUP.end)
    live, numbers = at < end, array(job + _GROUP.numbers, tl.int32)
    number = tl.load(numbers + at - 1, live & (at > 0), 0).to(tl.int64)
    last = live & (tl.load(numbers + at, at < end - 1, -1) != number)  # Of its run.
    origin = tl.load(array(job + _GROUP.order, tl.int64) + at, live, 0)
    tl.store(array(job + _GROUP.place, tl.int32) + origin, at.to(tl.int32), live)
    if tl.load(job + _GROUP.inverse) != 0:
        tl.store(array(job + _GROUP.inverse, tl.int64) + origin, number, live)
    ids = tl.load(array(job + _GROUP.ids, tl.int64) + origin, last, 0)
    tl.store(array(job + _GROUP.rows, tl.int64) + number, ids, last)
    tl.store(array(job + _GROUP.starts, tl.int64) + number + 1, at + 1, last)
    tl.store(array(job + _GROUP.starts, tl.int64) + at, at, at == 0)
    tl.store(job + _GROUP.bound + 0 * at, number + 1, at == end - 1)


def group(launcher: Launcher, ids: torch.Tensor, edges: Ints, limits: Ints, with_inverse: bool) -> Groups:
    count, limit, empty = len(ids), sum(limits.tolist()), launcher.empty
    kind, dtype = (tl.int32, torch.int32) if limit < 2**31 else (tl.int64, torch.int64)
    keys, order, numbers = empty((count,), dtype), empty((count,), torch.int64), empty((count,), torch.int32)
    rows, place = empty((count,), torch.int64), empty((count,), torch.int32)
    starts = (empty if count else launcher.zeros)((count + 1,), torch.int64)
    inverse = empty((count,), torch.int64) if with_inverse else None
    fields = {
        "first": edges[:-1], "end": edges[1:], "base": starts_of(limits)[:-1], "ids": address(ids),
        "keys": address(keys), "order": address(order), "numbers": address(numbers), "rows": address(rows),
        "starts": address(starts), "place": address(place), "inverse": address(inverse),
    }  # fmt: skip
    table = launcher.table(_GROUP, blocks(edges[1:] - edges[:-1], BLOCK.value), fields)
    if limit < 2**63:
        launcher.launch(_make_keys, table.tasks, table.words, {"kind": kind})
        keys = torch.sort(keys, stable=True, out=(empty((count,), dtype), order))[0]
        changes = keys[1:] != keys[:-1]
    else:  # The tables' rows, laid end to end, would overflow a key.
        tables = torch.bucketize(
            torch.arange(count, device=ids.device), launcher.upload(edges[1:]), right=True
        )
        by_id = ids.argsort(stable=True)
        order.copy_(by_id[tables[by_id].argsort(stable=True)])
        changes = (ids[order].diff() != 0) | (tables.diff() != 0)
    torch.cumsum(changes, 0, dtype=torch.int32, out=numbers[: len(changes)])
    launcher.launch(_find_runs, table.tasks, table.words, {})
    bounds = np.zeros(len(edges), np.int64)
    np.maximum.accumulate(table.read()["bound"], out=bounds[1:])  # A table without ids reports nothing.
    return Groups(rows[: bounds[-1]], starts[: bounds[-1] + 1], place, inverse, bounds)
