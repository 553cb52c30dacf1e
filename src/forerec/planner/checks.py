"""Checks of the values that describe a planning problem, whether from a caller or from JSON."""

import math
import numbers
from collections.abc import Collection
from typing import Any

from forerec.errors import PlanError


def integer(label: str, value: Any, low: int, high: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise PlanError(f"{label} must be an integer from {low:,} to {high:,}, not {value!r}")
    return int(value)


def number(label: str, value: Any, low: float, high: float = math.inf) -> float:
    real: Any = math.nan if isinstance(value, bool) or not isinstance(value, numbers.Real) else value
    if not low <= real <= min(high, 1e300):
        limits = f"from {low:g} to {high:g}" if high < math.inf else f"of {low:g} or more"
        raise PlanError(f"{label} must be a number {limits}, not {value!r}")
    return float(real)


def choice(label: str, value: Any, choices: Collection[Any]) -> Any:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise PlanError(f"{label} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value
