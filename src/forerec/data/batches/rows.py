"""Encoded rows on disk, in pieces that each fit in memory.

Each training row goes to a random piece. An epoch takes the pieces in a random order and shuffles each, which
mixes even a sorted log evenly. A piece is a file of fixed-size records and, per list feature, a file of ids.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self, cast

import numpy as np

from forerec.data.arrays import offsets_from
from forerec.data.batches.batch import Batch, Block, Slicing
from forerec.data.encoding.encoder import Encoder
from forerec.data.readers.cells import Bags
from forerec.data.readers.targets import Truth
from forerec.errors import InputError, StorageError
from forerec.manifests import Manifest
from forerec.paths import (
    Location,
)

SCORED_ROWS = 4096  # In a batch that is only scored.
PIECE_BYTES = 16 << 20
_BUFFER_BYTES = 32 << 20


class Part(Manifest):
    """What is known of some pieces on disk."""

    sizes: list[int]
    checksums: dict[str, int]


def _record_type(encoder: Encoder) -> np.dtype:
    lists = sum(feature.is_list for feature in encoder.features)
    ids = "<i8" if any(feature.rows > 2**31 for feature in encoder.features) else "<i4"
    return np.dtype(
        [
            ("ids", ids, (len(encoder.features) - lists,)),
            ("lengths", "<i4", (lists,)),
            ("dense", "<f4", (encoder.dense_width,)),
            (
                "labels",
                "<f4" if encoder.objective.task.labels == "classes" else "<f8",
                (len(encoder.labels),),
            ),
            ("weight", "<f4", (int(encoder.weight is not None),)),
        ]
    )


def _raw(records: np.ndarray) -> np.ndarray:
    """NumPy copies opaque records whole, and typed ones field by field."""
    return records.view(f"V{records.dtype.itemsize}")


class Packed(NamedTuple):
    """A block's rows as they are stored."""

    records: np.ndarray
    bags: list[Bags]


class RowWriter:
    def __init__(self, folder: Path, encoder: Encoder) -> None:
        folder.mkdir()
        self._folder, self._type = folder, _record_type(encoder)
        list_ids = sum(feature.mean_length for feature in encoder.features if feature.is_list)
        self.piece_rows = max(1, int(PIECE_BYTES / (self._type.itemsize + 16 * list_ids)))
        self._pending: list[tuple[np.ndarray, np.ndarray, list[np.ndarray]]] = []
        self._bytes = 0
        self.sizes: list[int] = []  # Of each piece, once flushed.
        self.checksums: dict[str, int] = {}  # The CRC-32 of each file.
        self.rows = 0

    def pack(self, block: Block) -> Packed:
        """Any thread may call it."""
        records = np.empty(len(block), self._type)
        labels, weights = cast(Truth, block.truth)
        records["ids"], records["dense"], records["labels"] = block.ids, block.dense, labels
        if weights is not None:
            records["weight"][:, 0] = weights
        for index, bags in enumerate(block.bags):
            records["lengths"][:, index] = np.diff(bags.offsets)
        return Packed(_raw(records), block.bags)

    def write(self, packed: Packed, rows: np.ndarray, pieces: np.ndarray) -> None:
        """Add some of the rows, each to its piece."""
        if not len(rows):
            return
        self.rows += len(rows)
        lists = [bags.take(rows).values.astype(self._type["ids"].base) for bags in packed.bags]
        self._pending.append((pieces, packed.records.take(rows), lists))
        self._bytes += len(rows) * self._type.itemsize + 16 * sum(map(len, lists))
        if self._bytes >= _BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        pieces, raw, lists = zip(*self._pending, strict=True)
        self._pending, self._bytes = [], 0
        places, records = np.concatenate(pieces), np.concatenate(raw)
        order = np.argsort(places.astype(np.min_scalar_type(places.max(initial=0))), kind="stable")
        lengths = records.view(self._type)["lengths"]
        bags = [
            Bags(offsets_from(lengths[:, index]), np.concatenate(parts)).take(order)
            for index, parts in enumerate(zip(*lists, strict=True))
        ]
        bounds = offsets_from(np.bincount(places))
        self.sizes += [0] * (len(bounds) - 1 - len(self.sizes))
        for piece in np.flatnonzero(np.diff(bounds)):
            start, stop = bounds[piece : piece + 2]
            self.sizes[piece] += int(stop - start)
            self._append(f"{piece}.rows", records.take(order[start:stop]))
            for index, (offsets, values) in enumerate(bags):
                self._append(f"{piece}.list{index}", values[offsets[start] : offsets[stop]])

    def _append(self, name: str, values: np.ndarray) -> None:
        data = values.view(np.uint8).data
        self.checksums[name] = zlib.crc32(data, self.checksums.get(name, 0))
        with (self._folder / name).open("ab") as file:
            file.write(data)


class EncodedRows:
    """Labelled rows whose global batches depend on the seed, epoch and batch size alone."""

    def __init__(
        self,
        folder: Location,
        encoder: Encoder,
        sizes: Sequence[int],
        checksums: Mapping[str, int],
    ) -> None:
        self._folder, self._keys, self._type = folder, encoder.keys, _record_type(encoder)
        self._sizes = [int(size) for size in sizes]
        self._checksums = dict(checksums)
        self.rows = sum(self._sizes)

    def batch_count(self, batch_size: int) -> int:
        return -(-self.rows // Slicing(batch_size).batch_size)

    def batches(
        self,
        batch_size: int,
        *,
        seed: int = 0,
        epoch: int = 0,
        rank: int = 0,
        world_size: int = 1,
        start: int = 0,
        shuffle: bool = True,
    ) -> Iterator[Batch]:
        """This rank's slice, possibly empty, of each global batch from number `start` on."""
        if start < 0 or epoch < 0:
            raise InputError(f"start and epoch must be 0 or more, not {start} and {epoch}")
        blocks = self._blocks([seed % 2**64, epoch] if shuffle else None, start * batch_size)
        return Slicing(batch_size, rank, world_size).batches(blocks, self._keys)

    def to_score(self, rank: int, world_size: int) -> Iterator[Batch]:
        return self.batches(SCORED_ROWS, rank=rank, world_size=world_size, shuffle=False)

    def joined_by(self, valid: Self, batch_size: int, share: float) -> list[tuple[Self, int]]:
        """The rows, and how many of their batches, of an epoch over `valid` and this share of these rows."""
        return [(self, round(share * self.batch_count(batch_size))), (valid, valid.batch_count(batch_size))]

    def sample(self, rows: int) -> Block:
        """At most so many rows, drawn from one piece."""
        return next(self._blocks([0], 0)).slice(0, rows)

    def _blocks(self, seed: list[int] | None, skip: int) -> Iterator[Block]:
        for piece in shuffled(len(self._sizes), seed, 0):
            if skip < self._sizes[piece]:
                yield self._load(piece, seed, skip)
            skip = max(0, skip - self._sizes[piece])

    def _load(self, piece: int, seed: list[int] | None, skip: int) -> Block:
        records = self._read(f"{piece}.rows", self._type)
        order, bags = shuffled(len(records), seed, piece + 1)[skip:], []
        for index, lengths in enumerate(records["lengths"].T):
            offsets = offsets_from(lengths)
            values = self._read(f"{piece}.list{index}", self._type["ids"].base)
            bags.append(Bags(offsets, values).take(order))
        records = _raw(records).take(order).view(self._type)
        weights = records["weight"][:, 0] if self._type["weight"].itemsize else None
        return Block(records["dense"], records["ids"], bags, Truth(records["labels"], weights))

    def _read(self, name: str, dtype: np.dtype) -> np.ndarray:
        return read_checked(self._folder / name, self._checksums.get(name)).view(dtype)


def read_checked(path: Location, checksum: int | None) -> np.ndarray:
    """The bytes of a file that has this CRC-32."""
    if path.is_file() and zlib.crc32(data := path.read_bytes()) == checksum:
        return np.frombuffer(data, np.uint8)
    raise StorageError(f"{path} is missing or damaged. Restore it from a copy, or start again.")


def shuffled(size: int, seed: list[int] | None, stream: int) -> np.ndarray:
    return np.arange(size) if seed is None else np.random.default_rng([*seed, stream]).permutation(size)
