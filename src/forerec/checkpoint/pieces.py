"""Pieces: safetensors files of bounded size, each with its checksum in the manifest."""

import hashlib

import safetensors
import safetensors.torch
import torch

from forerec.checkpoint.manifest import Record
from forerec.errors import StorageError
from forerec.paths import Location, StoreError
from forerec.paths.atomic import write_through

PIECE_BYTES = 16 * 2**20


def pack(tensors: dict[str, torch.Tensor]) -> bytes:
    # Copies, since safetensors refuses views of one storage and tensors that are not contiguous.
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    return safetensors.torch.save(copies)


class PieceWriter:
    """Writes one rank's pieces into the folder of a save."""

    def __init__(self, folder: Location, rank: int, max_bytes: int) -> None:
        self.folder, self.max_bytes = folder, max_bytes
        self._rank, self._count = rank, 0

    def write(self, tensors: dict[str, torch.Tensor]) -> Record:
        data, name = pack(tensors), f"{self._rank}-{self._count}.safetensors"
        self._count += 1
        write_through(self.folder / name, data)
        digest = hashlib.sha256(data).hexdigest()
        return {"file": f"{self.folder.name}/{name}", "bytes": len(data), "sha256": digest}


def read_piece(folder: Location, piece: Record) -> dict[str, torch.Tensor]:
    file = folder / piece["file"]
    try:
        size = file.stat().st_size  # Of a device or a pipe it is 0, and reading one might never end.
        data = file.read_bytes() if 0 < size == piece["bytes"] else None
    except FileNotFoundError:
        raise bad_piece(folder, piece, "is missing") from None
    except StoreError:
        raise
    except OSError as error:
        raise bad_piece(folder, piece, f"cannot be read ({error.strerror})") from error
    if data is None:
        raise bad_piece(folder, piece, f"is damaged: it has {size:,} bytes, not {piece['bytes']:,}")
    if hashlib.sha256(data).hexdigest() != piece["sha256"]:
        raise bad_piece(folder, piece, "is damaged: its checksum does not match")
    try:
        return safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise bad_piece(folder, piece, f"is not a safetensors file ({error})") from error


def bad_piece(folder: Location, piece: Record, what: str) -> StorageError:
    return StorageError(
        f"the checkpoint's piece {folder / piece['file']} {what}. "
        "Restore it from a copy, or load another checkpoint"
    )
