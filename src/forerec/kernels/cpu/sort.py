"""A stable radix sort of keys that have 32 bits of an id above 32 bits of where it came from."""

from typing import Any

from forerec.kernels.cpu.memory import inline, int32s, stack

LOW = 0xFFFFFFFF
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
