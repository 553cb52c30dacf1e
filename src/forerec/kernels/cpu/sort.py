"""A stable radix sort of keys that have 32 bits of an id above 32 bits of where it came from."""

from typing import Any

import numpy as np

from forerec.kernels.cpu.memory import address_of, floats, inline, int32s, int64s, stack

LOW = 0xFFFFFFFF
ROOM = 40  # Bytes of scratch for each id or bag, whichever are more.
_MAX_DIGIT = 11  # Bits a pass: 2,048 counters stay in the first-level cache.


@inline
def bits_below(limit: int) -> int:
    bits = 1
    while (limit - 1) >> bits > 0:
        bits += 1
    return bits


@inline
def sort(keys: Any, spare: Any, count: int, bits: int) -> Any:
    """Sort by the lowest `bits` bits of the upper half; gives the sorted buffer, then the other."""
    widest = _MAX_DIGIT if count >= 512 else 7
    passes = (bits + widest - 1) // widest
    digit = (bits + passes - 1) // passes
    mask = (1 << digit) - 1
    cursor, coming = int32s(stack(4 << _MAX_DIGIT)), int32s(stack(4 << _MAX_DIGIT))
    for bucket in range(mask + 1):
        coming[bucket] = 0
    for j in range(count):
        coming[(keys[j] >> 32) & mask] += 1
    for done in range(passes):
        running, shift = 0, 32 + done * digit
        for bucket in range(mask + 1):
            cursor[bucket] = running
            running += coming[bucket]
            coming[bucket] = 0
        more = done + 1 < passes
        for j in range(count):
            key = keys[j]
            bucket = (key >> shift) & mask
            at = cursor[bucket]
            cursor[bucket] = at + 1
            spare[at] = key
            if more:
                coming[(key >> (shift + digit)) & mask] += 1
        keys, spare = spare, keys
    return keys, spare


@inline
def group_gradients(
    ids: Any,
    all_offsets: int,
    first_bag: Any,
    segments: Any,
    low: int,
    high: int,
    limit: int,
    scratch: int,
    room: int,
) -> Any:
    """What `group` and `spread` give for one table's unweighted segments, in scratch that stays in cache.

    That is the number of unique rows, the rows, their starts, and each id's gradient and factor.
    """
    keys, spare = int64s(scratch), int64s(scratch + 8 * room)
    starts, gradients = int64s(scratch + 16 * room), int64s(scratch + 24 * room)
    shares, scales = floats(scratch + 32 * room), floats(scratch + 36 * room)
    count = bags = means = 0
    for segment in range(low, high):
        offsets = int64s(all_offsets + 8 * first_bag[segment])
        first, stride, mean = segments[3 * segment], segments[3 * segment + 1], segments[3 * segment + 2]
        shift = count - offsets[0]
        for bag in range(first_bag[segment + 1] - first_bag[segment]):
            begin, end = offsets[bag], offsets[bag + 1]
            gradients[bags] = first + bag * stride
            shares[bags] = np.float32(1) / np.float32(max(end - begin, 1)) if mean else np.float32(1)
            for j in range(begin, end):
                keys[j + shift] = ids[j] << 32 | bags
            count, bags = end + shift, bags + 1
        means |= mean
    keys, sources = sort(keys, spare, count, bits_below(limit))
    for j in range(count if means else 0):
        scales[j] = shares[keys[j] & LOW]
    unique, previous, starts[0] = 0, -1, 0
    for j in range(count):  # The rows take the place of keys that have been read.
        row, sources[j] = keys[j] >> 32, gradients[keys[j] & LOW]
        unique += row != previous
        keys[unique - 1], starts[unique], previous = row, j + 1, row
    return unique, keys, starts, sources, floats(address_of(scales) if means else 0)
