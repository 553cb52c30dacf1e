"""Writing an export."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import nn

from forerec.checkpoint import dense, pieces, rows
from forerec.checkpoint.access import narrow_access
from forerec.checkpoint.manifest import Record
from forerec.data import Encoder
from forerec.errors import InputError
from forerec.inference import folder, ordering
from forerec.inference.sources import LiveModel, SavedModel
from forerec.specs import DataType
from forerec.storage import pack
from forerec.tables import RowBlock, Table, data_types, unwrap

FILLED_BYTES = 16 << 20  # A table up to this size is stored whole, since that is quicker to look up.


def export(
    path: str | os.PathLike[str],
    model: nn.Module,
    precision: str | Mapping[str, str] | None = None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
) -> None:
    """Write a model's weights to a new folder, which `Predictor.load(path, model=...)` reads.

    Args:
        precision: "fp32", "fp16", "int8" or "int4" for all tables, or a mapping by table name or key.
            A table that is given none keeps its own type, so by default the export gives the model's scores.
        checkpoint: A folder that `forerec.save` wrote, under any plan. The weights then stream from there,
            and the model may be on the meta device.
    """
    source = LiveModel(model) if checkpoint is None else SavedModel(unwrap(model), Path(checkpoint))
    write_export(Path(path), source, data_types(model, {} if precision is None else precision))


def write_export(
    path: Path,
    source: LiveModel | SavedModel,
    types: Mapping[str, DataType],
    description: Record | None = None,
    encoder: Encoder | None = None,
) -> None:
    """A built-in model also has a description, from which it is rebuilt, and an encoder."""
    with folder.drafting(path) as draft, torch.no_grad():
        narrow_access(draft, source.files)
        tables = {}
        for number, (key, table) in enumerate(source.tables.items()):
            files = [draft / name for name in folder.table_files(number)]
            blocks = ordering.whole_rows(source.blocks(key), table, draft)
            tables[key] = _write_table(blocks, table, types[key], *files)
        (draft / folder.DENSE).write_bytes(pieces.pack(source.dense))
        if encoder is not None:
            encoder.save(draft / folder.ENCODER)
        described = {name: dense.describe(tensor) for name, tensor in source.dense.items()}
        folder.write_manifest(draft, {"description": description, "tables": tables, "dense": described})


def lookup_of(table: Table) -> Record:
    """What, beside its weights, decides a table's outputs."""
    spec = table.spec
    pooling = spec.pooling and spec.pooling.value
    return {
        "features": [*spec.features],
        "pooling": pooling,
        "weighted": spec.weighted,
        "padding": spec.padding,
    }


def _write_table(
    blocks: Iterable[RowBlock], table: Table, data_type: DataType, rows_file: Path, ids_file: Path
) -> Record:
    spec, stored = table.spec, 0
    with rows_file.open("wb") as values, ids_file.open("wb") as ids:
        for block in blocks:
            if block.weight.isnan().any():
                raise InputError(f"table {spec.name!r} has values that are not finite: train the model again")
            values.write(_packed(block.weight, table, data_type).data)
            ids.write(block.rows.contiguous().numpy().data)
            stored += len(block.rows)
    size = data_type.row_bytes(spec.width)
    if stored < spec.rows and spec.rows * size <= max(2 * stored * (size + 8), FILLED_BYTES):
        _fill_gaps(table, data_type, rows_file, ids_file)
        stored = spec.rows
    if stored == spec.rows:
        ids_file.unlink()
    return rows.describe(table) | {
        "data_type": data_type.value,
        "lookup": lookup_of(table),
        "stored_rows": stored,
        "seed": table.seed,
        **rows.unwritten(table, stored == spec.rows),
    }


def _fill_gaps(table: Table, data_type: DataType, rows_file: Path, ids_file: Path) -> None:
    """Rewrite the rows with the unwritten ones between them."""
    filled, step, done = rows_file.with_suffix(".filled"), ordering.block_rows(table), 0
    with filled.open("wb") as out:
        for start in range(0, table.spec.rows, step):
            wanted = torch.arange(start, min(start + step, table.spec.rows), device="cpu")
            block = _packed(table.first_values(wanted), table, data_type)
            ids = np.fromfile(ids_file, np.int64, step, offset=8 * done)
            ids, size = ids[ids < start + step], block.shape[1]
            written = np.fromfile(rows_file, np.uint8, len(ids) * size, offset=done * size)
            block[ids - start] = written.reshape(len(ids), size)
            out.write(block.data)
            done += len(ids)
    filled.replace(rows_file)


def _packed(values: torch.Tensor, table: Table, data_type: DataType) -> np.ndarray:
    return pack(values, data_type, table.spec.name).contiguous().view(torch.uint8).numpy()
