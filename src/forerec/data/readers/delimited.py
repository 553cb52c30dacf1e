"""CSV and its relatives. Arrow splits the fields; every column stays text."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from forerec.data.arrays import columns_of
from forerec.data.limits import MAX_LINE_BYTES
from forerec.data.names import clean_names
from forerec.data.readers.chunk import BadRows, Chunk
from forerec.data.readers.layout import Layout, one_byte, records_of
from forerec.data.readers.records import END, FIELDS, FILLED, LINE, OPEN_QUOTE, START
from forerec.data.readers.text import count_lines, text_blocks


class DelimitedFile:
    def __init__(self, path: Path, layout: Layout, encoding: str | None) -> None:
        self.path, self.layout, self.has_names = path, layout, layout.has_names
        self._encoding = encoding
        self.names = clean_names(layout.names, path)

    def _records(self) -> Iterator[tuple[bytes, bytes, np.ndarray]]:
        """(text, separator, records), where a quoted field may run from one block into the next."""
        rest, rest_line, separator = b"", 0, b""
        for line, block in text_blocks(self.path, self._encoding):
            block, separator = one_byte(block, self.layout.separator)
            text, line = rest + block, rest_line if rest else line
            records = records_of(text, separator, final=len(rest) > MAX_LINE_BYTES)
            records[:, LINE] += line
            end = records[-1, END] if len(records) else 0
            if rest := text[end:]:
                text = text[:end]
                rest_line = line + count_lines(text)
            yield text, separator, records
        if rest:
            records = records_of(rest, separator, final=True)
            records[:, LINE] += rest_line
            yield rest, separator, records

    def chunks(self, names: Sequence[str], bad: BadRows, keep_empty: bool) -> Iterator[Chunk]:
        width = len(self.names)
        convert = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), include_columns=list(names), check_utf8=False
        )
        for text, separator, records in self._records():
            data, filled = records[:, LINE] >= self.layout.first_line, records[:, FILLED] > 0
            sizes = records[:, END] - records[:, START]
            fits = records[:, FIELDS] == width
            if len(ragged := records[data & filled & ~fits]):
                line, fields = ragged[0, LINE], ragged[0, FIELDS]
                cause = f"expected {width} fields and found {fields}"
                cause = "a quote opens and does not close" if fields == OPEN_QUOTE else cause
                bad.report(len(ragged), f"{self.path}, line {line}: {cause}.")
            keep = data & fits & (filled | (keep_empty & (sizes > 1)))
            if not keep.any():
                continue
            if not keep.all():
                text = np.frombuffer(text, np.uint8)[np.repeat(keep, sizes)].tobytes()
            table = pyarrow.csv.read_csv(
                pa.BufferReader(text),
                pyarrow.csv.ReadOptions(column_names=self.names, use_threads=False, block_size=len(text) + 1),
                pyarrow.csv.ParseOptions(delimiter=separator.decode(), newlines_in_values=b'"' in text),
                convert,
            )
            yield Chunk(f"{self.path}, line", records[keep, LINE], columns_of(table))
