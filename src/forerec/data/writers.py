"""Writing tables as text or Parquet. A file appears under its name only when it is complete."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch

from forerec.data.arrays import to_arrow
from forerec.errors import InputError, writing

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t", "": ","}
_GROUP_ROWS = 1 << 16


class TableWriter:
    """A context manager. The suffix chooses the format; `bare` text has tabs and no header."""

    def __init__(self, path: str | Path, schema: pa.Schema, *, overwrite: bool, bare: bool = False) -> None:
        self.path, self._schema, self._bare = Path(path), schema, bare
        self._compression = _COMPRESSIONS.get(self.path.suffix.lower())
        self._suffix = (Path(self.path.stem) if self._compression else self.path).suffix.lower()
        if self._suffix not in _SEPARATORS and (self._suffix not in (".parquet", ".pq") or self._compression):
            raise InputError(
                f"{path}: end the name in .csv, .tsv or .parquet; text may add .gz, .zst or .bz2."
            )
        if self.path.exists() and not (overwrite and self.path.is_file()):
            raise InputError(f"{path} already exists. Remove it, or choose another name.")
        self._partial = self.path.with_name(f".{self.path.name}.{os.getpid()}.partial")
        self._pending: list[pa.Table] = []
        self._pending_rows = 0

    def __enter__(self) -> Self:
        with writing(self.path), ExitStack() as stack:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            stack.push(self._discard)
            stream = stack.enter_context(pa.output_stream(self._partial, self._compression))
            if self._suffix in _SEPARATORS:
                separator = "\t" if self._bare else _SEPARATORS[self._suffix]
                if not self._bare:
                    stream.write(separator.join(self._schema.names).encode() + b"\n")
                options = pyarrow.csv.WriteOptions(
                    include_header=False, delimiter=separator, quoting_style="none"
                )
                self._writer = stack.enter_context(
                    pyarrow.csv.CSVWriter(stream, self._schema, write_options=options)
                )
            else:
                self._writer = stack.enter_context(pyarrow.parquet.ParquetWriter(stream, self._schema))
            self._open = stack.pop_all()
        return self

    def _discard(self, error_type: type | None, *details: Any) -> None:
        """If even the header cannot be written, `__exit__` is not called."""
        if error_type is not None:
            self._partial.unlink(missing_ok=True)

    def write_columns(self, columns: list[pa.Array]) -> None:
        if not len(columns[0]):  # Arrow's CSV writer emits stray bytes for an empty chunk.
            return
        self._pending.append(pa.Table.from_arrays(columns, schema=self._schema))
        self._pending_rows += len(columns[0])
        if self._pending_rows >= _GROUP_ROWS:
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            with writing(self.path):
                self._writer.write_table(pa.concat_tables(self._pending))
        self._pending, self._pending_rows = [], 0

    def __exit__(self, error_type: type | None, *details: Any) -> None:
        try:
            if error_type is None:
                self._flush()
                with writing(self.path):
                    self._open.close()
                    self._partial.replace(self.path)
        finally:
            with suppress(OSError):  # The first error is the one to report.
                self._open.close()
            self._partial.unlink(missing_ok=True)


class ScoreWriter(TableWriter):
    """One float32 column, `score`."""

    def __init__(self, path: str | Path, *, overwrite: bool = False) -> None:
        super().__init__(path, pa.schema([("score", pa.float32())]), overwrite=overwrite)

    def write(self, scores: torch.Tensor) -> None:
        values = scores.float().numpy(force=True)
        self.write_columns([to_arrow(np.array(values, np.float32).ravel())])
