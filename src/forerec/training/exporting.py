"""From a finished run to an export."""

from pathlib import Path
from typing import Any

from forerec.data import Encoder
from forerec.errors import InputError
from forerec.inference.exporting import write_export
from forerec.inference.folder import ExportFolder, is_export
from forerec.inference.sources import SavedModel
from forerec.models.base import ClickModel
from forerec.models.description import build_model
from forerec.specs import DataType
from forerec.tables import data_types, table_specs
from forerec.training.folder import RunFolder


def open_run(folder: RunFolder) -> tuple[ClickModel, dict[str, Any], Encoder]:
    """A finished run's model on the meta device, its description and its encoder."""
    if is_export(folder.path):
        raise InputError(f"{folder.path} is already an export: give the run that `forerec train` wrote")
    with folder.reading_config() as config:
        module = build_model(config["description"])
    if not folder.model.exists():
        raise InputError(
            f"the run {folder.path} has not finished; repeat its `forerec train` command with --resume"
        )
    return module, config["description"], Encoder.load(folder.encoder)


def export_run(run: Path, out: Path, precision: str) -> dict[str, Any]:
    """Tables that the precision would not shrink, such as the linear term's, stay in float32."""
    folder = RunFolder(run)
    module, description, encoder = open_run(folder)
    types = data_types(module, precision)
    for spec in table_specs(module):
        if types[spec.key].row_bytes(spec.width) >= DataType.FP32.row_bytes(spec.width):
            types[spec.key] = DataType.FP32
    write_export(out, SavedModel(module, folder.model), types, description, encoder)
    content = ExportFolder(out).content
    tables = content["tables"].values()
    return {
        "out": str(out),
        "precision": precision,
        "bytes": sum(file.stat().st_size for file in out.rglob("*") if file.is_file()),
        "table_bytes": sum(t["stored_rows"] * DataType(t["data_type"]).row_bytes(t["width"]) for t in tables),
        "table_bytes_fp32": sum(t["stored_rows"] * DataType.FP32.row_bytes(t["width"]) for t in tables),
        "sparse_tables": [key for key, t in content["tables"].items() if t["stored_rows"] < t["rows"]],
    }
