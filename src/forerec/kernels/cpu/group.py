"""Groups equal ids with a stable radix sort.

Sorted rows are the same on every rank and thread count, fall into row groups by themselves, and walk a
table in address order.
"""

from typing import Any

import numpy as np
import torch

from forerec.kernels.cpu.buffers import empty
from forerec.kernels.cpu.launch import I32, I64, kernel, threads_for
from forerec.kernels.cpu.memory import address_of, claim, int64s
from forerec.kernels.cpu.sort import LOW, bits_below, sort
from forerec.kernels.jobs import Groups, Ints, job_record

_RANGE = job_record("first last low high whole")


@kernel(_RANGE)
def _group(
    task: int,
    worker: int,
    jobs: Any,
    ids: I64,
    scratch: int,
    room: int,
    rows: I64,
    starts: I64,
    place: I32,
    inverse: I64,
    chain: I64,
) -> None:
    first, last, low, high = jobs[task].first, jobs[task].last, jobs[task].low, jobs[task].high
    keys, spare = int64s(scratch + 16 * room * worker), int64s(scratch + 16 * room * worker + 8 * room)
    count, before = last - first, first
    if jobs[task].whole:
        for j in range(first, last):
            keys[j - first] = ids[j] << 32 | j
    else:
        count = 0
        for j in range(first, last):
            keys[count] = (ids[j] - low) << 32 | j
            count += (ids[j] >= low) & (ids[j] < high)
            before += ids[j] < low

    bits = bits_below(high - low)
    wide = bits > 32
    for word in range(1 + wide):
        if word:
            for j in range(count):
                keys[j] = (ids[keys[j] & LOW] - low) & ~LOW | keys[j] & LOW
        keys, spare = sort(keys, spare, count, min(bits - 32 * word, 32))

    unique = min(count, 1)
    if wide:
        for j in range(1, count):
            unique += ids[keys[j] & LOW] != ids[keys[j - 1] & LOW]
    else:
        for j in range(1, count):
            unique += (keys[j] ^ keys[j - 1]) & ~LOW != 0
    at, previous = claim(chain, task, unique) + unique, -1
    for j in range(count - 1, -1, -1):  # Backwards, so that a run's last write is its start: no branch.
        position = keys[j] & LOW
        row = ids[position] if wide else (keys[j] >> 32 & LOW) + low
        at -= row != previous
        previous = row
        rows[at], starts[at], place[position] = row, before + j, before + j
        if address_of(inverse):
            inverse[position] = at


def group(ids: torch.Tensor, edges: Ints, limits: Ints, with_inverse: bool) -> Groups:
    """Group each table's ids: those from edges[t] to edges[t + 1], all below limits[t]."""
    count, sizes = len(ids), edges[1:] - edges[:-1]
    threads, room = threads_for(count), int(sizes.max(initial=0)) + 1
    jobs = np.zeros(len(sizes), _RANGE)
    jobs["first"], jobs["last"], jobs["high"], jobs["whole"] = edges[:-1], edges[1:], limits, 1
    first_job: Any = slice(None)
    if threads > 1 and (room - 1) * threads > count:
        jobs, first_job = _cut_large_tables(jobs, ids.numpy(), -(-sizes * threads // count))
    rows, starts = empty((count,), torch.int64), empty((count + 1,), torch.int64)
    place, inverse = empty((count,), torch.int32), empty((count,), torch.int64) if with_inverse else None
    scratch = empty((threads, 2, room), torch.int64)
    chain = np.full(len(jobs) + 1, -1)
    chain[0] = 0
    _group(len(jobs), jobs, ids, scratch, room, rows, starts, place, inverse, chain, threads=threads)
    unique = int(chain[-1])
    starts.numpy()[unique] = count
    return Groups(rows[:unique], starts[: unique + 1], place, inverse, chain[first_job])


def _cut_large_tables(jobs: Any, ids: Ints, parts: Ints) -> tuple[Any, Ints]:
    """Give a table with more than one thread's share of the ids several jobs, each a range of rows."""
    parts = np.maximum(parts, 1)
    first_job = np.concatenate([[0], parts.cumsum()])
    cut = jobs.repeat(parts)
    for table in np.flatnonzero(parts > 1):
        own, first, last = (
            cut[first_job[table] : first_job[table + 1]],
            jobs["first"][table],
            jobs["last"][table],
        )
        sample = np.sort(ids[first : last : max(1, (last - first) // 509)])
        own["low"][1:] = own["high"][:-1] = sample[np.arange(1, len(own)) * len(sample) // len(own)]
        own["whole"] = 0
    return cut, first_job


def shift(ids: torch.Tensor, edges: Ints, bases: Ints) -> torch.Tensor:
    """The ids from edges[0] on, with bases[k] added to those from edges[k] to edges[k + 1]."""
    return torch.from_numpy(ids.numpy()[edges[0] : edges[-1]] + bases.repeat(np.diff(edges)))
