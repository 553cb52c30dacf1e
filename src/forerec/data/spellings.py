"""Numbers, dates and lists whose spelling can be told only from their column: 1,5 or 01/02/2024 or [1, 2]."""

import re
from collections.abc import Mapping
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from forerec.data.cells import Cells, read_cells
from forerec.data.chunk import Chunk
from forerec.data.parsing import FRACTION, TEXT
from forerec.errors import InputError

_SPACES = " \u00a0\u202f"
_UNITS = f"$€£¥%'’{_SPACES}"  # noqa: RUF001


def _amount(point: str, group: str) -> str:
    unit = f"[{_SPACES}]*[$€£¥%]?[{_SPACES}]*"
    whole = rf"(\d*|[1-9]\d{{0,2}}([{group}'’{_SPACES}]\d{{3}})+)"  # noqa: RUF001
    return rf"^ *[-+−]?{unit}[-−]?{whole}(\{point}\d+)?([eE][-+]?\d+)?{unit}$"


# A spelling is one of these names, or a strptime format. Each has a pattern and the replacements to make.
_REWRITES = {
    "decimal point": (_amount(".", ","), [(f"[,{_UNITS}]", ""), ("−", "-")]),
    "decimal comma": (_amount(",", "."), [(f"[.{_UNITS}]", ""), ("−", "-"), (",", ".")]),
    "brackets": (
        r"^ *\[[^|]*\] *$",
        [(r"""^ *\[ *['"]?|['"]? *\] *$""", "|"), (r"""['"]? *, *['"]?|['"] +['"]""", "|")],
    ),
}
_DATES = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y", "%d/%m/%y", "%m/%d/%y", "%Y-%m-%d"),
    *("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%b %d %Y", "%a, %d %b %Y", "%d/%b/%Y"),
)
_CLOCKS = (
    " %H:%M:%S",
    " %H:%M",
    "",
    " %I:%M:%S %p",
    " %I:%M %p",
    " %H:%M:%S %z",
    " %H:%M:%S GMT",
    ":%H:%M:%S %z",
)
_DATE_LIKE = re.compile(
    r"([A-Za-z]{3}, )?(\d{1,4}[-/. ]\w{1,9}[-/. ]|[A-Za-z]{3,9} \d\d?,? )\d{2}(\d\d)?(?!\d)"
)


def _parses(text: str, form: str) -> bool:
    try:
        datetime.strptime(text, form)
    except ValueError:
        return False
    return True


def _respell(array: pa.Array, spelling: str) -> pa.Array:
    """Rewrites the cells that are spelt this way, and leaves the others."""
    if spelling in _REWRITES:
        pattern, replacements = _REWRITES[spelling]
        rewritten = array
        for old, new in replacements:
            rewritten = pc.replace_substring_regex(rewritten, old, new)
        fits = pc.match_substring_regex(array, pattern)
        if spelling != "brackets":
            fits = pc.and_(fits, pc.match_substring_regex(array, r"^[^eE]*\d"))
        return pc.if_else(fits, rewritten, array)
    trimmed, times = pc.ascii_trim_whitespace(array), pa.nulls(len(array), pa.string())
    for clock in _CLOCKS:
        parsed = pc.strptime(trimmed, spelling + clock, "s", error_is_null=True)
        times = pc.coalesce(times, parsed.cast(pa.timestamp("s")).cast(pa.string()))
        if times.null_count == array.null_count:
            break
    return pc.coalesce(times, array)


def _candidates(text: str) -> list[str]:
    found = [name for name, (pattern, _) in _REWRITES.items() if re.match(pattern, text)]
    if found or not _DATE_LIKE.match(text):
        return found
    return [
        date
        for date in _DATES
        if any(_parses(text, form + clock) for form in {date, date.replace("%b", "%B")} for clock in _CLOCKS)
    ]


class Spellings:
    """Settles each column's spelling at the first cells that need one, and keeps to it."""

    def __init__(self, known: Mapping[str, str], date_format: str | None) -> None:
        self.known, self.date_format = dict(known), date_format
        self._text: set[str] = set()

    def read(self, chunk: Chunk, name: str, cells: Cells, may_change: bool) -> tuple[pa.Array, Cells]:
        """The column with its cells in plain spelling. `may_change` allows a spelling not yet known."""
        array, known = chunk.columns[name], self.known.get(name)
        if name in self._text or (known is None and not may_change) or not (cells.kinds == TEXT).any():
            return array, cells
        try:
            array = array.cast(pa.string())
        except pa.ArrowInvalid:  # Binary ids.
            return array, cells
        row = int(np.argmax(cells.kinds == TEXT))
        candidates = [known] if known else []
        if may_change:
            text = array[row].as_py().strip()
            given = self.date_format and any(_parses(text, self.date_format + clock) for clock in _CLOCKS)
            candidates += [self.date_format] if self.date_format and given else _candidates(text[:4096])
        readings = {}
        for spelling in dict.fromkeys(candidates):
            respelt = _respell(array, spelling)
            readings[spelling] = respelt, read_cells(respelt)
        left = {spelling: np.count_nonzero(read.kinds == TEXT) for spelling, (_, read) in readings.items()}
        best = [spelling for spelling in left if left[spelling] == min(left.values())]
        if known in best:
            return readings[known]
        if not best or 2 * left[best[0]] > np.count_nonzero(cells.kinds == TEXT):
            if known is None:
                self._text.add(name)
            return readings[known] if known else (array, cells)
        numbers = [readings[spelling][1].numbers for spelling in best]
        if any(not np.array_equal(numbers[0], other, equal_nan=True) for other in numbers[1:]):
            best = [self._settle(chunk, name, row, cells, best)]
        self.known[name] = best[0]
        return readings[best[0]]

    def _settle(self, chunk: Chunk, name: str, row: int, cells: Cells, spellings: list[str]) -> str:
        """Choose between spellings that both fit and disagree, or refuse."""
        if spellings[0] not in _REWRITES:
            raise InputError(
                f"{chunk.quote(name, row)}, and its dates may be {spellings[0]} or {spellings[1]}. "
                "Set date_format to one of these, or write them as year-month-day."
            )
        if (cells.kinds == FRACTION).any():
            return "decimal point"
        others = {spelling for spelling in self.known.values() if spelling in spellings}
        if len(others) == 1:
            return others.pop()
        raise InputError(
            f"{chunk.quote(name, row)}, where the comma may mark decimals or thousands. "
            "Write the column with a decimal point and no thousands marks."
        )
