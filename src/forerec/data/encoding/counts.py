"""How often each id has been seen. Only training needs this, so it is no part of an encoder or an export."""

import zlib
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import safetensors.numpy

from forerec.data.encoding.encoder import Encoder
from forerec.data.manifest import REMEDY
from forerec.errors import StorageError, writing
from forerec.paths import Location
from forerec.paths.atomic import write_through

COUNTS = "counts.safetensors"  # The name of their file.
MOST_USES = 1 << 24  # The rows of a larger hashed table share their counts.


@dataclass
class Counts:
    """Both are by feature."""

    uses: dict[str, np.ndarray] = field(default_factory=dict)  # float32: row r has `uses[r % len(uses)]`.
    # int64 [2, ids]: the keys that are too rare for a row, and their counts.
    rare: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def estimate(cls, encoder: Encoder) -> Self:
        """For a run that kept none. The encoder has the counts in order, as a vocabulary has its ids."""
        counts = cls()
        for feature in encoder.features:
            size = min(feature.rows, MOST_USES)
            uses = np.full(size, feature.counts.sum() / size)
            if feature.kind == "vocabulary" and len(feature.counts):
                uses = np.pad(feature.counts, (0, feature.rows - len(feature.counts)), "edge")
            counts.uses[feature.name] = uses.astype(np.float32)
        return counts

    def save(self, file: Location) -> int:
        """Returns the file's CRC-32."""
        arrays = {f"{kind}.{name}": each for kind, own in vars(self).items() for name, each in own.items()}
        data = safetensors.numpy.save({name: np.ascontiguousarray(each) for name, each in arrays.items()})
        with writing(file):
            write_through(file, data)
        return zlib.crc32(data)

    @classmethod
    def load(cls, file: Location, checksum: int) -> Self:
        if not file.is_file() or zlib.crc32(data := file.read_bytes()) != checksum:
            raise StorageError(f"{file} is missing or damaged. {REMEDY}")
        counts = cls()
        for key, array in safetensors.numpy.load(data).items():
            kind, name = key.split(".", 1)
            vars(counts)[kind][name] = array
        return counts
