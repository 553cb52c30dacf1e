"""Bringing each encoded row to its piece, in the log's order, with large reads and writes.

A task writes a *hand*: its rows in at most `FAN` parcels, each for a run of pieces. While a parcel is for
several pieces, the parcels of one run are joined and dealt again. So a log of up to 256 pieces is dealt once,
and one of up to 65,536 twice.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from forerec.data.batches.rows import Packed, piece_files
from forerec.data.preparing.scratch import ArrayWriter, Scratch
from forerec.data.preparing.workers import Workers
from forerec.paths import Location
from forerec.paths.atomic import creating, sync

FAN = 256
_HAND_BYTES = 32 << 20


class Hand(NamedTuple):
    file: str
    extents: np.ndarray  # int64 [parcels, 3], with the size 0 for a parcel of no rows.


def _runs(pieces: range) -> list[range]:
    step = -(-len(pieces) // FAN)
    return [pieces[start : start + step] for start in range(0, len(pieces), step)]


def deal(writer: ArrayWriter, packed: Packed, rows: np.ndarray, places: np.ndarray, pieces: range) -> list:
    """Write a hand in which each of `rows` goes to the piece in `places`. Gives its extents."""
    runs = _runs(pieces)
    parcels = ((places - pieces.start) // len(runs[0])).astype(np.min_scalar_type(FAN - 1))
    order, extents, start = np.argsort(parcels, kind="stable"), [], 0
    for count in np.bincount(parcels, minlength=len(runs)).tolist():
        own, start = order[start : start + count], start + count
        named = places[own].astype(np.int32) if len(runs[0]) > 1 else places[:0]
        extents.append(writer.put([named, *packed.take(rows[own]).arrays()]) if count else (0, 0, 0))
    return extents


def gather(
    hands: list[Hand],
    targets: Sequence[tuple[Location, int]],
    record: np.dtype,
    workers: Workers,
    scratch: Scratch,
) -> list[tuple[int, dict[str, int]]]:
    """Write the pieces, each in a folder and under a number. Gives each one's rows and its files' CRC-32s."""

    def parcels(hands: Sequence[Hand], index: int) -> Iterator[list[np.ndarray]]:
        workers.advance(0)
        return (scratch.get(file, extents[index].tolist())[0] for file, extents in hands if extents[index, 1])

    def deal_again(task: tuple[str, range, list[Hand], int]) -> list:
        def write(writer: ArrayWriter) -> list:
            places, *arrays = map(np.concatenate, zip(*parcels(*task[2:]), strict=True))
            places = places if len(places) else np.full(len(arrays[0]), task[1].start)
            return deal(writer, Packed.of(arrays, record), np.arange(len(places)), places, task[1])

        return scratch.once(task[0], write)

    def write_piece(task: tuple[int, list[Hand], int]) -> tuple[int, dict[str, int]]:
        (folder, number), parts = targets[task[0]], [arrays for _, *arrays in parcels(*task[1:])]
        checksums: dict[str, int] = {}
        for name, arrays in zip(piece_files(number, record), zip(*parts, strict=True), strict=False):
            with creating(folder / name) as file:
                for array in arrays:
                    file.write(data := array.view(np.uint8).data)
                    checksums[name] = zlib.crc32(data, checksums.get(name, 0))
            sync(folder / name)
        workers.advance(rows := sum(len(arrays[0]) for arrays in parts))
        return rows, checksums

    groups, level = [(range(len(targets)), hands)], 0
    while any(len(pieces) > FAN for pieces, _ in groups):
        level += 1
        tasks = [
            (f"hand-{level}-{run.start}-{number}", run, batch, index)
            for pieces, own in groups
            for index, run in enumerate(_runs(pieces))
            for number, batch in enumerate(_batches(own, index))
        ]
        dealt = {run: list[Hand]() for pieces, _ in groups for run in _runs(pieces)}
        for (name, run, _, _), extents in zip(
            tasks, workers.map("shuffling rows", deal_again, tasks), strict=True
        ):
            dealt[run].append(Hand(name, np.array(extents, np.int64)))
        groups = list(dealt.items())
    last = [(piece, own, index) for pieces, own in groups for index, piece in enumerate(pieces)]
    return workers.map("writing rows", write_piece, last)


def _batches(hands: Sequence[Hand], index: int) -> Iterator[list[Hand]]:
    """The hands that have rows in this parcel, in groups whose parcels fit in memory together."""
    batch, size = [], 0
    for hand in hands:
        if hand.extents[index, 1]:
            batch.append(hand)
            if (size := size + hand.extents[index, 1]) >= _HAND_BYTES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch
