"""Inferring what a column is from its name and values, with a reason that a user can check."""

import re

import numpy as np

from forerec.data.encoding.transforms import to_seconds
from forerec.data.names import words
from forerec.data.readers.parsing import DIGITS, FRACTION, INTEGER, LIST, TEXT, TIME
from forerec.data.roles.survey import ColumnSurvey
from forerec.data.schema import Role
from forerec.errors import InputError

_ID_WORDS = "id ids uid uuid guid key code zip zipcode postcode sku isbn hash type category cat class group"
_THING_WORDS = (
    "user item movie product ad campaign advertiser publisher site app device customer store shop session "
    "brand country region city state occupation segment channel slot creative author artist song book"
)
_AMOUNT_WORDS = (
    "count cnt num n total sum mean avg age price amount cost income salary balance duration length size "
    "score rating views clicks visits impressions purchases quantity qty weight height distance "
    "seconds minutes hours days weeks months years year"
)
_TIME_WORDS = "time timestamp ts date datetime epoch at created updated unixtime"
_FEW = 16
_MANY = 100  # Among this many integers, one fraction or one leading zero does not decide the role.


def _says(name_words: list[str], vocabulary: str) -> bool:
    return not set(name_words).isdisjoint(vocabulary.split())


def _is_named_like_id(name: str) -> bool:
    name_words = words(name)
    thing = re.sub("(id|no|nr|num|number|idx|index)$", "", "".join(name_words))
    return _says(name_words[-1:], _ID_WORDS) or _says(name_words[:1], "id") or _says([thing], _THING_WORDS)


def infer_role(name: str, survey: ColumnSurvey, numbers: np.ndarray, labels: np.ndarray) -> tuple[Role, str]:
    """`numbers` and `labels` are a sample of the training rows."""
    kinds, present = survey.kinds, survey.present
    if not present:
        return "ignored", "always missing"
    values, labels = numbers[~np.isnan(numbers)], labels[~np.isnan(numbers)]
    if survey.is_list:
        if 20 * (kinds[LIST] + kinds[TEXT]) <= present:
            _refuse_among_measurements(name, survey, LIST, values, labels)
        return "list", "lists of ids"
    if survey.constant:
        return "ignored", "one value in every row"
    if kinds[TIME] == present:
        return "time", "dates or times"
    if kinds[TEXT] or kinds[TIME]:
        others = (TIME,) if 2 * kinds[TIME] <= present else (INTEGER, FRACTION, DIGITS)
        stray = next(kind for kind in (TEXT, *others) if kinds[kind])
        if 20 * kinds[stray] > present:
            return "sparse", "text"
        _refuse_among_measurements(name, survey, stray, values, labels)
        return "sparse", f"ids, mostly numbers ({kinds[stray]:,} hold text)"
    if len(values) and _says(words(name), _TIME_WORDS):
        low, high = np.quantile(to_seconds(values), [0.01, 0.99])
        if low > 3e8 and high < 4.2e9:
            return "time", "named like a time, and counted from 1970"
    if kinds[FRACTION]:
        if _says(words(name)[-1:], "id code") or (
            _is_named_like_id(name) and 20 * kinds[FRACTION] <= present
        ):
            return "sparse", "numbers, named like an id or code"
        if kinds[FRACTION] > 1 or present < _MANY:
            return "dense", "numbers with fractions"
        values, labels = values[values % 1 == 0], labels[values % 1 == 0]
    if kinds[DIGITS] > 1 or (kinds[DIGITS] and present < _MANY):
        return "sparse", "digits with leading zeros, or too long for a number"
    if not len(values):
        return "sparse", "integers, nearly always missing"
    return _integer_role(name, survey, values, labels)


def _refuse_among_measurements(
    name: str, survey: ColumnSurvey, stray: int, values: np.ndarray, labels: np.ndarray
) -> None:
    """A rare cell of the kind `stray` is one more id among ids. Among measurements it is a fault."""
    kinds, present = survey.kinds, survey.present
    measured = 20 * kinds[FRACTION] > present or 2 * kinds[TIME] > present
    varied = len(np.unique(values)) > min(100, len(values) / 5)  # Not so versions such as 4.1 and 4.1.2.
    if kinds[stray] and varied and (measured or _integer_role(name, survey, values, labels)[0] == "dense"):
        skipping = f", or --dense {name} --skip-bad-rows" if stray >= TEXT else ""
        raise InputError(
            f"{survey.first[stray]}, though nearly all its other values are measurements or times. "
            f"Mend it, or pass --sparse {name} to read the column as ids{skipping}."
        )


def _integer_role(
    name: str, survey: ColumnSurvey, values: np.ndarray, labels: np.ndarray
) -> tuple[Role, str]:
    distinct, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    span, name_words = distinct[-1] - distinct[0] + 1, words(name)
    all_differ = len(distinct) == len(values) >= 20
    if all_differ and (survey.steps >= 0.9 * survey.present or span <= 1.5 * survey.present):
        return "ignored", "a row counter"
    if _is_named_like_id(name):
        return "sparse", "integers, named like an id or code"
    if _says(name_words, _AMOUNT_WORDS):
        return "dense", "integers, named like an amount"
    if np.median(np.abs(values)) > 1e11:
        return "sparse", "integers too large for amounts"
    if distinct[0] < -1:
        return "dense", "integers, some negative"
    if len(distinct) <= _FEW:
        if (
            len(distinct) > 3
            and distinct[0] == 0
            and (np.diff(counts[1:]) <= 0).all()
            and counts[1] > 4 * counts[-1]
        ):
            return "dense", "small counts"
        return "sparse", f"{len(distinct)} integer codes"
    if _own_effects(inverse, counts, labels) > 5:
        return "sparse", "integers whose neighbours differ in their labels, like ids"
    if (
        np.mean(distinct % 5 == 0) > 0.5
        or np.mean(values[values != distinct[counts.argmax()]] % 5 == 0) > 0.6
    ):
        return "dense", "integers, mostly round"
    if _roughness(counts) > 0.25:
        return "sparse", "integers whose neighbours differ in frequency, like ids"
    gaps = np.diff(distinct)[counts[1:] > 2]
    if 2 * counts[counts > 2].sum() > len(values) and len(gaps) > _FEW and np.median(gaps) > 20:
        return "sparse", "integers that repeat yet lie far apart, like ids"
    quartiles = (np.quantile(values, [0.25, 0.5, 0.75]) - distinct[0]) / span
    even = np.allclose(quartiles, [0.25, 0.5, 0.75], atol=0.06)
    if even and 0 <= distinct[0] <= max(1, span / 1000) and survey.present > 2 * span:
        return "sparse", "integers used evenly from 0 or 1 up, like ids"
    return "dense", "integers spread like counts or measurements"


def _own_effects(inverse: np.ndarray, counts: np.ndarray, labels: np.ndarray) -> float:
    """A z-score of how far label rates differ between neighbouring values. A smooth trend adds little."""
    rate = labels.mean()
    rates = np.bincount(inverse, labels) / counts
    pairs = len(counts) // 2
    if pairs < 15 or min(rate, 1 - rate) * len(labels) < 200:
        return 0.0
    left, right = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    scores = (rates[left] - rates[right]) ** 2 / (rate * (1 - rate) * (1 / counts[left] + 1 / counts[right]))
    scores = np.minimum(scores, 9)  # So that one step in a trend does not decide.
    return float((scores.mean() - 1.1) * np.sqrt(pairs) / max(scores.std(), np.sqrt(2)))


def _roughness(counts: np.ndarray) -> float:
    """The squared relative gap between neighbouring values' counts, beyond chance: 0 if smooth, up to 1.

    The commonest value is left out, since amounts often pile up at zero or at a cap.
    """
    counts = np.delete(counts, counts.argmax())
    total, gap = counts[1:] + counts[:-1], np.diff(counts)
    weights = np.sqrt(total) * (total >= 10)
    if np.count_nonzero(weights) < 8:
        return 0.0
    return float(np.average((gap**2 / total - 1) / total, weights=weights))
