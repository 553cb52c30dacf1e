"""Sums of bags of rows, and the two things that their gradients need."""

import numpy as np
import torch
import triton.language as tl

from forerec.kernels.cuda import sums
from forerec.kernels.cuda.launch import Launcher, blocks, fields_of, inline, kernel, record
from forerec.kernels.cuda.memory import BLOCK, array, find_job, optional, part_of, real, span, total
from forerec.kernels.cuda.rows import FP32, are_aligned, classes, columns_of, load_rows, store_rows
from forerec.kernels.cuda.sums import run_sums, sum_bags, weighted_rows
from forerec.kernels.jobs import Jobs, address

_BAGS = record(f"{sums.FIELDS} mean target target_stride sources scales", "scale")
_PARTIAL_VALUES = 1 << 22  # Of one launch's scratch space.


@inline
def _divisors(job: tl.tensor, bags: tl.tensor, live: tl.tensor) -> tl.tensor:
    low = optional(job + _BAGS.mean, tl.int64, bags, live, 0)
    return tl.maximum(optional(job + _BAGS.mean, tl.int64, bags + 1, live, 0) - low, 1).to(tl.float32)


@inline
def _targets(job: tl.tensor, bags: tl.tensor) -> tl.tensor:
    return tl.load(job + _BAGS.target) + bags * tl.load(job + _BAGS.target_stride)


@kernel
def _pool(
    table: tl.tensor, jobs: tl.tensor, stride: tl.tensor, form: tl.constexpr, height: tl.constexpr,
    breadth: tl.constexpr, aligned: tl.constexpr, single: tl.constexpr,
) -> None:  # fmt: skip
    job, task = find_job(table, jobs, stride)
    bags = span(task * height, height)
    live = bags < tl.load(job + _BAGS.bags)
    columns, inside = columns_of(tl.load(job + _BAGS.width), breadth, aligned)
    if single:  # The same bits as a sum from zero.
        first = tl.load(array(job + _BAGS.offsets, tl.int64))
        vectors = 0.0 + weighted_rows(job, first + bags, live, columns, inside, form, aligned)
    else:
        vectors = sum_bags(job, bags, live, columns, inside, form, aligned)
    if tl.load(job + _BAGS.mean) != 0:
        vectors = tl.div_rn(vectors, _divisors(job, bags, live)[:, None])
    store_rows(_targets(job, bags), live, columns, inside, vectors, aligned)


def _aligned(jobs: Jobs, form: int) -> bool:
    return are_aligned(jobs, "source source_stride", "target target_stride", form)


def pool(launcher: Launcher, jobs: Jobs) -> None:
    for own, form, tile in classes(jobs, jobs["format"]):
        tile |= {"form": form, "aligned": _aligned(own, form)}
        if all(own["single"].tolist()):
            tasks = blocks(own["bags"], tile["height"])
            launcher.run(_pool, _BAGS, tasks, fields_of(own), single=True, **tile)
            continue
        slots = max(_PARTIAL_VALUES // (len(own) * tile["breadth"]), 64)
        partials = launcher.empty((len(own), slots * tile["breadth"]))
        starts = address(partials) + np.arange(0, partials.nbytes, 4 * partials.shape[1])
        fields = fields_of(own) | {"partials": starts, "slots": slots}
        run_sums(launcher, _pool, _BAGS, fields, tile, single=False)


@kernel
def _spread(table: tl.tensor, jobs: tl.tensor, stride: tl.tensor) -> None:
    job, task = find_job(table, jobs, stride)
    offsets, count = array(job + _BAGS.offsets, tl.int64), tl.load(job + _BAGS.bags)
    first, end = tl.load(offsets) + task * BLOCK, tl.load(offsets + count)
    while first < end:
        at = span(first, BLOCK)
        live, bags = at < end, part_of(offsets, count, at)
        place = tl.load(array(job + _BAGS.index, tl.int32) + at, live, 0)
        tl.store(array(job + _BAGS.sources, tl.int64) + place, _targets(job, bags), live)
        if tl.load(job + _BAGS.scales) != 0:
            scales = tl.div_rn(real(job + _BAGS.scale).to(tl.float32), _divisors(job, bags, live))
            scales *= optional(job + _BAGS.weights, tl.float32, at, live, 1.0)
            tl.store(array(job + _BAGS.scales, tl.float32) + place, scales, live)
        first += tl.load(job + _BAGS.tasks) * BLOCK


def spread(launcher: Launcher, jobs: Jobs, sources: torch.Tensor, scales: torch.Tensor | None) -> None:
    aligned = are_aligned(jobs, "", "target target_stride")
    vars(sources)["aligned"] = aligned and vars(sources).get("aligned", True)  # The host cannot see it later.
    fields = fields_of(jobs) | {"sources": address(sources), "scales": address(scales)}
    launcher.run(_spread, _BAGS, launcher.shares(jobs["bags"], BLOCK.value), fields)


@kernel
def _dots(
    table: tl.tensor,
    jobs: tl.tensor,
    stride: tl.tensor,
    height: tl.constexpr,
    breadth: tl.constexpr,
    aligned: tl.constexpr,
) -> None:
    job, task = find_job(table, jobs, stride)
    offsets, count = array(job + _BAGS.offsets, tl.int64), tl.load(job + _BAGS.bags)
    columns, inside = columns_of(tl.load(job + _BAGS.width), breadth, aligned)
    first, end = tl.load(offsets) + task * height, tl.load(offsets + count)
    while first < end:
        at = span(first, height)
        live, bags = at < end, part_of(offsets, count, at)
        index = tl.load(array(job + _BAGS.index, tl.int64) + at, live, 0)
        rows = tl.load(job + _BAGS.source) + index * tl.load(job + _BAGS.source_stride)
        products = load_rows(rows, live, columns, inside, FP32, aligned)
        products *= load_rows(_targets(job, bags), live, columns, inside, FP32, aligned)
        results = tl.div_rn(total(products, 1), _divisors(job, bags, live))
        tl.store(array(job + _BAGS.weights, tl.float32) + at, results, live)
        first += tl.load(job + _BAGS.tasks) * height


def dots(launcher: Launcher, jobs: Jobs) -> None:
    for own, form, tile in classes(jobs):
        tasks = launcher.shares(own["bags"], tile["height"])
        launcher.run(_dots, _BAGS, tasks, fields_of(own), aligned=_aligned(own, form), **tile)
