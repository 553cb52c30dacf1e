"""Sums of bags of rows, in an order that timing cannot change, and in which no long bag holds up the rest.

A bag of a chunk's length or more is cut, from its own start, into at most `_PIECES` pieces, each a whole
number of chunks; the last also takes the remainder. A first launch sums each piece into the slot of the chunk
of positions in which it starts. The second adds up a long bag's slots in order, and a short bag's rows.

With `slots` of 0 the jobs share their positions, and there is a slot for each `CHUNK` of them. Otherwise a
job has that many slots of its own, and its chunks grow if it has more positions than those cover: only then
do the last bits of a long bag's sum depend on what else is in the launch.
"""

from typing import Any

import triton.language as tl

from forerec.kernels.cuda.launch import Launcher, blocks, inline, kernel, record
from forerec.kernels.cuda.memory import array, find_job, largest, optional, part_of, span, total
from forerec.kernels.cuda.rows import FP32, columns_of, load_rows
from forerec.kernels.jobs import starts_of

# The first launch has tasks of its own, in the same table.
FIELDS = "first_share shares bags width source source_stride index offsets length weights partials slots"
CHUNK = tl.constexpr(64)
_SUM = record(FIELDS)  # The record of a kernel that calls `sum_bags` starts like this.
_PIECES = tl.constexpr(256)
_SLOTS_AT_ONCE = tl.constexpr(16)
_IN_FLIGHT = tl.constexpr(2)  # Rows of each bag.


@inline
def _chunks(job: tl.tensor) -> tuple[tl.tensor, ...]:
    """The job's first position and its end, the position at which slot 0 starts, and a chunk's length."""
    offsets, slots = array(job + _SUM.offsets, tl.int64), tl.load(job + _SUM.slots)
    given = tl.load(job + _SUM.offsets) != 0
    first, last = tl.load(offsets, given, 0), tl.load(offsets + tl.load(job + _SUM.bags), given, 0)
    chunk = tl.where(slots > 0, (last - first + slots - 1) // tl.maximum(slots, 1), 0)
    return first, last, tl.where(slots > 0, first, 0), tl.maximum(chunk, CHUNK)


@inline
def _cut(length: tl.tensor, chunk: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A bag's number of pieces, and the chunks in each. Lengths fit 32 bits, where dividing is cheap."""
    chunks = length.to(tl.int32) // chunk.to(tl.int32)
    each = tl.maximum((chunks + _PIECES - 1) // _PIECES, 1)
    return chunks // each, each


@inline
def weighted_rows(
    job: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    form: tl.constexpr,
    aligned: tl.constexpr,
) -> tl.tensor:
    index = optional(job + _SUM.index, tl.int64, at, live, tl.where(live, at, 0))  # Idle rows stay aligned.
    rows = tl.load(job + _SUM.source) + index * tl.load(job + _SUM.source_stride)
    weights = optional(job + _SUM.weights, tl.float32, at, live, 1.0)
    return load_rows(rows, live, columns, inside, form, aligned) * weights[:, None]


@kernel
def _sum_pieces(
    table: tl.tensor, jobs: tl.tensor, stride: tl.tensor, form: tl.constexpr, height: tl.constexpr,
    breadth: tl.constexpr, aligned: tl.constexpr,
) -> None:  # fmt: skip
    job, task = find_job(table + _SUM.first_share, jobs, stride)
    job -= _SUM.first_share
    first, last, origin, chunk = _chunks(job)
    offsets, tasks = array(job + _SUM.offsets, tl.int64), tl.load(job + _SUM.shares)
    columns, inside = columns_of(tl.load(job + _SUM.width), breadth, aligned)
    slot = (first - origin) // chunk + task
    while origin + (slot + 1) * chunk <= last:
        # A piece that starts in a chunk holds that chunk's last position. Neighbours go to other programs.
        slots = slot + tl.arange(0, _SLOTS_AT_ONCE) * tasks
        probe = origin + (slots + 1) * chunk - 1
        bag = part_of(offsets, tl.load(job + _SUM.bags), probe)
        low, high = tl.load(offsets + bag), tl.load(offsets + bag + 1)
        pieces, each = _cut(high - low, chunk)
        piece = (probe - low) // (each * chunk)
        starts = low + piece * each * chunk
        ends = tl.where(piece == pieces - 1, high, starts + each * chunk)
        waiting = tl.where((probe < high) & (piece < pieces) & (starts > probe - chunk), slots, -1)
        chosen = largest(waiting)
        while chosen >= 0:
            at, end = (
                total(tl.where(slots == chosen, starts, 0), 0),
                total(tl.where(slots == chosen, ends, 0), 0),
            )
            sums = tl.full((height, breadth), 0.0, tl.float32)
            while at < end:
                positions = span(at, height)
                sums += weighted_rows(job, positions, positions < end, columns, inside, form, aligned)
                at += height
            partial = array(job + _SUM.partials, tl.float32) + chosen * breadth
            tl.store(partial + columns, total(sums, 0)[None, :], inside)
            waiting = tl.where(slots == chosen, -1, waiting)
            chosen = largest(waiting)
        slot += _SLOTS_AT_ONCE * tasks


def run_sums(
    launcher: Launcher, second: Any, places: Any, fields: dict[str, Any], tile: dict[str, Any], **own: Any
) -> None:
    """Both launches. A slot of `partials` is `breadth` floats. Bags without offsets count as short.

    `tile` has the constants of the first launch, and `own` those that differ for the second.
    """
    bags = fields["bags"]
    shares = launcher.shares(bags * (fields["offsets"] != 0), CHUNK.value * _SLOTS_AT_ONCE.value)
    starts = starts_of(shares)
    fields = fields | {"first_share": starts[:-1], "shares": shares}
    table = launcher.table(places, blocks(bags, tile["height"]), fields)
    launcher.launch(_sum_pieces, int(starts[-1]), table.words, tile)
    launcher.launch(second, table.tasks, table.words, tile | own)


@inline
def sum_bags(
    job: tl.tensor,
    bags: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    form: tl.constexpr,
    aligned: tl.constexpr,
) -> tl.tensor:
    """The second launch: a tile with the sum of each live bag."""
    length = tl.load(job + _SUM.length)
    low = optional(job + _SUM.offsets, tl.int64, bags, live, bags * length)
    high = optional(job + _SUM.offsets, tl.int64, bags + 1, live, low + length)
    _, _, origin, chunk = _chunks(job)
    long = live & (high - low >= chunk) & (tl.load(job + _SUM.offsets) != 0)
    counts = tl.where(long, 0, tl.where(live, high - low, 0)).to(tl.int32)
    sums = tl.full((bags.shape[0], columns.shape[1]), 0.0, tl.float32)
    done = 0
    most = largest(counts)
    while done < most:
        for step in tl.static_range(_IN_FLIGHT):
            sums += weighted_rows(
                job, low + done + step, done + step < counts, columns, inside, form, aligned
            )
        done += _IN_FLIGHT

    if largest(long.to(tl.int32)) > 0:
        pieces, each = _cut(tl.where(long, high - low, 0), chunk)
        slots, partials = (low - origin) // chunk, tl.load(job + _SUM.partials)
        done = 0
        most = largest(pieces)
        while done < most:
            for step in tl.static_range(_IN_FLIGHT):
                rows = partials + (slots + (done + step) * each) * (4 * columns.shape[1])
                sums += load_rows(rows, done + step < pieces, columns, inside, FP32, aligned)
            done += _IN_FLIGHT
    return sums
