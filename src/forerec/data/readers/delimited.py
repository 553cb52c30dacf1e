"""CSV and its relatives. Arrow splits the fields; every column stays text."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from forerec.data.arrays import columns_of
from forerec.data.limits import MAX_LINE_BYTES
from forerec.data.names import clean_names
from forerec.data.readers.chunk import Chunk
from forerec.data.readers.layout import Layout, one_byte, records_of
from forerec.data.readers.records import END, FIELDS, FILLED, LINE, MARKED, OPEN_QUOTE, PADDING, START, STRAY
from forerec.data.readers.tally import Tally
from forerec.data.readers.text import count_lines, text_blocks, text_pieces
from forerec.paths import (
    Location,
)

_TOTAL = re.compile(rb'[ "]*(grand total|totals?|sum|summe|gesamt):?[ "]*(?![\w .-])', re.IGNORECASE)


class _Block(NamedTuple):
    """Whole records of a file. `records` and `marks` are as `find_records` gives them."""

    text: bytes
    separator: bytes
    records: np.ndarray
    marks: np.ndarray

    def kept_text(self, keep: np.ndarray) -> bytes:
        """These records as Arrow should see them. To it, a quote after a space is a plain character."""
        if keep.all() and not self.records[:, MARKED].any():
            return self.text
        data = np.frombuffer(self.text, np.uint8)
        kept = np.repeat(keep, self.records[:, END] - self.records[:, START])
        if not self.records[:, MARKED].any():
            return data[kept].tobytes()
        marks = self.marks[: len(data)]
        kept &= marks != PADDING
        return np.insert(data[kept], np.flatnonzero(marks[kept] == STRAY), ord(" ")).tobytes()

    def is_total(self, row: int) -> bool:
        """Whether the record is a word such as Total, which starts no row above it, and then only sums."""
        start, end = self.records[row, [START, END]]
        word = _TOTAL.match(self.text, start)
        if word is None or b"\n" + word[0] + self.separator in self.text[:start] or end - start > 1 << 16:
            return False
        cells = next(csv.reader([self.text[start:end].decode()], delimiter=self.separator.decode()))[1:]
        return bool(cells) and not any(re.search(r"[^\W\deE]", cell) for cell in cells)


class DelimitedFile:
    def __init__(self, path: Location, layout: Layout, encoding: str | None) -> None:
        self.path, self.layout, self.has_names = path, layout, layout.has_names
        self._encoding = encoding
        self.names = clean_names(layout.names, path)

    def _blocks(self) -> Iterator[_Block]:
        """A quoted field may run from one block of the file's text into the next."""
        rest, rest_line, separator, width = b"", 0, b"", len(self.names)
        for line, block in text_blocks(self.path, text_pieces(self.path, self._encoding)):
            block, separator = one_byte(block, self.layout.separator)
            text, line = rest + block, rest_line if rest else line
            records, marks = records_of(text, separator, width, final=len(rest) > MAX_LINE_BYTES)
            records[:, LINE] += line
            end = records[-1, END] if len(records) else 0
            if rest := text[end:]:
                text = text[:end]
                rest_line = line + count_lines(text)
            yield _Block(text, separator, records, marks)
        if rest:
            records, marks = records_of(rest, separator, width, final=True)
            records[:, LINE] += rest_line
            yield _Block(rest, separator, records, marks)

    def chunks(self, names: Sequence[str], tally: Tally) -> Iterator[Chunk]:
        tally.pass_over("titles and units", self.layout.titles)
        held: _Block | None = None  # It ends in what is a total row, if no other row follows.
        for block in self._blocks():
            filled = np.flatnonzero(block.records[:, FILLED])
            if held and len(filled):
                yield from self._read(held, names, tally)
                held = None
            if (
                len(filled)
                and block.records[filled[-1], LINE] > self.layout.first_line
                and block.is_total(filled[-1])
            ):
                held = block
            else:
                yield from self._read(block, names, tally)
        if held:
            total = np.flatnonzero(held.records[:, FILLED])[-1]
            held.records[total, LINE] = 0  # Like the header, it is then no line of data.
            tally.pass_over("total rows", 1)
            yield from self._read(held, names, tally)

    def _read(self, block: _Block, names: Sequence[str], tally: Tally) -> Iterator[Chunk]:
        records, width = block.records, len(self.names)
        data, filled = records[:, LINE] >= self.layout.first_line, records[:, FILLED] > 0
        fits = records[:, FIELDS] == width
        filled |= fits & self.layout.has_empty_rows
        for row in np.flatnonzero(data & filled & ~fits)[-1:]:
            if block.text[records[row, START] : records[row, END]].strip() == b"```":
                tally.pass_over("comments", 1)  # The end of a table that was copied from Markdown.
                data[row] = False
        if len(ragged := records[data & filled & ~fits]):
            line, fields = ragged[0, LINE], ragged[0, FIELDS]
            cause = f"expected {width} fields and found {fields}"
            cause = "a quote opens and does not close" if fields == OPEN_QUOTE else cause
            tally.reject(ragged[:, LINE], "too many or too few fields", f"{self.path}, line {line}: {cause}.")
        if not filled.all():
            tally.pass_over_empty(records[data & ~filled & (records[:, FIELDS] > 1), LINE])
        keep = data & fits & filled
        if not keep.any():
            return
        text = block.kept_text(keep)
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(column_names=self.names, use_threads=False, block_size=len(text) + 1),
            pyarrow.csv.ParseOptions(delimiter=block.separator.decode(), newlines_in_values=b'"' in text),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), include_columns=list(names), check_utf8=False
            ),
        )
        yield Chunk(f"{self.path}, line", records[keep, LINE], columns_of(table))
