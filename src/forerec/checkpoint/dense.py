"""Tensors that every rank holds whole: flattened, cut and packed into pieces by name."""

from collections.abc import Iterator, Mapping

import torch

from forerec.checkpoint.manifest import Record
from forerec.checkpoint.pieces import PieceWriter, bad_piece, read_piece
from forerec.errors import StorageError
from forerec.paths import Location


def describe(tensor: torch.Tensor) -> Record:
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}


def allocate(description: Record) -> torch.Tensor:
    return torch.empty(description["shape"], dtype=getattr(torch, description["dtype"]))


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """A view, where the tensor is contiguous."""
    return (torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()).reshape(-1)


def write_tensors(writer: PieceWriter, tensors: Mapping[str, torch.Tensor]) -> list[Record]:
    return [
        writer.write({name: values for name, (_, values) in parts.items()})
        | {"offsets": {name: offset for name, (offset, _) in parts.items()}}
        for parts in _cut(tensors, writer.max_bytes)
    ]


def _cut(tensors: Mapping[str, torch.Tensor], limit: int) -> Iterator[dict[str, tuple[int, torch.Tensor]]]:
    parts: dict[str, tuple[int, torch.Tensor]] = {}
    used = 0
    for name, tensor in tensors.items():
        flat = _flat(tensor)
        step = max(1, limit // flat.element_size())
        for offset in range(0, len(flat), step):
            values = flat[offset : offset + step]
            if parts and used + values.nbytes > limit:
                yield parts
                parts, used = {}, 0
            parts[name] = offset, values
            used += values.nbytes
    if parts:
        yield parts


def read_tensors(
    folder: Location, pieces: list[Record], targets: Mapping[str, torch.Tensor], *, write: bool
) -> None:
    """Check the pieces that hold the targets, and if `write` is set, fill the targets in place."""
    whole = {name: tensor.detach().contiguous() for name, tensor in targets.items()}
    filled = dict.fromkeys(targets, 0)
    for piece in pieces:
        offsets = {name: offset for name, offset in piece["offsets"].items() if name in targets}
        stored = read_piece(folder, piece) if offsets else {}
        for name, offset in offsets.items():
            values = stored.get(name)
            if (
                values is None
                or offset != filled[name]
                or len(place := _flat(whole[name])[offset:][: len(values)]) != len(values)
            ):
                raise bad_piece(folder, piece, f"does not hold {name!r} as the manifest says")
            filled[name] += len(values)
            if write:
                place.copy_(values)
    for name, tensor in targets.items():
        if filled[name] != len(_flat(whole[name])):
            raise StorageError(f"the checkpoint at {folder} is damaged: its pieces lack a part of {name!r}")
        if write and not tensor.is_contiguous():
            tensor.detach().copy_(whole[name])
