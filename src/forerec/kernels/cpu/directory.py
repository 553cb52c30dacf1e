"""The loops of a keyed shard's directory, which finds an id's row. `storage.directory` describes it."""

from typing import Any

import numpy as np

from forerec.kernels.cpu.launch import I64, kernel
from forerec.kernels.cpu.memory import address_of, inline, int32s, int64s, mix, move, stack, summon
from forerec.kernels.jobs import job_record

# An entry whose value is 0 is empty. Above 0 the value is the id's row + 1. Below, the id waits for
# admission, and has been in -value steps. `last` is the last step that the id was in, modulo 2**32.
ENTRY = np.dtype([("id", "i8"), ("value", "i4"), ("last", "i4")])
PAGE_ENTRIES = 1024
PAGE_BYTES = PAGE_ENTRIES * ENTRY.itemsize
_FULL = 3 * PAGE_ENTRIES // 4
NEVER = 2**40  # As `expire`.
_BLOCK = 64  # Ids whose entries are summoned together.

# `top` (int32) gives the page for the first `depth` bits of a hash. `notes` (int32) has each page's number
# of entries, and of hash bits that they share. `ids` (int64) has each row's id or, for a free row, the next
# free one. Rows below `used` have been handed out: `freed` of them are free again, `free` being the first.
DIRECTORY = job_record(
    "top depth pages page_count entries notes salt now admit expire ids used free freed admitted hand credit"
)


@inline
def _prefix(hashed: int, bits: int) -> int:
    return (hashed >> 32 & 0xFFFFFFFF) >> 32 - bits


@inline
def _home(own: Any, key: int) -> int:
    """The address at which the search for an id starts: that of a cache line with four entries."""
    hashed = mix(own.salt, key)
    return own.pages + PAGE_BYTES * int32s(own.top)[_prefix(hashed, own.depth)] + (hashed & PAGE_BYTES - 64)


@inline
def _after(pages: int, entry: int) -> int:
    return entry + 16 if (entry + 16 - pages) & PAGE_BYTES - 1 else entry + 16 - PAGE_BYTES


@inline
def _search(pages: int, entry: int, key: int) -> int:
    """The id's entry, or the empty one where it would go. An empty entry has the id 0."""
    line = int64s(entry)
    # Nearly all ids are in their first line, but not at its start: choose among the four without a branch.
    first = line[0] != key
    second = first & (line[2] != key)
    third = second & (line[4] != key)
    found = entry + 16 * (int(first) + int(second) + int(third))
    if int64s(found)[0] == key:
        return found
    while int32s(entry)[2] and int64s(entry)[0] != key:
        entry = _after(pages, entry)
    return entry


@inline
def _expired(own: Any, entry: int) -> bool:
    return (own.now - int32s(entry)[3]) & 0xFFFFFFFF >= own.expire


@kernel(DIRECTORY)
def find(
    task: int, worker: int, jobs: Any, parts: int, edges: I64, ids: I64, rows: I64, entries: I64, missed: I64
) -> None:
    """Write each id's row, or -1, and its entry if `entries` are asked for. Each task counts its misses."""
    number, part = task // parts, task % parts
    own, low, count = jobs[number], edges[number], edges[number + 1] - edges[number]
    first, last = low + count * part // parts, low + count * (part + 1) // parts
    pages, now, expire, misses, asked = own.pages, own.now, own.expire, 0, first
    for start in range(first, last, _BLOCK):
        goal = min(start + 2 * _BLOCK, last)
        for j in range(asked, goal):
            rows[j] = _home(own, ids[j])
        for j in range(asked, goal):
            summon(rows[j])
        asked = goal
        for j in range(start, min(start + _BLOCK, last)):
            entry = _search(pages, rows[j], ids[j])
            value, age = int32s(entry)[2], (now - int32s(entry)[3]) & 0xFFFFFFFF
            rows[j] = value - 1 if (value > 0) & (age < expire) else -1
            misses += rows[j] < 0
            if address_of(entries):
                entries[j] = entry
    missed[task] = misses


@inline
def _free_row(own: Any, value: int) -> None:
    if value > 0:
        int64s(own.ids)[value - 1], own.free = own.free, value - 1
        own.freed += 1


@inline
def _new_row(own: Any, key: int) -> int:
    row = own.free if own.freed else own.used
    if own.freed:
        own.free, own.freed = int64s(own.ids)[row], own.freed - 1
    else:
        own.used += 1
    int64s(own.ids)[row] = key
    own.admitted += 1
    return row


@inline
def _split(own: Any, page: int, key: int, copy: int) -> None:
    """Divide a full page, that of this id, by one more bit of the hash."""
    top, notes, new = int32s(own.top), int32s(own.notes), own.page_count
    bits, start = notes[2 * page + 1] + 1, own.pages + PAGE_BYTES * page
    if bits > own.depth:
        for at in range((2 << own.depth) - 1, -1, -1):
            top[at] = top[at >> 1]
        own.depth += 1
    upper = _prefix(mix(own.salt, key), bits) | 1
    for at in range(upper << own.depth - bits, upper + 1 << own.depth - bits):
        top[at] = new
    own.page_count += 1
    notes[2 * page], notes[2 * page + 1], notes[2 * new], notes[2 * new + 1] = 0, bits, 0, bits
    move(copy, start, PAGE_BYTES)
    for word in range(2 * PAGE_ENTRIES):
        int64s(start)[word] = 0
    for old in range(copy, copy + PAGE_BYTES, 16):
        if int32s(old)[2]:
            entry = _home(own, int64s(old)[0])
            while int32s(entry)[2]:
                entry = _after(own.pages, entry)
            int64s(entry)[0], int64s(entry)[1] = int64s(old)[0], int64s(old)[1]
            notes[2 * ((entry - own.pages) // PAGE_BYTES)] += 1


@inline
def _entry_for(own: Any, key: int, scratch: int) -> int:
    """The id's entry. Its value is 0 if the id is new or has expired."""
    while True:
        entry = _search(own.pages, _home(own, key), key)
        page, notes = (entry - own.pages) // PAGE_BYTES, int32s(own.notes)
        if int32s(entry)[2]:
            if _expired(own, entry):
                _free_row(own, int32s(entry)[2])
                int32s(entry)[2] = 0
            return entry
        if notes[2 * page] < _FULL:
            notes[2 * page] += 1
            own.entries += 1
            int64s(entry)[0] = key
            return entry
        _split(own, page, key, scratch)


@kernel(DIRECTORY)
def place(
    task: int, worker: int, jobs: Any, number: int, count: int, ids: I64, values: I64, ages: I64, rows: I64,
    started: I64,
) -> None:  # fmt: skip
    """Give ids these values and ages. For a value of 0 an id keeps its row, or gets a new one."""
    own, scratch = jobs[number], stack(PAGE_BYTES)
    for j in range(count):
        summon(_home(own, ids[min(j + 16, count - 1)]))
        fields, started[j] = int32s(_entry_for(own, ids[j], scratch)), 0
        if values[j]:
            _free_row(own, fields[2])
            fields[2] = values[j]
        elif fields[2] <= 0:
            fields[2], started[j] = _new_row(own, ids[j]) + 1, 1
        rows[j], fields[3] = fields[2] - 1, own.now - ages[j]


@inline
def _delete(own: Any, gap: int) -> None:
    """Close the gap by moving later entries back, so that a search can stop at an empty entry."""
    entry = _after(own.pages, gap)
    while int32s(entry)[2]:
        if (entry - _home(own, int64s(entry)[0])) & PAGE_BYTES - 1 >= (entry - gap) & PAGE_BYTES - 1:
            int64s(gap)[0], int64s(gap)[1] = int64s(entry)[0], int64s(entry)[1]
            gap = entry
        entry = _after(own.pages, entry)
    int64s(gap)[0], int64s(gap)[1] = 0, 0


@inline
def _sweep(own: Any) -> None:
    """Delete the expired entries of a few pages: enough to pass all twice in `expire` steps."""
    own.credit += 2 * own.page_count
    for _ in range(min(own.credit // own.expire, own.page_count)):
        own.hand = (own.hand + 1) % own.page_count
        start = own.pages + PAGE_BYTES * own.hand
        for entry in range(start, start + PAGE_BYTES, 16):
            while (int32s(entry)[2] != 0) & _expired(own, entry):
                _free_row(own, int32s(entry)[2])
                _delete(own, entry)
                int32s(own.notes)[2 * own.hand] -= 1
                own.entries -= 1
    own.credit %= own.expire


@kernel(DIRECTORY)
def step(
    task: int, worker: int, jobs: Any, states: I64, edges: I64, ids: I64, rows: I64, entries: I64,
    missed_edges: I64, missed: I64, started: I64,
) -> None:  # fmt: skip
    """Count one step of a directory whose state is 1, and with these ids in it if that is 2.

    `find` gave the rows and entries, and missed the ids at the places `missed`. Those get their rows here,
    if they train in this step. `started` gets each new row, at the id's first place.
    """
    own, scratch = jobs[task], stack(PAGE_BYTES)
    if not states[task]:
        return
    now = own.now + 1
    if states[task] == 2:
        last = edges[task + 1]
        for j in range(edges[task], last if address_of(entries) else 0):
            summon(entries[min(j + 48, last - 1)])
            if rows[j]:
                int32s(entries[j])[3] = now
        # The clock goes on, but only what had expired before this step counts as never seen.
        own.now, own.expire, last = now, own.expire + 1, missed_edges[task + 1]
        for k in range(missed_edges[task], last):
            summon(_home(own, ids[missed[min(k + 16, last - 1)]]))
            fields = int32s(_entry_for(own, ids[missed[k]], scratch))
            if not fields[2] or (now - fields[3]) & 0xFFFFFFFF:
                fields[2], fields[3] = fields[2] - 1, now
                if -fields[2] >= own.admit:
                    started[k] = _new_row(own, ids[missed[k]])
                    fields[2] = started[k] + 1
            rows[missed[k]] = 0 if own.admit else fields[2] - 1
        own.expire -= 1
    own.now = now
    if own.expire != NEVER:
        _sweep(own)


@inline
def _owner(key: int, groups: int) -> int:
    return _prefix(mix(0, key), 32) % groups


@kernel()
def owners(task: int, worker: int, ids: I64, count: int, groups: int, found: I64) -> None:
    """The row group of each id. Checkpoints name the groups of their pieces, so this cannot change."""
    for j in range(count):
        found[j] = _owner(ids[j], groups)


@kernel()
def number(
    task: int,
    worker: int,
    tables: I64,
    salt: int,
    ids: I64,
    numbers: I64,
    unique: I64,
    scratch: int,
    room: int,
) -> None:
    """Number a table's distinct ids from 0, row group by row group, and list them from its first place.

    `tables` has each one's first and last place, and its number of row groups. `room` is in int32s.
    """
    low, high, groups = tables[3 * task], tables[3 * task + 1], tables[3 * task + 2]
    size, distinct = 64, 0
    while size < 2 * (high - low):
        size *= 2
    seen = int32s(scratch + 4 * room * worker)  # Where an id first stood + 1, by its hash.
    starts = int32s(address_of(seen) + 4 * size)
    for at in range(size + groups + 1):
        seen[at] = 0
    for j in range(low, high):
        at = mix(salt, ids[j]) & size - 1
        while seen[at] and ids[low + seen[at] - 1] != ids[j]:
            at = at + 1 & size - 1
        if seen[at]:
            numbers[j] = -seen[at]
        else:
            seen[at], numbers[j] = j - low + 1, _owner(ids[j], groups)
            starts[numbers[j]] += 1
    for group in range(groups):
        starts[group], distinct = distinct, distinct + starts[group]
    for j in range(low, high):
        if numbers[j] < 0:
            numbers[j] = numbers[low - numbers[j] - 1]
        else:
            group = numbers[j]
            numbers[j], unique[low + starts[group]] = starts[group], ids[j]
            starts[group] += 1
