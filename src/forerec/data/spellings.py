"""Numbers, dates and lists whose spelling only their column can tell: 1,5 or 01/02/2024 or [1, 2]."""

import re
from collections.abc import Mapping
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from forerec.data.cells import Cells, read_cells
from forerec.data.chunk import Chunk, Expected
from forerec.data.parsing import FRACTION, TEXT
from forerec.errors import InputError

_POINT, _COMMA, _BRACKETS = "decimal point", "decimal comma", "brackets"
_SPACES, _APOSTROPHES, _UNITS = " \u00a0\u202f", "'\u2019", "$€£¥%"


def _amounts(point: str, group: str) -> tuple[str, list[tuple[str, str]]]:
    unit = f"[{_SPACES}]*[{_UNITS}]?[{_SPACES}]*"
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}{_APOSTROPHES}{_SPACES}]\d{{3}})+)"
    size = rf"{unit}[-−]?({whole}(\{point}\d+)?|\{point}\d+)([eE][-+]?\d+)?{unit}"
    marks = f"[{group}{_APOSTROPHES}{_SPACES}{_UNITS})]"
    replacements = [(marks, ""), ("[−(]", "-"), ("^(.*)-$", r"-\1"), (",", ".")]
    return rf"^ *([-+−]?{size}|{size}-|\({size}\)) *$", replacements


# A spelling is one of these names, or a strptime format. Each name has a pattern and replacements to make.
_REWRITES = {
    _POINT: _amounts(".", ","),
    _COMMA: _amounts(",", "."),
    _BRACKETS: (r"^ *\[[^|]*\] *$", [(r"""['"]? *[\[\],] *['"]?|['"] +['"]""", "|")]),
}
_DATES = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y", "%d/%m/%y", "%m/%d/%y", "%Y-%m-%d"),
    *("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%b %d %Y", "%a, %d %b %Y", "%d/%b/%Y"),
)
_CLOCKS = (
    *(" %H:%M:%S", " %H:%M", "", " %I:%M:%S %p", " %I:%M %p"),
    *(" %H:%M:%S %z", " %H:%M:%S GMT", ":%H:%M:%S %z"),
)
_DATE_LIKE = re.compile(r"(\w{3}, )?(\d{1,4}[-/. ]\w{1,9}[-/. ]|[A-Za-z]{3,9} \d\d?,? )\d{2}(\d\d)?(?!\d)")


def _is_date(text: str, date: str) -> bool:
    for form in (day + clock for day in (date, date.replace("%b", "%B")) for clock in _CLOCKS):
        try:
            datetime.strptime(text, form)
        except (ValueError, re.error):
            continue
        return True
    return False


def _respell(array: pa.Array, spelling: str) -> pa.Array:
    """Rewrites the cells that are spelt this way, and leaves the others."""
    if spelling in _REWRITES:
        pattern, replacements = _REWRITES[spelling]
        rewritten = array
        for old, new in replacements:
            rewritten = pc.replace_substring_regex(rewritten, old, new)
        return pc.if_else(pc.match_substring_regex(array, pattern), rewritten, array)
    trimmed, times = pc.ascii_trim_whitespace(array), pa.nulls(len(array), pa.string())
    for clock in _CLOCKS:
        parsed = pc.strptime(trimmed, spelling + clock, "s", error_is_null=True)
        times = pc.coalesce(times, parsed.cast(pa.timestamp("s")).cast(pa.string()))
        if times.null_count == array.null_count:
            break
    return pc.coalesce(times, array)


class Spellings:
    """Settles each column's spelling at the first cells that need one, and keeps to it while it fits."""

    def __init__(self, known: Mapping[str, str], date_format: str | None) -> None:
        self.known, self._date_format = dict(known), date_format
        self._text: set[str] = set()  # Columns of plain text.
        self._comma_origin = ""  # The last file seen to have decimal commas.

    def _candidates(self, text: str, expected: Expected) -> list[str]:
        if expected == "list":
            return [_BRACKETS] if text.startswith("[") else []
        if self._date_format and _is_date(text, self._date_format):
            return [self._date_format]
        found = [name for name, (pattern, _) in _REWRITES.items() if re.match(pattern, text)]
        return found or [date for date in _DATES if _DATE_LIKE.match(text) and _is_date(text, date)]

    def read(self, chunk: Chunk, name: str, cells: Cells, expected: Expected) -> tuple[pa.Array, Cells]:
        """The column and its cells in plain spelling."""
        array, known = chunk.columns[name], self.known.get(name)
        if name in self._text or (known is None and expected == "sparse"):
            return array, cells
        if not len(rows := np.flatnonzero(cells.kinds == TEXT)):
            return array, cells
        try:
            array = array.cast(pa.string())
        except pa.ArrowInvalid:  # Binary ids.
            return array, cells
        candidates = [known] if known else []
        for row in {rows[0], rows[len(rows) // 2]} if expected != "sparse" else ():
            candidates += self._candidates(array[row].as_py().strip()[:4096], expected)
        arrays = {spelling: _respell(array, spelling) for spelling in sorted(set(candidates))}
        readings = {spelling: read_cells(respelt) for spelling, respelt in arrays.items()}
        left = {spelling: np.count_nonzero(read.kinds == TEXT) for spelling, read in readings.items()}
        best = [s for s in left if left[s] == min(left.values()) and 2 * left[s] <= len(rows)]
        if known and (known in best or not best):
            spelling = known
        elif not best:
            if expected in ("any", "list"):
                self._text.add(name)
            return array, cells
        elif all(
            np.array_equal(readings[best[0]].numbers, readings[s].numbers, equal_nan=True) for s in best
        ):
            spelling = _POINT if _POINT in best else best[0]
        else:
            spelling = self._settle(chunk, name, rows[0], cells, best)
        self.known[name] = spelling
        if spelling == _COMMA:
            self._comma_origin = chunk.origin
        return arrays[spelling], readings[spelling]

    def _settle(self, chunk: Chunk, name: str, row: int, cells: Cells, spellings: list[str]) -> str:
        """Choose between spellings that both fit and disagree, or refuse."""
        if spellings[0] not in _REWRITES:
            raise InputError(
                f"{chunk.quote(name, row)}, and its dates may be {spellings[0]} or {spellings[1]}. "
                "Set date_format to one of these, or write them as year-month-day."
            )
        if self._comma_origin == chunk.origin:
            return _COMMA
        if (cells.kinds == FRACTION).any() or _POINT in self.known.values():
            return _POINT
        raise InputError(
            f"{chunk.quote(name, row)}, where the comma may mark decimals or thousands. "
            "Write the column with a decimal point and no thousands marks."
        )

    def regroup(self, chunk: Chunk, name: str, cells: Cells) -> Cells:
        """In a file with decimal commas, a column of numbers such as 1.234 counts in thousands."""
        array = chunk.columns[name]
        if self._comma_origin != chunk.origin or array.type != pa.string() or cells.kinds.max() > FRACTION:
            return cells
        dotted = array.filter(pc.match_substring(array, "."))
        grouped = pc.all(pc.match_substring_regex(dotted, _REWRITES[_COMMA][0])).as_py()
        return read_cells(_respell(array, _COMMA)) if grouped else cells
