"""From an export's files to its encoder, a skeleton of its model, and its tables' rows."""

import mmap
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import safetensors.torch
import torch
from torch import nn

from forerec.checkpoint import dense, rows
from forerec.checkpoint.manifest import Record
from forerec.checkpoint.parts import check_alike
from forerec.data import Encoder
from forerec.errors import InputError
from forerec.inference.exporting import lookup_of
from forerec.inference.folder import DENSE, ENCODER, MANIFEST, ExportFolder, table_files
from forerec.inference.sources import shapes
from forerec.meta import check_attributes
from forerec.models.description import build_model
from forerec.specs import DataType
from forerec.storage import StoredRows, stored_as
from forerec.tables import named_collections, named_tables, unwrap
from forerec.tables.model import dense_tensors
from forerec.tables.quantizing import copy_around


def read_encoder(folder: ExportFolder) -> Encoder | None:
    with folder.reading() as content:
        if content["description"] is None:
            return None
    # Another export's files would pass their own checksum, and may be copied in at any moment.
    files = {name: folder.read(f"{ENCODER}/{name}")[:] for name in ("encoder.json", "encoder.safetensors")}
    encoder = Encoder.load(folder.path / ENCODER)
    for name, data in files.items():
        if folder.read(f"{ENCODER}/{name}")[:] != data:
            raise folder.damaged(f"{ENCODER}/{name}", "changed while it was read")
    return encoder


def skeleton(folder: ExportFolder, model: nn.Module | None, with_dense: bool) -> nn.Module:
    """A copy of the model whose tables are on meta, with the export's precisions and seeds."""
    with folder.reading() as content:
        if model is None and content["description"] is None:
            raise InputError(
                f"{folder.path} holds the weights of a model built in Python, and no code: load it there, "
                "with Predictor.load(path, model=your_module)"
            )
        model = build_model(content["description"]) if model is None else unwrap(model)
        saved, tables, tensors = content["tables"], named_tables(model), dense_tensors(model)
        own = {key: rows.describe(table) | {"lookup": lookup_of(table)} for key, table in tables.items()}
        check_alike(
            f"the export at {folder.path}",
            _facts(saved, content["dense"]),
            _facts(own, {name: dense.describe(tensor) for name, tensor in tensors.items()}),
        )
        if unknown := {table["data_type"] for table in saved.values()} - DataType.__members__.keys():
            raise folder.damaged(MANIFEST, f"names the unknown precisions {unknown}")
        types = {table: DataType(saved[key]["data_type"]) for key, table in tables.items()}
        twins = {c: c.meta_twin([types[t] for t in c.tables]) for c in named_collections(model).values()}
        copy = copy_around(model, twins, _read_dense(folder, tensors) if with_dense else {})
        if with_dense:
            check_attributes(copy)
        for key, table in named_tables(copy).items():
            rows.reset(table, saved[key])
            rows.check_first_values(key, table, saved[key])
    return copy


def read_tables(folder: ExportFolder) -> dict[str, StoredRows]:
    with folder.reading() as content, ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = pool.map(lambda each: _read_table(folder, *each), enumerate(content["tables"].values()))
        return dict(zip(content["tables"], found, strict=True))


def _facts(tables: dict[str, Record], tensors: dict[str, Record]) -> dict[str, str]:
    lookups = {
        f"`{fact}` of table {key!r}": repr(value)
        for key, table in tables.items()
        for fact, value in table["lookup"].items()
    }
    return shapes(tables, tensors) | lookups


def _read_dense(folder: ExportFolder, tensors: dict[str, torch.Tensor]) -> dict[int, Any]:
    """What replaces each of these tensors in a copy of the model."""
    try:
        stored = safetensors.torch.load(bytes(folder.read(DENSE)))
    except safetensors.SafetensorError as error:
        raise folder.damaged(DENSE, f"is not a safetensors file ({error})") from None
    replacements = {}
    for name, tensor in tensors.items():
        if name not in stored or dense.describe(stored[name]) != dense.describe(tensor):
            raise folder.damaged(DENSE, f"does not hold {name!r} as the manifest says")
        values = stored.pop(name).clone()  # Aligned, as matrix products want it.
        replacements[id(tensor)] = nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values
    return replacements


def _read_table(folder: ExportFolder, number: int, saved: Record) -> StoredRows:
    rows_file, ids_file = table_files(number)
    count, (columns, dtype) = saved["stored_rows"], stored_as(DataType(saved["data_type"]), saved["width"])

    def matrix(name: str, data: mmap.mmap | bytearray, columns: int, dtype: torch.dtype) -> torch.Tensor:
        if len(data) != count * columns * dtype.itemsize:
            raise folder.damaged(name, "does not hold the rows that the manifest says")
        flat = torch.frombuffer(data, dtype=dtype) if count else torch.empty(0, dtype=dtype, device="cpu")
        return flat.view(count, columns)

    data = folder.read(rows_file)
    ids = None if count == saved["rows"] else matrix(ids_file, folder.read(ids_file), 1, torch.int64)[:, 0]
    return StoredRows(
        matrix(rows_file, data, columns, dtype), ids, data if isinstance(data, mmap.mmap) else None
    )
