"""Kernels that look over text before Arrow parses it."""

import numpy as np
from numba import njit

from forerec.kernels.caching import can_cache

START, END, LINE, FIELDS, FILLED = range(5)
OPEN_QUOTE = -1  # In place of a count of fields.


@njit(cache=can_cache(), nogil=True)
def _closing_quote(data: np.ndarray, at: int) -> tuple[int, int]:
    """Where the field quoted at `at` closes, or len(data), and the line feeds inside it."""
    lines = 0
    at += 1
    while at < len(data):
        if data[at] == 34:
            if data[at + 1] != 34:
                break
            at += 1
        lines += data[at] == 10
        at += 1
    return at, lines


@njit(cache=can_cache(), nogil=True)
def find_records(data: np.ndarray, separator: int, final: bool, records: np.ndarray) -> int:
    """Describe each record in a row of `records`, and count them. `data` ends in a line feed.

    LINE counts from 0. FILLED is 0 for a record of only separators and spaces. Unless `final`, stop before a
    record whose quote may close in text yet to come.
    """
    count = start = line = inner_lines = filled = at = 0
    fields = 1
    while at < len(data):
        byte = data[np.uint64(at)]
        if byte == 10:
            record = records[count]
            record[START], record[END], record[LINE] = start, at + 1, line
            record[FIELDS], record[FILLED] = fields, filled
            count, start, line = count + 1, at + 1, line + inner_lines + 1
            fields, filled, inner_lines = 1, 0, 0
        elif byte == 34 and (at == start or data[at - 1] == separator):
            close, lines = _closing_quote(data, at)
            if close == len(data) and not final:
                break
            # A stray quote would otherwise swallow every line up to the next one.
            if close == len(data) or (lines and data[close + 1] != separator and data[close + 1] != 10):
                fields, filled = OPEN_QUOTE, 1
                while data[at + 1] != 10:
                    at += 1
            else:
                filled |= close > at + 1
                at, inner_lines = close, inner_lines + lines
        else:
            fields += byte == separator
            filled |= (byte > 32) & (byte != separator)
        at += 1
    return count


@njit(cache=can_cache(), nogil=True)
def quote_json_scalars(data: np.ndarray, out: np.ndarray) -> tuple[int, int, int]:
    """Copy JSON with numbers, true and false as strings. `out` is three times as long.

    Arrow then neither rounds a long id nor refuses a field that is a number in one row and text in the next.
    Returns the bytes written, the deepest nesting, and a lower bound on the number of distinct keys.
    """
    size = depth = deepest = name = 0
    seen = np.zeros(1 << 16, np.bool_)
    in_string = escaped = in_scalar = False
    for at in range(len(data)):
        byte = data[at]
        if in_string:
            in_string = byte != 10 and (escaped or byte != 34)
            escaped = byte == 92 and not escaped
            name = (name + byte) * 0x2545F4914F6CDD1D
        else:
            seen[(name >> 48) & 0xFFFF] |= byte == 58
            name = name if byte <= 32 else 0
            depth = max(0, depth + (byte in (91, 123)) - (byte in (93, 125))) if byte != 10 else 0
            deepest = max(deepest, depth)
            in_string = byte == 34
            delimiter = byte <= 32 or byte in (34, 44, 58, 91, 93, 123, 125)
            starts = not in_scalar and (48 <= byte <= 57 or byte in (45, 73, 78, 102, 116))
            if starts or (in_scalar and delimiter):
                out[size], size, in_scalar = 34, size + 1, starts
        out[size], size = byte, size + 1
    return size, deepest, int(seen.sum())
