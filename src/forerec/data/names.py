"""Column names: cleaning, matching in any case, and what their words suggest."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from forerec.data.limits import MAX_COLUMNS
from forerec.errors import InputError

LABEL_NAMES = ("label", "click", "clicked", "target", "y")
CRITEO_DENSE = tuple(f"I{number}" for number in range(1, 14))
CRITEO_SPARSE = tuple(f"C{number}" for number in range(1, 27))


def fold(name: str) -> str:
    return name.strip().casefold()


def words(name: str) -> list[str]:
    """userId and user_id both give user, id."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def is_unnamed(name: str) -> bool:
    """As writers name a column that has no name, such as a data frame's index."""
    return re.fullmatch(r"Unnamed: \d+|__index_level_\d+__|rownames", name) is not None


def clean_names(names: Sequence[str], where: object) -> list[str]:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{where}: {len(names):,} columns are past the limit of {MAX_COLUMNS:,}. Drop some.")
    cleaned = [name.strip() or f"Unnamed: {index}" for index, name in enumerate(names)]
    if twice := [name for name, count in Counter(cleaned).items() if count > 1]:
        raise InputError(f"{where}: more than one column is named {twice[0]!r}. Rename one.")
    return cleaned


def find_columns(wanted: Iterable[str], names: Sequence[str], where: object, remedy: str = "") -> list[str]:
    """For each wanted name, the one among `names` that is spelt alike or else differs only in case."""
    exact, folded = set(names), dict[str, list[str]]()
    found = []
    for name in wanted:
        if name in exact:
            found.append(name)
            continue
        if not folded:
            for candidate in names:
                folded.setdefault(fold(candidate), []).append(candidate)
        matches = folded.get(fold(name), [])
        if len(matches) != 1:
            close = matches or difflib.get_close_matches(name, names, 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise InputError(f"{where} has no column {name!r}.{hint} It has {listing(names)}.{remedy}")
        found.append(matches[0])
    return found


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - 40:,} more" if len(names) > 40 else ""
    return ", ".join(repr(name[:60]) for name in names[:40]) + more
