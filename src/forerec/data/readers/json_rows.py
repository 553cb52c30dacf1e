"""JSON Lines, or a JSON array of objects. A key that a row lacks is a missing value."""

import codecs
import json
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.json

from forerec.data.arrays import columns_of, view
from forerec.data.limits import MAX_COLUMNS, MAX_JSON_DEPTH
from forerec.data.names import clean_names
from forerec.data.readers.chunk import Chunk, Stretch
from forerec.data.readers.records import objects_as_lines, quote_json_scalars
from forerec.data.readers.tally import Tally
from forerec.data.readers.text import is_plain_text, text_blocks, text_pieces
from forerec.errors import InputError
from forerec.paths import Location


def _quoted(text: bytes) -> tuple[np.ndarray, int, int]:
    """What Arrow parses, its deepest nesting, and a lower bound on its distinct keys."""
    quoted = np.empty(3 * len(text) + 1, np.uint8)
    size, depth, keys = quote_json_scalars(view(text, np.uint8), quoted)
    return quoted[:size], depth, keys


def _parse(text: bytes, where: str) -> pa.Table:
    quoted, depth, keys = _quoted(text)
    if depth > MAX_JSON_DEPTH or keys > MAX_COLUMNS:
        raise InputError(
            f"{where}: past the limit of {MAX_JSON_DEPTH} levels or of {MAX_COLUMNS:,} keys. "
            "Use one key a column, and a list for many ids."
        )
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(quoted) + 1)
    return pyarrow.json.read_json(pa.BufferReader(pa.py_buffer(quoted)), options)


def _is_object(line: bytes) -> bool:
    try:
        return isinstance(json.loads(_quoted(line + b"\n")[0].tobytes()), dict)
    except (ValueError, RecursionError):
        return False


def _as_lines(path: Location, pieces: Iterator[bytes]) -> Iterator[bytes]:
    state = np.zeros(5, np.int64)
    for number, piece in enumerate(pieces):
        out = np.empty(2 * len(piece) + 1, np.uint8)
        data = view(piece if number else piece.removeprefix(codecs.BOM_UTF8), np.uint8)
        yield out[: objects_as_lines(data, state, out)].tobytes()
    if state.any():
        raise InputError(f"{path} is truncated or damaged: its JSON does not close. Copy it again.")


class JsonFile:
    """With `by_line` each line is an object, so a broken one spoils no other. Otherwise brackets end them."""

    has_names = True

    def __init__(self, path: Location, encoding: str | None, by_line: bool) -> None:
        self.path, self._encoding, self._by_line = path, encoding, by_line
        self._unit = "line" if by_line else "object"
        first = next(self._chunks(Tally(skip=True), Stretch()), None)
        if first is None:
            raise InputError(f"{path}, {self._unit} 1: not a whole JSON object. Write one object a line.")
        self.names = list(first.columns)

    def cuts(self, size: int) -> list[Stretch] | None:
        return None if self._by_line and is_plain_text(self.path, self._encoding) else [Stretch()]

    def _chunks(self, tally: Tally, stretch: Stretch) -> Iterator[Chunk]:
        pieces, origin = text_pieces(self.path, self._encoding, stretch), f"{self.path}, {self._unit}"
        pieces = pieces if self._by_line else _as_lines(self.path, pieces)
        for line, text in text_blocks(self.path, pieces, stretch.first):
            data = view(text, np.uint8)
            starts = np.concatenate([[0], np.flatnonzero(data == 10)[:-1] + 1])
            rows = np.flatnonzero(np.maximum.reduceat(data, starts) > 32)
            where = f"{self.path}, rows from {self._unit} {line}"
            try:
                table = _parse(text, where)
            except pa.ArrowException:
                table = None
            if table is None or len(table) != len(rows):  # Only a block with a fault is read line by line.
                lines = text.split(b"\n")
                good = np.array([_is_object(lines[row]) for row in rows], bool)
                comments = np.array(
                    [lines[row].lstrip().startswith((b"#", b"//", b"```")) for row in rows], bool
                )
                tally.pass_over("comments", int(comments.sum()))
                if len(broken := rows[~good & ~comments]):
                    first = f"{origin} {line + broken[0]}: not a whole JSON object."
                    tally.reject(line + broken, "broken JSON", first)
                rows = rows[good]
                table = self._parse_whole([lines[row] for row in rows], where) if len(rows) else None
            if table is not None and len(rows):
                columns = columns_of(table)
                named = zip(clean_names(list(columns), self.path), columns.values(), strict=True)
                yield Chunk(origin, line + rows, dict(named))

    def _parse_whole(self, lines: list[bytes], where: str) -> pa.Table:
        try:
            return _parse(b"\n".join([*lines, b""]), where)
        except pa.ArrowException as error:
            raise InputError(
                f"{where}: {error}. Give each key once, and always as a list or never."
            ) from error

    def chunks(self, names: Sequence[str], tally: Tally, stretch: Stretch) -> Iterator[Chunk]:
        for chunk in self._chunks(tally, stretch):
            absent = pa.nulls(len(chunk.places))
            yield Chunk(chunk.origin, chunk.places, dict.fromkeys(names, absent) | chunk.columns)
