"""Which rows of a log are held out to validate: the latest ones where it has the events' time."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from forerec.data.encoding.hashing import HOLD_OUT, draw
from forerec.data.encoding.transforms import to_seconds
from forerec.data.names import words
from forerec.data.options import DataOptions
from forerec.data.preparing.spool import Page, Spool
from forerec.data.readers.cells import Values
from forerec.data.schema import Role
from forerec.errors import InputError

RANDOM = "random"
_SAMPLE = 1 << 20
_AT = (["time"], ["at"])
_CLOCKS = {"timestamp", "ts", "date", "datetime", "unixtime", "epoch"}
# A time with such a name belongs to the user or the item, and not to the event.
_NOT_EVENTS = (
    "birth dob born signup sign regist join member release publi launch expir founded hire first last prev "
    "since due account"
)


def may_be_event_time(name: str, role: Role | None) -> bool:
    """Guess if a column holds the event's time. Without the role `time`, its name must say so."""
    parts = words(name)
    if any(part.startswith(tuple(_NOT_EVENTS.split())) for part in parts):
        return False
    if {"created", "updated"} & set(parts) and {"user", "item", "product", "customer", "ad"} & set(parts):
        return False
    return role == "time" or bool(_CLOCKS & set(parts[-1:])) or (role == "ignored" and parts[-1:] in _AT)


@dataclass(frozen=True)
class Holdout:
    seed: int
    fraction: float
    column: str | None = None  # None draws the rows at random.
    is_time: bool = False
    cut: float = 0.0  # The earliest time that is held out.
    rows: int = 0  # This is the number of rows that are held out.

    def mask(self, page: Page, clock: Values | None) -> np.ndarray:
        """Which of a page's rows are held out, given its `column`. A row without a time is not."""
        if clock is None:
            return draw(self.seed, HOLD_OUT, page.first, page.rows) < self.fraction
        return _times(clock, self.is_time) >= self.cut

    def counted(self, spool: Spool) -> "Holdout":
        """With its `rows` filled in."""
        clocks = itertools.repeat(None) if self.column is None else spool.column(self.column)
        rows = sum(int(np.count_nonzero(mask)) for mask in map(self.mask, spool.pages, clocks))
        # By chance, a log of a few rows may have all of them drawn.
        return replace(self, rows=rows) if rows < spool.rows else replace(self, fraction=0.0)


def choose_holdout(
    spool: Spool, options: DataOptions, asked: str | None, roles: Mapping[str, Role], given: bool
) -> Holdout:
    """`asked` is the column of `split_by`, and `given` says that there are validation files."""
    random = Holdout(options.seed, 0.0 if given else options.valid_fraction)
    if not random.fraction or (asked is None and options.split_by == RANDOM):
        return random.counted(spool)
    names = [name for name, role in roles.items() if name in spool.numeric and may_be_event_time(name, role)]
    samples = {name: _sample(spool, name, roles[name] == "time") for name in ([asked] if asked else names)}
    usable = {name: times for name, times in samples.items() if len(times) and times[0] < times[-1]}
    if asked and not usable:
        raise InputError(
            f"--split-by {asked} needs times or numbers that differ between rows, and that column has none. "
            "Name another column, or pass --split-by random."
        )
    if not asked:  # The time of a later step, such as a purchase, is missing in most rows.
        least = 0.9 * min(spool.rows, _SAMPLE / 2)
        usable = {name: times for name, times in usable.items() if len(times) >= least}
    if not usable:
        return random.counted(spool)
    # Prefer time columns, then the latest 5th percentile: events come after their users and items.
    name = max(usable, key=lambda name: (roles[name] == "time", usable[name][len(usable[name]) // 20]))
    cut = _cut(usable[name], random.fraction)
    return replace(random, column=name, is_time=roles[name] == "time", cut=cut).counted(spool)


def _times(clock: Values, is_time: bool) -> np.ndarray:
    """In one unit, since a log may count some times in seconds and others in milliseconds."""
    return to_seconds(clock.by_row().numbers) if is_time else clock.by_row().numbers


def _sample(spool: Spool, name: str, is_time: bool) -> np.ndarray:
    """Return an evenly spaced sample of the column, sorted and without missing values."""
    step = -(-spool.rows // _SAMPLE)
    times = np.concatenate([_times(each, is_time)[::step].copy() for each in spool.column(name)])
    return np.sort(times[~np.isnan(times)])


def _cut(times: np.ndarray, fraction: float) -> float:
    """Rows of one time stay together, so the share that is held out is the nearest that can be had."""
    distinct, starts = np.unique(times, return_index=True)
    shares = 1 - starts[1:] / len(times)
    return float(distinct[1:][np.abs(np.log(shares / fraction)).argmin()])
