"""Sums each row's gradients and applies the optimizer, touching the row once."""

import functools
from typing import Any

import numpy as np
import torch

from forerec.kernels.cpu.buffers import empty
from forerec.kernels.cpu.launch import F32, I64, Kernel, fixed_width, parts_for, threads_for
from forerec.kernels.cpu.memory import (
    address_of,
    floats,
    hidden,
    inline,
    int64s,
    mix,
    prefetch_span,
    stack,
    summon,
    summon_span,
)
from forerec.kernels.cpu.sort import ROOM, group_gradients
from forerec.kernels.cpu.vector import (
    BITS,
    ONE,
    ZERO,
    load,
    multiply_add,
    over_columns,
    splat,
    sqrt,
    store,
    store_rounded,
    total,
)
from forerec.kernels.jobs import FP32, UPDATE, Bags, Groups, Ints, Jobs
from forerec.specs import Rule

_FAR_BYTES = 8 << 10  # Of rows, or of gradients, between summoning one and using it.
_NEAR = 8  # Rows between prefetching one and using it.


def _make_sum(lanes: int) -> Any:
    def block(
        column: int, low: int, high: int, far: int, end: int, sources: Any, scales: Any, factor: Any, out: int
    ) -> Any:
        sums, j = splat(ZERO, lanes), low
        while j < high:
            summon_span(sources[min(j + far, end - 1)] + 4 * column, 4 * lanes)
            scale = splat(scales[j] if address_of(scales) else ONE, lanes)
            sums = multiply_add(scale, load(FP32, sources[j], column, lanes), sums)
            j = hidden(j + 1)  # Most runs are short, so unrolling would only add branches.
        sums = sums * splat(factor, lanes)
        store(out, column, sums)
        return total(sums * sums)

    return block


_sum_gradient = over_columns(_make_sum)


@inline
def _share(job: Any, starts: Any, part: int, parts: int) -> int:
    """The row at which a part starts. A row costs about as much as four of its gradients."""
    low, high = job.first, job.last
    begin, end = starts[low] + 4 * low, starts[high] + 4 * high
    goal = begin + (end - begin) * part // parts
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if starts[middle] + 4 * middle < goal else (low, middle)
    return low


def _make_apply(rule: Rule | None, form: int, lanes: int) -> Any:
    adagrad, adam = rule == "adagrad", rule == "adam"

    def block(
        column: int, gradient: int, row: int, state0: int, state1: int, rate: Any, eps: Any, rest1: Any,
        rest2: Any, key: int, table_column: int,
    ) -> Any:  # fmt: skip
        step = load(FP32, gradient, column, lanes)
        if adagrad:
            sums = multiply_add(step, step, load(FP32, state0, column, lanes))
            store(state0, column, sums)
            step = step / (sqrt(sums) + splat(eps, lanes))
        if adam:
            mean, square = load(FP32, state0, column, lanes), load(FP32, state1, column, lanes)
            mean = multiply_add(step - mean, splat(rest1, lanes), mean)
            square = multiply_add(step * step - square, splat(rest2, lanes), square)
            store(state0, column, mean)
            store(state1, column, square)
            step = mean / (sqrt(square) + splat(eps, lanes))
        weights = multiply_add(step, splat(-rate, lanes), load(form, row, column, lanes))
        if form == FP32:
            store(row, column, weights)
        else:
            store_rounded(row, column, weights, key, table_column + column)
        return ZERO

    return block


@functools.cache
def _update_kernel(rule: Rule | None, form: int, fixed: int) -> Kernel:
    """With no rule, the kernel only writes each row's sum of squares."""
    apply = over_columns(functools.partial(_make_apply, rule, form))
    measure, rowwise, size = rule is None, rule == "rowwise_adagrad", BITS[form] // 8
    matrices = {"adagrad": 1, "adam": 2}.get(rule or "", 0)

    def update(
        task: int, worker: int, jobs: Any, parts: int, rows: I64, starts: I64, sources: I64, scales: F32,
        factor: float, squares: F32, ids: I64, offsets: int, first_bag: I64, segments: I64, scratch: int,
        room: int,
    ) -> None:  # fmt: skip
        job = jobs[task // parts]
        if not measure and job.format != form:
            return
        if scratch:  # Then a job's `first` and `last` count segments, and `slots` is its number of rows.
            own = (job.first, job.last, job.slots, scratch + ROOM * room * worker, room)
            last, rows, starts, sources, scales = group_gradients(ids, offsets, first_bag, segments, *own)
            first, slots = 0, rows
        else:
            first, last = (
                _share(job, starts, task % parts, parts),
                _share(job, starts, task % parts + 1, parts),
            )
            slots = int64s(job.slots - 8 * job.first)
        width, full_width = fixed or job.width, np.float32(job.full_width)
        weights, state0, state1, lr, eps = (
            job.weights,
            job.state0,
            job.state1,
            np.float32(job.lr),
            np.float32(job.eps),
        )
        rest1, rest2 = np.float32(1 - job.beta1), np.float32(1 - job.beta2)
        gradient, stride = stack(4 * width), job.weight_stride
        far = min(max(_FAR_BYTES // (4 * width), 8), 48)
        shared = (far, starts[last], sources, scales, np.float32(factor), gradient)
        for u in range(first, last):
            if not measure:
                ahead = slots[min(u + far, last - 1)]
                summon_span(weights + ahead * stride, width * size)
                prefetch_span(weights + slots[min(u + _NEAR, last - 1)] * stride, width * size)
                if rowwise:
                    summon(state0 + 4 * ahead)
                if matrices >= 1:
                    summon_span(state0 + ahead * width * 4, width * 4)
                if matrices == 2:
                    summon_span(state1 + ahead * width * 4, width * 4)
            square = _sum_gradient(width, (starts[u], starts[u + 1]) + shared)  # noqa: RUF005
            if measure:
                squares[u] = square
                continue
            at, rate = slots[u] * width, lr
            if rowwise:
                running = (
                    floats(state0)[slots[u]] + (squares[u] if address_of(squares) else square) / full_width
                )
                floats(state0)[slots[u]] = running
                rate = lr / (np.sqrt(running) + eps)
            key = 0 if form == FP32 else mix(job.noise, job.row_start + rows[u] * job.row_step)
            places = (gradient, weights + slots[u] * stride, state0 + at * 4, state1 + at * 4)
            apply(width, places + (rate, eps, rest1, rest2, key, job.column))  # noqa: RUF005

    return Kernel(update, UPDATE, f"_{rule}_{form}_{fixed}")


def _launch(chosen: Kernel, jobs: Jobs, groups: Groups, *arguments: Any) -> None:
    threads = threads_for(len(groups.place))
    parts = parts_for(int((jobs["last"] - jobs["first"]).max(initial=0)), threads)
    chosen(len(jobs) * parts, jobs, parts, groups.rows, groups.starts, *arguments, *[0] * 6, threads=threads)


def update(
    rule: Rule,
    jobs: Jobs,
    groups: Groups,
    sources: torch.Tensor,
    scales: torch.Tensor | None,
    factor: float,
    row_squares: torch.Tensor | None,
) -> None:
    """Update rows by `factor` times the sum of their gradients, as `spread` noted them.

    For Adam `lr` includes the bias corrections. Row-wise Adagrad takes each whole row's sum of squares from
    `row_squares`, if given, since a column shard sees only part of the row.
    """
    for form in set(jobs["format"].tolist()):
        _launch(
            _update_kernel(rule, form, fixed_width(jobs)), jobs, groups, sources, scales, factor, row_squares
        )


def group_and_update(rule: Rule, jobs: Jobs, bags: Bags, segments: Ints, factor: float) -> bool:
    """`group`, `spread` and `update` in one task for each table, with the same bits and less memory traffic.

    `segments` has three words for each of those of `bags`: its first gradient's address, the gradients'
    stride, and whether it is a mean. A job's `first` and `last` give its segments, and `slots` its number of
    rows, each in its own slot. False means that nothing was done, since whole tables would not share the
    threads evenly.
    """
    first_id, first_bag = bags.first_id.tolist(), bags.first_bag.tolist()
    spans = list(zip(jobs["first"].tolist(), jobs["last"].tolist(), strict=True))
    most = max(max(first_id[b] - first_id[a], first_bag[b] - first_bag[a]) for a, b in spans)
    threads, room = threads_for(first_id[-1]), (most + 16) & -16
    if (threads > 1 and 2 * threads * most > max(first_id[-1], first_bag[-1])) or most >= 2**31:
        return False
    scratch = empty((threads, ROOM * room), torch.uint8)
    whole_tables = bags.ids, bags.offsets, bags.first_bag, segments, scratch, room
    arguments = jobs, 1, 0, 0, 0, 0, factor, 0, *whole_tables
    for form in set(jobs["format"].tolist()):
        _update_kernel(rule, form, fixed_width(jobs))(len(jobs), *arguments, threads=threads)
    return True


def squares(
    jobs: Jobs, groups: Groups, sources: torch.Tensor, scales: torch.Tensor | None, factor: float
) -> torch.Tensor:
    """The sum of squares of each unique row's gradient. The jobs need only `first`, `last` and `width`."""
    result = empty((len(groups.rows),))
    _launch(_update_kernel(None, FP32, 0), jobs, groups, sources, scales, factor, result)
    return result
