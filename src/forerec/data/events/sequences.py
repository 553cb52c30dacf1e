"""Users' encoded events on disk, in pieces that each fit in memory, and the batches that train on them.

A history is cut, from its end, into windows of at most `context` *targets*: events with one before them. A
batch has windows of like length, and the negatives that all its targets share.
"""

import functools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
import safetensors.numpy
import torch

from forerec.data.arrays import offsets_from
from forerec.data.batches.rows import read_checked, shuffled
from forerec.data.encoding.batch import Slicing
from forerec.data.encoding.encoder import Encoder
from forerec.data.events.histories import Histories, batch_of, in_batches
from forerec.data.readers.cells import IdLists
from forerec.paths import Location
from forerec.tasks import Draws

SKIPPED = 0.25  # Of the events inside a window, drawn anew in each step. A sparse log gains most by it.
MANY_REPEATS = 0.02  # Of all events. From here on, users count as coming back to items.


def write_piece(file: Path, items: IdLists, held: np.ndarray) -> int:
    """`held` says whose last event is held out. Returns the file's CRC-32."""
    arrays = {"offsets": items.offsets, "items": items.values.astype(np.int32), "held": held}
    file.write_bytes(data := safetensors.numpy.save(arrays))
    return zlib.crc32(data)


@dataclass(frozen=True)
class Sequences:
    """Its global batches depend on the seed, epoch and batch size alone. A batch size counts targets."""

    folder: Location
    encoder: Encoder
    sizes: Sequence[int]  # The targets in each piece, or its held-out ones.
    checksums: Mapping[str, int]
    # All but the held-out events; all events; or the last window of each user whose last event is held out.
    part: Literal["train", "whole", "valid"]

    @property
    def rows(self) -> int:
        return sum(self.sizes)

    def joined_by(self, valid: Self, batch_size: int, share: float) -> list[tuple[Self, int]]:
        """See `EncodedRows.joined_by`."""
        rows = replace(self, part="whole") if share else valid
        return [(rows, rows.batch_count(batch_size))]

    def batch_count(self, batch_size: int) -> int:
        return sum(self._counts(batch_size))

    @functools.cached_property
    def _window_counts(self) -> list[np.ndarray]:
        """For each piece, how many windows have each number of targets."""
        windows = (self._windows(piece) for piece in range(len(self.sizes)))
        return [np.bincount(ends - starts - 1) for _, starts, ends in windows]

    def _counts(self, batch_size: int) -> list[int]:
        return [
            len(_bounds(np.arange(len(each)).repeat(each), batch_size)) - 1 for each in self._window_counts
        ]

    def _load(self, piece: int) -> tuple[IdLists, np.ndarray]:
        data = read_checked(self.folder / str(piece), self.checksums.get(str(piece)))
        arrays = safetensors.numpy.load(data.tobytes())
        return IdLists(arrays["offsets"], arrays["items"].astype(np.int64)), arrays["held"]

    def _windows(self, piece: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The piece's items, and where each window starts and ends among them."""
        ((offsets, items), held), context = self._load(piece), self.encoder.options.context
        firsts, lasts = offsets[:-1], offsets[1:] - (held if self.part == "train" else 0)
        counts = held.astype(np.int64) if self.part == "valid" else -((firsts + 1 - lasts) // context)
        owners = np.arange(len(counts)).repeat(counts)
        ends = lasts[owners] - context * (np.arange(len(owners)) - offsets_from(counts)[owners])
        return items, np.maximum(ends - context - 1, firsts[owners]), ends

    def to_score(self, rank: int, world_size: int) -> Iterator[Histories]:
        """The users whose last event is held out, with that event as the one that is wanted."""
        for piece in range(len(self.sizes)):
            (offsets, items), held = self._load(piece)
            users = np.flatnonzero(held)[np.argsort(np.diff(offsets)[held], kind="stable")]
            starts, cuts = offsets[users], offsets[users + 1] - 1
            before, wanted = IdLists.of_runs(items, starts, cuts), IdLists.of_runs(items, cuts, cuts + 1)
            yield from in_batches(before, wanted, self.encoder.options.context, rank, world_size)

    def batches(
        self, batch_size: int, *, seed: int, epoch: int, rank: int, world_size: int, start: int
    ) -> Iterator[Histories]:
        """This rank's slice, possibly empty, of each global batch from number `start` on."""
        slicing, seeds, counts = (
            Slicing(batch_size, rank, world_size),
            [seed % 2**64, epoch],
            self._counts(batch_size),
        )
        for piece in shuffled(len(counts), seeds, 0):
            if start < counts[piece]:
                items, starts, ends = self._windows(piece)
                order = shuffled(len(starts), seeds, 2 * piece + 1)
                order = order[np.argsort((ends - starts)[order], kind="stable")]
                bounds = _bounds((ends - starts - 1)[order], batch_size)
                for number in shuffled(counts[piece], seeds, 2 * piece + 2)[start:]:
                    own, random = order[bounds[number] : bounds[number + 1]], [*seeds, piece, number, 1]
                    yield self._batch(items, starts[own], ends[own], slicing, np.random.default_rng(random))
            start = max(0, start - counts[piece])

    def _batch(
        self,
        items: np.ndarray,
        starts: np.ndarray,
        ends: np.ndarray,
        slicing: Slicing,
        random: np.random.Generator,
    ) -> Histories:
        windows = IdLists.of_runs(items, starts, ends)
        kept = random.random(len(windows.values)) >= SKIPPED
        kept[windows.offsets[:-1]] = kept[windows.offsets[1:] - 1] = True
        windows = windows.where(kept)
        own, targets = slicing.own(len(starts)), offsets_from(np.diff(windows.offsets) - 1)
        noise = random.integers(2**31, size=targets[-1])[targets[own.start] : targets[own.stop]]
        negatives, offsets = self._negatives(random)
        windows = windows.take(np.arange(own.start, own.stop))
        bags = IdLists(
            np.append(windows.offsets, len(windows.values) + len(negatives)),
            np.append(windows.values, negatives),
        )
        batch, repeats = batch_of(bags, len(starts)), self.encoder.catalogue.log.repeats >= MANY_REPEATS
        batch.draws = Draws(torch.from_numpy(noise), torch.from_numpy(offsets), repeats)
        return batch

    @functools.cached_property
    def _chances(self) -> tuple[np.ndarray, np.ndarray]:
        """How often each item is expected among a step's negatives, and the running sum of that."""
        weights = np.sqrt(self.encoder.catalogue.events)
        expected = weights * (self.encoder.options.negatives / weights.sum())
        return expected, expected.cumsum()

    def _negatives(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Ascending rows, with the log of the number of items that each stands for.

        One is drawn from each of so many equally likely runs of items, so the softmax's sum is unbiased.
        """
        count, items = self.encoder.options.negatives, len(self.encoder.catalogue)
        if items <= count:
            return np.arange(1, items + 1), np.zeros(items, np.float32)
        expected, sums = self._chances
        drawn, times = np.unique(
            sums[:-1].searchsorted(np.arange(count) + random.random(count)), return_counts=True
        )
        return drawn + 1, np.log(times / expected[drawn]).astype(np.float32)


def _bounds(targets: np.ndarray, batch_size: int) -> np.ndarray:
    """Where each batch begins and ends among windows of these sizes. The batches are about equal."""
    sums = offsets_from(targets)
    count = -(-sums[-1] // batch_size)
    return np.unique(sums.searchsorted(np.linspace(0, sums[-1], count + 1).round()))
