"""Kernels that look over text before Arrow parses it."""

import numpy as np
from numba import njit

from forerec.kernels.caching import can_cache

START, END, LINE, FIELDS, FILLED, MARKED = range(6)
OPEN_QUOTE = -1  # In place of a count of fields.
# The marks of single bytes: a quote that is part of its value, and a space before a quoted field.
STRAY, PADDING = 1, 2


@njit(cache=can_cache(), nogil=True)
def count_line_feeds(data: np.ndarray) -> int:
    count = 0
    for start in range(0, len(data), 1 << 15):  # A narrow sum takes more bytes in each instruction.
        part, own = data[start : start + (1 << 15)], np.uint16(0)
        for at in range(len(part)):
            own = np.uint16(own + (part[at] == 10))
        count += int(own)
    return count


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
def _opens_field(data: np.ndarray, at: int, separator: int) -> bool:
    """Whether a quote at `at` opens a field that is closed on the same line."""
    if at == len(data) or data[at - 1] not in (separator, 10):
        return False
    close, lines = _closing_quote(data, at)
    return lines == 0 and close < len(data) and data[close + 1] in (separator, 10)


@njit(cache=can_cache(), nogil=True)
def _outline(data: np.ndarray, at: int, separator: int) -> tuple[int, int, int, int]:
    """Of the line from `at`, heeding no quotes: its fields, a bit for each with digits and for each with
    anything that no number has, and where the next line starts."""
    field = digits = words = 0
    while data[at] != 10:
        if data[at] == separator:
            field += 1
        elif field < 63 and 48 <= data[at] <= 57:
            digits |= 1 << field
        elif field < 63 and data[at] not in (32, 45, 46):
            words |= 1 << field
        at += 1
    return field + 1, digits, words, at + 1


@njit(cache=can_cache(), nogil=True)
def _swallows_rows(data: np.ndarray, start: int, close: int, separator: int, width: int) -> bool:
    """Whether most lines after that at `start`, up to `close`, are rows: as wide, and with its numbers."""
    _, digits, words, at = _outline(data, start, separator)
    numbers, lead = digits & ~words, 0
    while at <= close:
        fields, digits, words, after = _outline(data, at, separator)
        if after > at + 1:
            differ = numbers & words
            # In a wide log, a column or two may hold numbers in some rows and text in others.
            lead += 1 if fields == width and (differ == 0 or width > 8) else -1
        at = after
    return lead > 0


@njit(cache=can_cache(), nogil=True)
def find_records(
    data: np.ndarray, separator: int, width: int, final: bool, records: np.ndarray, marks: np.ndarray
) -> int:
    """Describe each record in a row of `records`, and count them. `data` ends in a line feed.

    `width` is the number of columns, or 0 if it is not known yet. LINE counts from 0. FILLED is 0 for a
    record of only separators and spaces. MARKED is 1 if a byte of the record has an entry in `marks`, which
    starts as zeros. Unless `final`, stop before a record whose quote may close in text yet to come.
    """
    count = start = line = inner_lines = filled = marked = at = 0
    fields, unclosed = 1, False
    while at < len(data):
        byte = data[np.uint64(at)]
        while byte != 10 and byte != 34:
            fields += byte == separator
            filled |= (byte > 32) & (byte != separator)
            at += 1
            byte = data[np.uint64(at)]
        if byte == 10:
            record = records[count]
            record[START], record[END], record[LINE] = start, at + 1, line
            record[FIELDS] = OPEN_QUOTE if unclosed and fields != width else fields
            record[FILLED], record[MARKED] = filled, marked
            count, start, line = count + 1, at + 1, line + inner_lines + 1
            fields, filled, marked, inner_lines, unclosed = 1, 0, 0, 0, False
        else:
            first = at
            while first > start and data[first - 1] == 32:
                first -= 1
            if first > start and data[first - 1] != separator:
                filled, at = 1, at + 1
                continue
            close, lines = _closing_quote(data, at)
            ends_field = close < len(data) and (data[close + 1] == separator or data[close + 1] == 10)
            if first < at:  # After spaces, a quote counts only if it plainly encloses the field.
                if lines or not ends_field:
                    filled, at = 1, at + 1
                    continue
                marks[first:at], marked = PADDING, 1
            elif close == len(data) and not final:
                break
            is_stray = close == len(data) or (lines > 0 and not ends_field)
            if (
                lines
                and not is_stray
                and width > 1
                and fields + _outline(data, at, separator)[0] - 1 == width
            ):
                is_stray = _swallows_rows(data, start, close, separator, width)
            if is_stray and separator != 9 and _opens_field(data, close, separator):
                # The file's writer quotes its fields, and would have escaped a quote that is part of one.
                fields, filled, at = OPEN_QUOTE, 1, _outline(data, at, separator)[3] - 2
            elif is_stray:
                marks[at], marked, filled, unclosed = STRAY, 1, 1, True
            else:
                filled |= (close > at + 1) | (width == 1)  # Writers quote a lone empty cell.
                at, inner_lines = close, inner_lines + lines
        at += 1
    return count


@njit(cache=can_cache(), nogil=True)
def quote_json_scalars(data: np.ndarray, out: np.ndarray) -> tuple[int, int, int]:
    """Copy JSON with numbers, true and false as strings, and no trailing comma. `out` is 3 times as long.

    Arrow then neither rounds a long id nor refuses a field that is a number in one row and text in the next.
    Returns the bytes written, the deepest nesting, and a lower bound on the number of distinct keys.
    """
    size = depth = deepest = name = 0
    comma = -1  # The place in `out` of a comma that only spaces have followed.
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
            if comma >= 0 and (byte in (93, 125) or (byte == 10 and out[comma - 1] == 125)):
                out[comma] = 32
            comma = size if byte == 44 and size else comma if byte in (9, 32) else -1
        out[size], size = byte, size + 1
    return size, deepest, int(seen.sum())


@njit(cache=can_cache(), nogil=True)
def objects_as_lines(data: np.ndarray, state: np.ndarray, out: np.ndarray) -> int:
    """Copy JSON objects, which may stand in an array, so that each takes one line. Returns the bytes written.

    `out` is twice as long as `data`. `state` starts as five zeros, and is so again after a whole document.
    """
    arrays, depth, in_string, escaped, in_item = state
    size = 0
    for byte in data:
        if in_string:
            in_string, escaped = int(escaped or byte != 34), int(byte == 92 and not escaped)
        elif depth == 0 and byte in (44, 91, 93):
            arrays += (byte == 91) - (byte == 93)
            out[size], size, in_item = 10, size + in_item, 0
            continue
        elif byte <= 32 and not in_item:
            continue
        else:
            depth, in_string = depth + (byte in (91, 123)) - (byte in (93, 125)), int(byte == 34)
        out[size], size, in_item = 32 if byte in (10, 13) else byte, size + 1, 1
        if depth == 0 and byte == 125 and not in_string:
            out[size], size, in_item = 10, size + 1, 0
    state[:] = arrays, depth, in_string, escaped, in_item
    return size
