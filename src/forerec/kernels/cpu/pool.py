"""Sums of bags of rows, and the two things that their gradients need."""

import functools
from typing import Any

import numpy as np
import torch

from forerec.kernels.cpu.launch import F32, I64, Kernel, fixed_width, kernel, parts_for, threads_for
from forerec.kernels.cpu.memory import address_of, floats, inline, int32s, int64s, summon_span
from forerec.kernels.cpu.vector import (
    BITS,
    ONE,
    ZERO,
    load,
    multiply_add,
    over_columns,
    splat,
    store,
    stream,
    total,
)
from forerec.kernels.jobs import BAGS, FP32, Jobs
from forerec.specs import QUANTISED_HEADER

_BURST_BYTES = 16 << 10  # Of rows that are summoned together. One at a time among the sums is a third slower.
_STREAMED_BYTES = 8 << 20  # An output this large would be pushed out of the caches before it is read.
_TARGETS = 32  # That are summoned together.


@inline
def _share(bags: int, part: int, parts: int) -> Any:
    return bags * part // parts, bags * (part + 1) // parts


@inline
def _start(offsets: int, length: int, bag: int) -> int:
    return int64s(offsets)[bag] if offsets else bag * length


@inline
def _divisor(mean: int, bag: int) -> Any:
    return np.float32(max(int64s(mean)[bag + 1] - int64s(mean)[bag], 1)) if mean else ONE


def _make_sum(form: int, lanes: int) -> Any:
    def block(
        column: int, low: int, high: int, source: int, stride: int, index: int, weights: int, divisor: Any,
        target: int, streams: bool,
    ) -> Any:  # fmt: skip
        sums = splat(ZERO, lanes)
        for j in range(low, high):
            row = source + (int64s(index)[j] if index else j) * stride
            weight = splat(floats(weights)[j] if weights else ONE, lanes)
            sums = multiply_add(weight, load(form, row, column, lanes), sums)
        if divisor != ONE:
            sums = sums / splat(divisor, lanes)
        if lanes >= 16 and streams:
            stream(target, column, sums)
        else:
            store(target, column, sums)
        return ZERO

    return block


@functools.cache
def _pool_kernel(form: int, fixed: int) -> Kernel:
    bits, pool_bag = BITS[form], over_columns(functools.partial(_make_sum, form))
    header = QUANTISED_HEADER if bits <= 8 else 0

    def pool(task: int, worker: int, jobs: Any, parts: int) -> None:
        job = jobs[task // parts]
        first, last = _share(job.bags, task % parts, parts)
        if job.format != form or first == last:
            return
        offsets, length, mean, width = job.offsets, job.length, job.mean, fixed or job.width
        source, source_stride, index, weights = job.source, job.source_stride, job.index, job.weights
        target, stride, size = job.target, job.target_stride, header + (width * bits + 7) // 8
        streams = job.bags * stride >= _STREAMED_BYTES and (target | stride | 4 * width) & 63 == 0
        high, end = _start(offsets, length, first), _start(offsets, length, last)
        burst, asked = min(max(_BURST_BYTES // size, 4), 128), high if index else end
        for bag in range(first, last):
            low, high = high, _start(offsets, length, bag + 1)
            if asked < min(high + burst, end):
                goal = min(high + 2 * burst, low + 16 * burst, end)  # A very long bag would flood the cache.
                for j in range(max(asked, low), goal):
                    summon_span(source + int64s(index)[j] * source_stride, size)
                asked = goal
            if not streams and bag % _TARGETS == 0:
                for coming in range(bag + _TARGETS, min(bag + 2 * _TARGETS, last)):
                    summon_span(target + coming * stride, 4 * width)
            own = (_divisor(mean, bag), target + bag * stride, streams)
            pool_bag(width, (low, high, source, source_stride, index, weights) + own)  # noqa: RUF005

    return Kernel(pool, BAGS, f"_{form}_{fixed}")


def threads_and_parts(bags: int, most: int) -> tuple[int, int]:
    """For jobs with this many bags in all, and at most this many each: the tasks to cut each into."""
    threads = threads_for(4 * bags)
    return threads, parts_for(most, threads)


def _launch(chosen: Kernel, jobs: Jobs, *arguments: Any) -> None:
    bags = jobs["bags"].tolist()
    threads, parts = threads_and_parts(sum(bags), max(bags, default=0))
    chosen(len(jobs) * parts, jobs, parts, *arguments, threads=threads)


def pool_kernels(jobs: Jobs) -> list[Kernel]:
    """One for each format among the jobs. Its arguments are the jobs, and the tasks to cut each into."""
    return [_pool_kernel(form, fixed_width(jobs)) for form in set(jobs["format"].tolist())]


def pool(jobs: Jobs) -> None:
    """Write each bag's sum or mean to its target."""
    for chosen in pool_kernels(jobs):
        _launch(chosen, jobs)


@kernel(BAGS)
def _spread(task: int, worker: int, jobs: Any, parts: int, sources: I64, scales: F32) -> None:
    job = jobs[task // parts]
    first, last = _share(job.bags, task % parts, parts)
    offsets, place, weights = int64s(job.offsets), int32s(job.index), job.weights
    for bag in range(first, last):
        gradient = job.target + bag * job.target_stride
        for j in range(offsets[bag], offsets[bag + 1]):
            sources[place[j]] = gradient
        if address_of(scales):
            scale = np.float32(job.scale) / _divisor(job.mean, bag)
            for j in range(offsets[bag], offsets[bag + 1]):
                scales[place[j]] = scale * floats(weights)[j] if weights else scale


def spread(jobs: Jobs, sources: torch.Tensor, scales: torch.Tensor | None) -> None:
    """For each id, in sorted order, note the address of its bag's gradient and the factor on it.

    A job's `index` is `Groups.place`, and its targets are the gradients.
    """
    _launch(_spread, jobs, sources, scales)


def _make_dot(lanes: int) -> Any:
    def block(column: int, left: int, right: int) -> Any:
        return total(load(FP32, left, column, lanes) * load(FP32, right, column, lanes))

    return block


dot = over_columns(_make_dot)


@kernel(BAGS)
def _dots(task: int, worker: int, jobs: Any, parts: int) -> None:
    job = jobs[task // parts]
    first, last = _share(job.bags, task % parts, parts)
    offsets = int64s(job.offsets)
    for bag in range(first, last):
        for j in range(offsets[bag], offsets[bag + 1]):
            pair = (
                job.source + int64s(job.index)[j] * job.source_stride,
                job.target + bag * job.target_stride,
            )
            floats(job.weights)[j] = dot(job.width, pair) / _divisor(job.mean, bag)


def dots(jobs: Jobs) -> None:
    """Write to `weights` the gradient of each id's weight: its float32 row times its bag's gradient."""
    _launch(_dots, jobs)
