"""Sums of bags of rows, and the two things that their gradients need."""

import functools
from typing import Any

import numpy as np
import torch

from forerec.kernels.cpu.launch import F32, I64, Kernel, kernel, parts_for, threads_for
from forerec.kernels.cpu.memory import address_of, floats, inline, int32s, int64s, prefetch, prefetch_span
from forerec.kernels.cpu.vector import BITS, ONE, ZERO, load, multiply_add, over_columns, splat, store, total
from forerec.kernels.jobs import BAGS, FP32, Jobs
from forerec.specs import QUANTISED_HEADER

_AHEAD = 16  # Rows between asking memory for one and using it.


@inline
def _share(bags: int, part: int, parts: int) -> Any:
    return bags * part // parts, bags * (part + 1) // parts


@inline
def _start(offsets: int, length: int, bag: int) -> int:
    return int64s(offsets)[bag] if offsets else bag * length


@inline
def _divisor(mean: int, bag: int) -> Any:
    return np.float32(max(int64s(mean)[bag + 1] - int64s(mean)[bag], 1)) if mean else ONE


@functools.cache
def _pool_kernel(form: int) -> Kernel:
    bits = BITS[form]

    def make(lanes: int) -> Any:
        lines = max(1, lanes * bits // 512)
        end_of_codes = (
            QUANTISED_HEADER + lanes * bits // 8 - 1 if bits <= 8 else 0
        )  # Such rows straddle lines.

        def block(
            column: int, low: int, high: int, end: int, source: int, stride: int, index: int, weights: int,
            divisor: Any, target: int,
        ) -> Any:  # fmt: skip
            sums = splat(ZERO, lanes)
            for j in range(low, high):
                row = ahead = j
                if index:
                    row, ahead = int64s(index)[j], int64s(index)[min(j + _AHEAD, end - 1)]
                for line in range(lines):
                    prefetch(source + ahead * stride + column * bits // 8 + 64 * line)
                if end_of_codes:
                    prefetch(source + ahead * stride + column * bits // 8 + end_of_codes)
                weight = splat(floats(weights)[j] if weights else ONE, lanes)
                sums = multiply_add(weight, load(form, source + row * stride, column, lanes), sums)
            if divisor != ONE:
                sums = sums / splat(divisor, lanes)
            store(target, column, sums)
            return ZERO

        return block

    pool_bag = over_columns(make)

    def pool(task: int, worker: int, jobs: Any, parts: int) -> None:
        job = jobs[task // parts]
        first, last = _share(job.bags, task % parts, parts)
        if job.format != form or first == last:
            return
        offsets, length, mean, width = job.offsets, job.length, job.mean, job.width
        target, stride = job.target, job.target_stride
        rows = (_start(offsets, length, last), job.source, job.source_stride, job.index, job.weights)
        for bag in range(first, last):
            prefetch_span(target + (bag + 8) * stride, 4 * width)
            span = (_start(offsets, length, bag), _start(offsets, length, bag + 1))
            pool_bag(width, span + rows + (_divisor(mean, bag), target + bag * stride))

    return Kernel(pool, BAGS, f"_{form}")


def _launch(chosen: Kernel, jobs: Jobs, *arguments: Any) -> None:
    bags = jobs["bags"].tolist()
    threads = threads_for(4 * sum(bags))
    parts = parts_for(max(bags, default=0), threads)
    chosen(len(jobs) * parts, jobs, parts, *arguments, threads=threads)


def pool(jobs: Jobs) -> None:
    """Write each bag's sum or mean to its target."""
    for form in set(jobs["format"].tolist()):
        _launch(_pool_kernel(form), jobs)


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
