"""The working files of a preparation, which all ranks share and which outlast an interruption.

A task writes one file of arrays, and then a receipt with its result. A task that has a receipt is not run
again. These files are not synced, so every read checks a sum: after a power cut the preparation starts over.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from forerec.errors import StorageError
from forerec.paths import Location
from forerec.paths.atomic import creating

_PURPOSE = "purpose.json"
_PADDING = np.zeros(8, np.uint8)


class Extent(NamedTuple):
    """Where some arrays lie in a file."""

    start: int
    size: int
    checksum: int


class ArrayWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, 0

    def put(self, arrays: Sequence[np.ndarray]) -> Extent:
        """Append the arrays' types and shapes as JSON, and then their bytes, all padded to 8 bytes."""
        header = json.dumps([(array.dtype.str, array.shape) for array in arrays]).encode()
        start, checksum = self._size, 0
        for array in (np.array([len(header)]), np.frombuffer(header, np.uint8), *arrays):
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            rest = len(data) % 8
            for part in (data[:-rest], np.append(data[-rest:], _PADDING[rest:])) if rest else (data,):
                self._size += self._file.write(part.data)
                checksum += _sum(part)
        return Extent(start, self._size - start, checksum % 2**63)


def _sum(data: np.ndarray) -> int:
    return int(np.add.reduce(data.view(np.uint64)))


def _arrays(data: np.ndarray) -> Iterator[np.ndarray]:
    at = 8 + int(data[:8].view(np.int64)[0])
    for kind, shape in json.loads(data[8:at].tobytes()):
        at += -at % 8
        array: np.ndarray = np.ndarray(shape, kind, data.data, at)
        at += array.nbytes
        yield array


class Scratch:
    def __init__(self, folder: Location) -> None:
        self.folder, self._receipts = folder, set[str]()

    def has(self, purpose: Any) -> bool:
        """Whether it was begun for this purpose, and no rank has found a damaged file in it."""
        file = self.folder / _PURPOSE
        return file.is_file() and file.read_bytes() == json.dumps(purpose).encode()

    def begin(self, purpose: Any) -> None:
        self.folder.mkdir()
        (self.folder / _PURPOSE).write_bytes(json.dumps(purpose).encode())

    def find_receipts(self) -> None:
        self._receipts = {file.name for file in self.folder.iterdir()}

    def recall(self, name: str) -> Any:
        """The result in this receipt, or None."""
        if f"{name}.json" in self._receipts:
            with contextlib.suppress(ValueError, FileNotFoundError):  # A kill may have cut it short.
                return json.loads((self.folder / f"{name}.json").read_bytes())
        return None

    def remember(self, name: str, result: Any) -> Any:
        """Save the result as a JSON receipt, and return it as `recall` would read it back."""
        (self.folder / f"{name}.json").write_bytes(text := json.dumps(result).encode())
        return json.loads(text)

    def once(self, name: str, task: Callable[[ArrayWriter], Any]) -> Any:
        """The task's result, now or from an earlier attempt. It writes the file `name`."""
        if (result := self.recall(name)) is None:
            with creating(self.folder / name) as file:
                result = task(ArrayWriter(file))
            result = self.remember(name, result)
        return result

    def get(self, name: str, *extents: Sequence[int]) -> list[list[np.ndarray]]:
        """The arrays of each extent. The extents ascend, and are read in one piece."""
        first = extents[0][0]
        data = np.empty(extents[-1][0] + extents[-1][1] - first, np.uint8)
        with contextlib.suppress(FileNotFoundError), (self.folder / name).open("rb") as file:
            file.seek(first)
            parts = [data[start - first : start - first + size] for start, size, _ in extents]
            if file.readinto(data.data) == len(data) and all(  # type: ignore[attr-defined]
                _sum(part) % 2**63 == extent[2] for part, extent in zip(parts, extents, strict=True)
            ):
                return [list(_arrays(part)) for part in parts]
        self.abandon()
        raise StorageError(
            f"{self.folder / name} is missing or damaged. "
            "Repeat the command, in a folder that all ranks share."
        )

    def abandon(self) -> None:
        """Keep later attempts from using what is here."""
        self.discard(_PURPOSE)

    def discard(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)
