"""Sizes past which input is refused, far above those of real logs."""

MAX_LINE_BYTES = 16 << 20
MAX_COLUMNS = 10_000
MAX_BAG = 100_000
MAX_JSON_DEPTH = 64
