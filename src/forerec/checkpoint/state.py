"""Returns a table's weights to a checkpoint's first values, while its optimizer's state stays as it is."""

import tempfile

import safetensors.torch
import torch

from forerec.checkpoint import rows
from forerec.checkpoint.manifest import Record
from forerec.checkpoint.pieces import PIECE_BYTES, pack
from forerec.errors import writing
from forerec.tables import RowBlock, Table


def reset_weights(table: Table, saved: Record) -> None:
    """Prepare a table for a checkpoint's rows. Those that the checkpoint lacks get their first values."""
    if table.spec.keyed or (
        saved["first_values"] is None and saved["rows"] == table.spec.rows
    ):  # None is left.
        table.first.restore(saved["seed"], saved["init_by_block"])
        return
    # Only a reset clears a cache of its old first values. The state, which may exceed memory, waits on disk.
    steps, spans = table.steps, []
    with (
        writing(f"the optimizer state of table {table.spec.name!r}", "Set TMPDIR to a disk with room"),
        tempfile.TemporaryFile() as file,
    ):
        for block in table.read_blocks(PIECE_BYTES, replicas=True):
            used = torch.zeros(len(block.rows), dtype=torch.bool, device="cpu")
            for values in block.state.values():
                used |= values.any(1)
            if used.any():
                data = pack({name: each[used] for name, each in {"rows": block.rows, **block.state}.items()})
                spans.append((block.columns, file.write(data)))
        file.seek(0)
        rows.reset(table, saved)
        table.steps = steps
        for columns, size in spans:
            state = safetensors.torch.load(file.read(size))
            ids = state.pop("rows")
            weight = table.first_values(ids)[:, columns.start : columns.stop]
            table.write_block(RowBlock(ids, columns, weight, state))
