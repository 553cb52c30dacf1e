"""One JSON object a line. A key that a row lacks is a missing value."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.json

from forerec.data.arrays import columns_of, view
from forerec.data.chunk import BadRows, Chunk
from forerec.data.names import clean_names
from forerec.data.records import quote_json_scalars
from forerec.data.text import text_blocks
from forerec.errors import InputError


def _parse(text: bytes) -> pa.Table:
    data = view(text, np.uint8)
    quoted = np.empty(3 * len(text), np.uint8)
    size = quote_json_scalars(data, quoted)
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=size + 1)
    return pyarrow.json.read_json(pa.BufferReader(pa.py_buffer(quoted[:size])), options)


def _is_object(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line, parse_int=str), dict)
    except (ValueError, RecursionError):
        return False


class JsonLinesFile:
    has_names = True

    def __init__(self, path: Path) -> None:
        self.path = path
        first = next(self._chunks(BadRows(skip=True)), None)
        if first is None:
            raise InputError(f"{path}, line 1: not a whole JSON object. Write one object a line.")
        self.names = list(first.columns)

    def _chunks(self, bad: BadRows) -> Iterator[Chunk]:
        for line, text in text_blocks(self.path):
            data = view(text, np.uint8)
            starts = np.concatenate([[0], np.flatnonzero(data == 10)[:-1] + 1])
            rows = np.flatnonzero(np.maximum.reduceat(data, starts) > 32)
            try:
                table = _parse(text)
            except pa.ArrowException:
                table = None
            if table is None or len(table) != len(rows):  # Only a block with a fault is read line by line.
                lines = text.split(b"\n")
                good = np.array([_is_object(lines[row]) for row in rows], bool)
                if len(broken := rows[~good]):
                    bad.report(len(broken), f"{self.path}, line {line + broken[0]}: not a whole JSON object.")
                rows = rows[good]
                table = self._parse_whole([lines[row] for row in rows], line) if len(rows) else None
            if table is not None and len(rows):
                columns = columns_of(table)
                named = zip(clean_names(list(columns), self.path), columns.values(), strict=True)
                yield Chunk(f"{self.path}, line", line + rows, dict(named))

    def _parse_whole(self, lines: list[bytes], first: int) -> pa.Table:
        try:
            return _parse(b"\n".join(lines))
        except pa.ArrowException as error:
            raise InputError(
                f"{self.path}, rows from line {first}: {error}. Give each key once, and always as a list or never."
            ) from error

    def chunks(self, names: Sequence[str], bad: BadRows, keep_empty: bool) -> Iterator[Chunk]:
        for chunk in self._chunks(bad):
            if late := [name for name in chunk.columns if name not in self.names]:
                raise InputError(
                    f"{chunk.where(0)} or soon after: the key {late[0]!r} is not in the file's first rows. "
                    "Give it in the first row, as null if need be."
                )
            absent = pa.nulls(len(chunk.places))
            yield Chunk(chunk.origin, chunk.places, {name: chunk.columns.get(name, absent) for name in names})
