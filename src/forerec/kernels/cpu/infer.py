"""Pools straight from a batch's own tensors, with one pass over them to check them first."""

from typing import Any

import numpy as np
import torch

from forerec.kernels.cpu.buffers import empty
from forerec.kernels.cpu.launch import I64, kernel
from forerec.kernels.cpu.memory import address_of, int32s, int64s, prefetch_span
from forerec.kernels.cpu.pool import pool
from forerec.kernels.jobs import BAGS, Ints, Jobs

_FIRST_ROWS = 24  # Of each lookup, asked for at once: pooling looks ahead only within a lookup.


@kernel(BAGS)
def _aim(
    task: int, worker: int, jobs: Any, lookups: int, facts: I64, keys: int, stride: int, lengths: int,
    wide: int, values: I64, count: int, weights: int, target: int, offsets: I64,
) -> None:  # fmt: skip
    """Completes the jobs in order, and stops at a fault: the last has bags only if the batch is sound."""
    running = flags = 0
    for bag in range(keys * stride):
        length = int64s(lengths)[bag] if wide else int32s(lengths)[bag]
        offsets[bag] = running
        running += length
        flags |= length | running
    offsets[keys * stride] = running
    if flags < 0 or running != count:
        return
    for lookup in range(lookups):
        job, first_bag, rows = jobs[lookup], facts[2 * lookup] * stride, facts[2 * lookup + 1]
        first, last = offsets[first_bag], offsets[first_bag + stride]
        for j in range(first, last):
            flags |= values[j] | (rows - 1 - values[j])
        if flags < 0:
            return
        for j in range(first, min(last, first + _FIRST_ROWS)):
            prefetch_span(job.source + values[j] * job.source_stride, min(job.source_stride, 256))
        job.bags, job.index, job.weights = stride, address_of(values), weights
        job.offsets = address_of(offsets) + 8 * first_bag
        job.mean *= job.offsets
        job.target += target


class BatchPooler:
    """Pools batches that have `keys` features. Many threads may call it at once.

    `jobs` have no bags, 0 or 1 for `mean`, and a `target` within one row of the output. `facts` has, for
    each, its feature's place in the batch and its table's rows.
    """

    def __init__(self, jobs: Jobs, facts: Ints, keys: int, width: int) -> None:
        self._jobs, self._keys, self._width = jobs.tobytes(), keys, width
        self._facts = torch.tensor(facts, dtype=torch.int64, device="cpu")

    def __call__(
        self, values: torch.Tensor, lengths: torch.Tensor, weights: torch.Tensor | None, stride: int
    ) -> torch.Tensor | None:
        """[stride, width], or None if a length or an id is out of range. The tensors are contiguous."""
        jobs = np.frombuffer(bytearray(self._jobs), BAGS)  # NumPy would copy the records field by field.
        pooled, offsets = empty((stride, self._width)), empty((self._keys * stride + 1,), torch.int64)
        batch = self._keys, stride, lengths, lengths.dtype is torch.int64, values, values.numel(), weights
        _aim(1, jobs, len(jobs), self._facts, *batch, pooled, offsets, threads=1)
        if not jobs["bags"][-1]:
            return None
        pool(jobs)
        return pooled
