"""Sums each row's gradients and applies the optimizer, touching the row once."""

import torch
import triton.language as tl

from forerec.kernels.cuda import sums
from forerec.kernels.cuda.launch import Launcher, fields_of, inline, kernel, record
from forerec.kernels.cuda.memory import array, find_job, optional, real, span, total
from forerec.kernels.cuda.rows import FP32, are_aligned, classes, columns_of, load_rows, noise, store_rows
from forerec.kernels.cuda.sums import CHUNK, run_sums, sum_bags
from forerec.kernels.jobs import Groups, Jobs, address
from forerec.specs import Rule

# A unique row's gradients are a bag. Row i of a job is ids[i], in slot places[i] of `matrix`.
_ROWS = record(
    f"{sums.FIELDS} squares ids places matrix weight_stride state0 state1 "
    "row_start row_step column full_width noise",
    "factor lr eps beta1 beta2",
)


@inline
def _rounded(
    job: tl.tensor, rows: tl.tensor, live: tl.tensor, columns: tl.tensor, values: tl.tensor
) -> tl.tensor:
    """The bits of bfloat16, rounded up with a chance equal to the part that is cut off."""
    ids = tl.load(array(job + _ROWS.ids, tl.int64) + rows, live, 0)
    ids = tl.load(job + _ROWS.row_start) + ids * tl.load(job + _ROWS.row_step)
    bits = noise(tl.load(job + _ROWS.noise), ids, tl.load(job + _ROWS.column) + columns)
    halves = (values.to(tl.uint32, bitcast=True) + (bits >> 16)) >> 16
    return tl.where(values != values, 0x7FC0, halves).to(tl.uint16)


@inline
def _apply(
    job: tl.tensor, rows: tl.tensor, live: tl.tensor, columns: tl.tensor, inside: tl.tensor, step: tl.tensor,
    rule: tl.constexpr, form: tl.constexpr, aligned: tl.constexpr,
) -> None:  # fmt: skip
    slots = tl.load(array(job + _ROWS.places, tl.int64) + rows, live, 0)
    stored = tl.load(job + _ROWS.matrix) + slots * tl.load(job + _ROWS.weight_stride)
    weights = load_rows(stored, live, columns, inside, form, aligned)
    rate, eps = real(job + _ROWS.lr).to(tl.float32), real(job + _ROWS.eps).to(tl.float32)
    state0 = tl.load(job + _ROWS.state0) + 4 * slots * tl.load(job + _ROWS.width)
    state1 = tl.load(job + _ROWS.state1) + 4 * slots * tl.load(job + _ROWS.width)
    if rule == "rowwise_adagrad":
        state = array(job + _ROWS.state0, tl.float32) + slots
        added = optional(job + _ROWS.squares, tl.float32, rows, live, total(step * step, 1))
        running = tl.load(state, live, 0.0) + tl.div_rn(added, tl.load(job + _ROWS.full_width).to(tl.float32))
        rate = tl.div_rn(rate, tl.sqrt_rn(running) + eps)[:, None]
        tl.debug_barrier()  # Several warps read a row's state, and one writes it.
        tl.store(state, running, live)
    elif rule == "adagrad":
        square = load_rows(state0, live, columns, inside, FP32, aligned) + step * step
        store_rows(state0, live, columns, inside, square, aligned)
        step = tl.div_rn(step, tl.sqrt_rn(square) + eps)
    elif rule == "adam":
        mean = load_rows(state0, live, columns, inside, FP32, aligned)
        square = load_rows(state1, live, columns, inside, FP32, aligned)
        mean += (step - mean) * (1 - real(job + _ROWS.beta1)).to(tl.float32)
        square += (step * step - square) * (1 - real(job + _ROWS.beta2)).to(tl.float32)
        store_rows(state0, live, columns, inside, mean, aligned)
        store_rows(state1, live, columns, inside, square, aligned)
        step = tl.div_rn(mean, tl.sqrt_rn(square) + eps)
    weights -= step * rate
    if form == FP32:
        store_rows(stored, live, columns, inside, weights, aligned)
    else:
        store_rows(stored, live, columns, inside, _rounded(job, rows, live, columns, weights), aligned)


@kernel
def _update(
    table: tl.tensor, jobs: tl.tensor, stride: tl.tensor, rule: tl.constexpr, form: tl.constexpr,
    height: tl.constexpr, breadth: tl.constexpr, aligned: tl.constexpr,
) -> None:  # fmt: skip
    job, task = find_job(table, jobs, stride)
    rows = span(task * height, height)
    live = rows < tl.load(job + _ROWS.bags)
    columns, inside = columns_of(tl.load(job + _ROWS.width), breadth, aligned)
    step = sum_bags(job, rows, live, columns, inside, FP32, aligned) * real(job + _ROWS.factor).to(tl.float32)
    if rule == "squares":
        tl.store(array(job + _ROWS.squares, tl.float32) + rows, total(step * step, 1), live)
    else:
        _apply(job, rows, live, columns, inside, step, rule, form, aligned)


def update(
    launcher: Launcher,
    rule: Rule | str,
    jobs: Jobs,
    groups: Groups,
    sources: torch.Tensor,
    scales: torch.Tensor | None,
    factor: float,
    row_squares: torch.Tensor | None,
) -> None:
    for own, form, tile in classes(jobs, jobs["format"]):
        partials = launcher.empty((len(groups.place) // CHUNK.value + 1, tile["breadth"]))
        first = own["first"]
        fields = fields_of(own) | {
            "bags": own["last"] - first,
            "source_stride": 1,
            "index": address(sources),
            "offsets": address(groups.starts) + 8 * first,
            "weights": address(scales),
            "partials": address(partials),
            "slots": 0,
            "factor": factor,
            "squares": 0 if row_squares is None else address(row_squares) + 4 * first,
            "ids": address(groups.rows) + 8 * first,
            "places": own["slots"],
            "matrix": own["weights"],
        }
        aligned = vars(sources).get("aligned", False)  # As `spread` found.
        aligned = aligned and are_aligned(own, "weights weight_stride", "state0 state1", form)
        tile = tile | {"form": FP32.value, "aligned": aligned}
        run_sums(launcher, _update, _ROWS, fields, tile, rule=rule, form=form)


def squares(
    launcher: Launcher,
    jobs: Jobs,
    groups: Groups,
    sources: torch.Tensor,
    scales: torch.Tensor | None,
    factor: float,
) -> torch.Tensor:
    result, jobs = launcher.empty((len(groups.rows),)), jobs.copy()
    jobs["format"] = FP32.value  # No stored row is read, so one launch serves all formats.
    update(launcher, "squares", jobs, groups, sources, scales, factor, result)
    return result
