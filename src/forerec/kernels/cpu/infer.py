"""Pools straight from a batch's own tensors, with one pass over them to check them first."""

from typing import Any

import torch

from forerec.kernels.cpu.buffers import empty
from forerec.kernels.cpu.launch import I64, address_in, kernel
from forerec.kernels.cpu.memory import address_of, int32s, int64s, move, summon_span
from forerec.kernels.cpu.pool import pool_kernels, threads_and_parts
from forerec.kernels.jobs import BAGS, Ints, Jobs, address

_LAST_BAGS = slice(-BAGS.itemsize, 8 - BAGS.itemsize)  # The first field of the last job.
_FIRST_ROWS = 24  # Of each lookup, asked for at once: pooling looks ahead only within a lookup.


@kernel(BAGS)
def _aim(
    task: int, worker: int, jobs: Any, lookups: int, facts: I64, keys: int, stride: int, lengths: int,
    wide: int, values: I64, count: int, weights: int, target: int, offsets: I64, copy: I64,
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
        if address_of(copy):
            move(address_of(copy) + 8 * first, address_of(values) + 8 * first, 8 * (last - first))
        for j in range(first, min(last, first + _FIRST_ROWS)):
            summon_span(job.source + values[j] * job.source_stride, min(job.source_stride, 256))
        job.bags, job.index, job.weights = stride, address_of(copy) or address_of(values), weights
        job.offsets = address_of(offsets) + 8 * first_bag
        job.mean *= job.offsets
        job.target += target


class BatchPooler:
    """Pools batches that have `keys` features. Many threads may call it at once.

    `jobs` have no bags, 0 or 1 for `mean`, and a `target` within one row of the output. `facts` has, for
    each, its feature's place in the batch and its table's rows.
    """

    def __init__(self, jobs: Jobs, facts: Ints, keys: int, width: int) -> None:
        self._jobs, self._count, self._kernels = jobs.tobytes(), len(jobs), pool_kernels(jobs)
        self._keys, self._width = keys, width
        self._facts = torch.tensor(facts, dtype=torch.int64, device="cpu")

    def __call__(
        self,
        values: torch.Tensor,
        lengths: torch.Tensor,
        weights: torch.Tensor | None,
        stride: int,
        kept: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> torch.Tensor | None:
        """[stride, width], or None if a length or an id is out of range. The tensors are contiguous.

        `kept` gets the bags' offsets, and a copy of the ids.
        """
        # Plain bytes and addresses, since at one sample each array or tensor costs as much as the pooling.
        own, offsets = bytearray(self._jobs), bytearray(0 if kept else 8 * (self._keys * stride + 1))
        jobs, pooled = address_in(own), empty((stride, self._width))
        filled = map(address, kept) if kept else (address_in(offsets), 0)
        lookups = jobs, self._count, self._facts.data_ptr()
        bags = self._keys, stride, lengths.data_ptr(), int(lengths.dtype is torch.int64)
        ids = values.data_ptr(), values.numel(), address(weights)
        _aim(1, *lookups, *bags, *ids, pooled.data_ptr(), *filled)
        if not any(own[_LAST_BAGS]):
            return None
        threads, parts = threads_and_parts(stride * self._count, stride)
        for chosen in self._kernels:
            chosen(self._count * parts, jobs, parts, threads=threads)
        return pooled
