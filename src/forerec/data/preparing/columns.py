"""Fitting one column of a spooled log: its role, its scaling and its features.

The held-out rows count too, since the model trains on them in the end. Their labels decide no id's row.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from forerec.data.encoding.counts import MOST_USES
from forerec.data.encoding.hashing import KeyCounter
from forerec.data.encoding.scaling import Scaling, fit_edges, fit_vectors
from forerec.data.encoding.transforms import (
    NO_DATA,
    Transform,
    from_serial_days,
    integer_keys,
    single_keys,
    to_seconds,
)
from forerec.data.options import DataOptions
from forerec.data.preparing.samples import Sample, take
from forerec.data.preparing.spool import Spool
from forerec.data.readers.parsing import MISSING_KEY, TEXT, TIME
from forerec.data.roles.declared import GIVEN, is_typed
from forerec.data.roles.inferred import infer_role
from forerec.data.roles.leaks import gives_away
from forerec.data.roles.survey import ColumnSurvey
from forerec.data.schema import Column, FeatureKind
from forerec.errors import InputError

_MIN_COUNTED, _MAX_COUNTED = 1 << 18, 1 << 30
_MIN_REPEATED = 0.02  # An inferred column with a smaller share of repeated ids gets no table.


def count_ids(spool: Spool, name: str, role: str, most: int | None) -> tuple[np.ndarray, np.ndarray, int]:
    """Keys, their counts and the number of ids. The counts fall short of it if the counter filled up.

    `most` is the size of the largest vocabulary that is wanted.
    """
    counter, total = KeyCounter(_MAX_COUNTED if most is None else max(4 * most, _MIN_COUNTED)), 0
    for values in spool.column(name):
        if role == "list":
            counter.add(items := values.bags().values)
            total += len(items)
        else:
            counter.add(
                integer_keys(values.numbers) if role == "dense" else single_keys(values), values.counts
            )
            total += values.rows
    return *counter.result(), total


class FeatureArrays(NamedTuple):
    data: np.ndarray  # Its transform's.
    counts: np.ndarray  # As in `Feature`.
    uses: np.ndarray  # These two as in `Counts`.
    rare: np.ndarray = NO_DATA


@dataclass
class Fitted:
    """Holds the result of fitting one column. Its arrays are stored separately."""

    column: Column
    leaks: bool = False  # Whether it alone tells a label, and its role was not given.
    scaling: Scaling | None = None
    features: list[tuple[FeatureKind, int]] = field(default_factory=list)  # With the ids that each counted.


class ColumnFitter:
    """Call `fit` once. `arrays` then has those of each feature, or a vector's means and deviations."""

    def __init__(self, name: str, survey: ColumnSurvey, options: DataOptions, spool: Spool) -> None:
        self._name, self._survey, self._options, self._spool = name, survey, options, spool
        self._features: list[tuple[FeatureKind, int]] = []
        self.arrays: list[np.ndarray] = []

    def fit(self, declared: Column | None, is_respelt: bool, samples: list[Sample]) -> Fitted:
        """`samples` are those of `choose_samples`."""
        survey, spool, scaling = self._survey, self._spool, None
        if declared and declared.role in ("sparse", "list"):  # Its numbers are of no use.
            samples = [Sample(NO_DATA, NO_DATA), *samples[1:]]
        even, *by_class = take(spool.column(self._name), samples)
        column = self._role(declared, is_respelt, even.numbers, samples[0].classes)
        if column.role in ("sparse", "list") or column.both:
            counted = count_ids(spool, column.name, column.role, self._options.max_vocabulary)
            column = self._fit_ids(column, *counted, inferred=declared is None or is_typed(column))
        if column.role in ("dense", "time") or column.both:
            scaling = self._fit_numbers(column, even.numbers)
        if column.role == "vector":
            self.arrays.append(fit_vectors(even.numbers.T))
            column = replace(column, reason=f"{column.reason}; {even.numbers.shape[1]:,} numbers")
        if column.role in ("dense", "time", "vector"):
            column = replace(column, known=survey.present / spool.rows)
        may_leak = column.role not in ("vector", "ignored") and not (declared and declared.reason == GIVEN)
        leaks = may_leak and any(
            gives_away(own.keys, own.numbers, sample.classes > 0)
            for own, sample in zip(by_class, samples[1:], strict=True)
        )
        return Fitted(column, leaks, scaling, self._features)

    def _role(
        self, declared: Column | None, is_respelt: bool, numbers: np.ndarray, classes: np.ndarray
    ) -> Column:
        name, survey = self._name, self._survey
        if declared is None:
            column = infer_role(name, survey, numbers, classes)
            # Ids are scored as they are written.
            return replace(column, both=False) if column.role == "sparse" and is_respelt else column
        if declared.role == "sparse" and survey.is_list:
            return Column(name, "list", declared.reason)
        if declared.role == "dense" and survey.kinds[TIME]:
            if 20 * survey.kinds[TIME] <= survey.present:
                raise InputError(f"{survey.first[TIME]}, though its other values are numbers. Mend it.")
            return Column(name, "time", declared.reason)
        return declared

    def _add(self, kind: FeatureKind, total: int, rows: int, found: FeatureArrays) -> None:
        counts = np.sort(found.counts[found.counts > 0])[::-1][:rows]
        self._features.append((kind, total))
        self.arrays += found._replace(counts=counts, uses=found.uses.astype(np.float32))

    def _fit_numbers(self, column: Column, numbers: np.ndarray) -> Scaling:
        numbers = to_seconds(numbers) if column.role == "time" else numbers
        if column.role == "time" and not self._survey.kinds[TIME]:
            numbers = from_serial_days(numbers)
        scaling = Scaling.fit(numbers, column.role == "time")
        shifted = scaling.from_origin(numbers)
        transforms = [Transform("hour"), Transform("weekday")] if column.role == "time" else []
        if self._options.buckets:
            transforms.append(Transform("bucket", fit_edges(shifted, self._options.buckets)))
        for transform in transforms:
            values = shifted if transform.kind == "bucket" else numbers
            rows = transform.apply(values, np.empty(len(numbers), np.int64))
            counts = np.bincount(rows, minlength=transform.rows)
            if transform.kind == "bucket" or np.count_nonzero(counts[1:]) > 1:
                found = FeatureArrays(transform.data, counts, counts * (self._spool.rows / len(numbers)))
                self._add(transform.kind, len(numbers), transform.rows, found)
        return scaling

    def _fit_ids(
        self, column: Column, keys: np.ndarray, counts: np.ndarray, total: int, inferred: bool
    ) -> Column:
        options = self._options
        if inferred and counts[counts > 1].sum() < _MIN_REPEATED * counts.sum():
            if column.role == "dense":
                return replace(column, both=False, doubtful=False)
            if column.both and not self._survey.kinds[TEXT]:
                return Column(column.name, "dense", "integers that seldom repeat", doubtful=True)
            if not column.both:
                return Column(column.name, "ignored", "nearly every value occurs once, like a row id")
        kept = np.flatnonzero(counts >= options.min_count)
        most, overflowed = options.max_vocabulary, counts.sum() < total
        if most is None and overflowed:
            raise InputError(
                f"column {column.name!r} has over {_MAX_COUNTED:,} ids, more than a vocabulary holds. "
                "To hash it, set max_vocabulary and hash_rows under [data] in --config."
            )
        known = self._survey.present / self._spool.rows
        if most is not None and (overflowed or len(kept) > most or most == 0):
            transform = Transform("hashed", hash_rows=options.hash_rows)
            uses = np.zeros(min(transform.rows, MOST_USES))
            np.add.at(uses, transform.apply(keys, np.empty_like(keys)) % len(uses), counts)
            self._add("hashed", total, transform.rows, FeatureArrays(NO_DATA, counts[counts > 1], uses))
            note = f"hashed into {options.hash_rows:,} rows"
        else:
            kept = kept[np.argsort(-counts[kept], kind="stable")]
            note = f"vocabulary {len(kept):,}" + f", rare values {len(keys) - len(kept):,}" * (
                len(keys) > len(kept)
            )
            present = keys != MISSING_KEY
            known *= float(counts[kept][present[kept]].sum() / max(1, counts[present].sum()))
            rare = np.stack([each[counts < options.min_count] for each in (keys, counts)])
            uses = np.append(total - counts[kept].sum(), counts[kept])
            self._add("vocabulary", total, len(uses), FeatureArrays(keys[kept], uses, uses, rare))
        return replace(column, reason=f"{column.reason}; {note}", known=known)
