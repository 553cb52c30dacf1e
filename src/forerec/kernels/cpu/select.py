"""Checks a batch's lengths and ids, and copies the ids into table order."""

from typing import Any

import numpy as np
import torch

from forerec.kernels.cpu.buffers import empty
from forerec.kernels.cpu.launch import F32, I64, kernel, threads_for
from forerec.kernels.cpu.memory import address_of, claim, int32s, int64s
from forerec.kernels.jobs import SELECT, Bags, Ints, Jobs, starts_of


@kernel()
def _scan(
    task: int, worker: int, lengths: int, wide: int, keys: int, stride: int, offsets: I64, edges: I64
) -> None:
    running = flags = 0
    for key in range(keys):
        edges[key] = running
        for bag in range(key * stride, (key + 1) * stride):
            length = int64s(lengths)[bag] if wide else int32s(lengths)[bag]
            offsets[bag] = running
            running += length
            flags |= length | running
    offsets[keys * stride] = running
    edges[keys] = running if flags >= 0 else -1


def scan(lengths: torch.Tensor, keys: int, stride: int) -> tuple[torch.Tensor, Ints]:
    """The offsets of all bags, and of each key's first. The very last is -1 if a length is negative."""
    offsets, edges = empty((keys * stride + 1,), torch.int64), np.empty(keys + 1, np.int64)
    _scan(1, lengths, lengths.dtype == torch.int64, keys, stride, offsets, edges)
    return offsets, edges


@kernel(SELECT)
def _select(
    task: int,
    worker: int,
    jobs: Any,
    values: I64,
    offsets: I64,
    weights: F32,
    stride: int,
    sequence: int,
    ids: I64,
    ends: I64,
    kept_weights: F32,
    origin: I64,
    chain: I64,
    faults: I64,
) -> None:
    job = jobs[task]
    rows, padding, groups, first_bag = job.rows, job.padding, job.groups, job.first_bag
    bag0 = job.key * stride
    first, last = offsets[bag0], offsets[bag0 + stride]
    count = last - first
    if padding >= 0:
        for j in range(first, last):
            count -= values[j] == padding
    start = claim(chain, task, count)

    flags = 0  # Negative once an id is below 0 or above the last row.
    if padding < 0 and not sequence:
        shift = start - first
        for j in range(first, last):
            ids[j + shift] = values[j]
            flags |= values[j] | (rows - 1 - values[j])
        for bag in range(stride):
            ends[first_bag + bag + 1] = offsets[bag0 + bag + 1] + shift
    else:
        at = start
        for bag in range(last - first if sequence else stride):
            low, high = (
                (first + bag, first + bag + 1) if sequence else (offsets[bag0 + bag], offsets[bag0 + bag + 1])
            )
            for j in range(low, high):
                flags |= values[j] | (rows - 1 - values[j])
                if padding < 0 or values[j] != padding:
                    ids[at] = values[j]
                    at += 1
            ends[first_bag + bag + 1] = at
    faults[task] = flags < 0
    if task == 0:
        ends[0] = 0

    if address_of(weights):
        at = start
        for j in range(first, last):
            if padding < 0 or values[j] != padding:
                kept_weights[at], origin[at] = weights[j], j
                at += 1
    if groups > 1:
        span = (rows + groups - 1) // groups
        for j in range(start, start + count):
            quotient = np.int64(np.uint64(ids[j]) // np.uint64(groups))
            ids[j] = (ids[j] - quotient * groups) * span + quotient


def select(
    jobs: Jobs,
    values: torch.Tensor,
    offsets: torch.Tensor,
    edges: Ints,
    weights: torch.Tensor | None,
    stride: int,
    sequence: bool,
) -> tuple[Bags, torch.Tensor | None, Ints]:
    """A segment of bags for each job, where each weight came from, and which jobs met an id out of range.

    In a sequence every id is a bag of its own, an empty one for padding.
    """
    count = len(jobs)
    sizes = (edges[1:] - edges[:-1])[jobs["key"]]
    first_bag = starts_of(sizes) if sequence else np.arange(count + 1) * stride
    jobs["first_bag"] = first_bag[:-1]
    room = int(sizes.sum())
    ids, ends = empty((room,), torch.int64), empty((int(first_bag[-1]) + 1,), torch.int64)
    kept, origin = (None, None) if weights is None else (empty((room,)), empty((room,), torch.int64))
    chain, faults = np.full(count + 1, -1), np.empty(count, np.int64)
    chain[0] = 0
    outputs = ids, ends, kept, origin, chain, faults
    _select(count, jobs, values, offsets, weights, stride, sequence, *outputs, threads=threads_for(room // 8))
    if (used := int(chain[-1])) < room:
        ids, kept, origin = (
            ids[:used],
            None if kept is None else kept[:used],
            None if origin is None else origin[:used],
        )
    return Bags(ids, ends, kept, first_bag, chain), origin, faults
