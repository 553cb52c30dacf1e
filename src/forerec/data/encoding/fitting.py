"""Fitting an encoder to a surveyed and spooled log.

The held-out rows count too, since the model trains on them in the end. Their labels decide no id's row.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch.nn import ModuleDict

from forerec.data.encoding.counts import MOST_USES, Counts
from forerec.data.encoding.encoder import Encoder
from forerec.data.encoding.hashing import KeyCounter
from forerec.data.encoding.scaling import Scaling, fit_edges, fit_vectors
from forerec.data.encoding.spool import Spool
from forerec.data.encoding.transforms import (
    Transform,
    from_serial_days,
    integer_keys,
    single_keys,
    to_seconds,
)
from forerec.data.options import DataOptions
from forerec.data.parallel import in_order
from forerec.data.readers.parsing import MISSING_KEY, TEXT, TIME
from forerec.data.readers.reader import Parser
from forerec.data.readers.targets import Targets
from forerec.data.roles.declared import is_typed
from forerec.data.roles.inferred import infer_role
from forerec.data.roles.survey import Survey
from forerec.data.schema import Column, Feature
from forerec.errors import InputError

_MIN_COUNTED, _MAX_COUNTED = 1 << 18, 1 << 30
_MIN_REPEATED = 0.02  # Of an inferred column's ids. Below it the column names rows, not things.


def count_ids(spool: Spool, name: str, role: str, most: int | None) -> tuple[np.ndarray, np.ndarray, int]:
    """Keys, their counts and the number of ids. The counts fall short of it if the counter filled up.

    `most` is the size of the largest vocabulary that is wanted.
    """
    counter, total = KeyCounter(_MAX_COUNTED if most is None else max(4 * most, _MIN_COUNTED)), 0
    for values in spool.column(name, role == "dense"):
        if role == "list":
            items = values.bags().values
        else:
            items = integer_keys(values.numbers) if role == "dense" else single_keys(values)
        counter.add(items)
        total += len(items)
    return *counter.result(), total


def _moments(spool: Spool, names: Sequence[str]) -> dict[str, tuple[float, float]]:
    """The weighted mean and deviation of each label. The weights, whose name comes last, get their mean."""

    def means(figure: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        sums: np.ndarray = np.zeros((2, 1))
        for labels, weights in spool.truths():
            shares = ~np.isnan(labels) * (1.0 if weights is None else weights[:, None])
            sums = sums + np.stack([np.nansum(shares * figure(labels), 0), shares.sum(0)])
        return sums[0] / sums[1]

    mean = means(lambda labels: labels)
    deviation = np.sqrt(means(lambda labels: (labels - mean) ** 2))
    weight = sum(float(weights.sum()) for _, weights in spool.truths() if weights is not None) / spool.rows
    pairs = [*zip(mean.tolist(), np.where(deviation > 0, deviation, 1).tolist(), strict=True), (weight, 1.0)]
    return dict(zip(names, pairs, strict=False))


class Fitter:
    def __init__(self, options: DataOptions, survey: Survey, spool: Spool) -> None:
        self._options, self._survey, self._spool = options, survey, spool
        self._scalings: dict[str, Scaling] = {}
        self._features: dict[str, tuple[Feature, Transform]] = {}
        self.counts = Counts()

    def fit(
        self,
        names: Sequence[str],
        declared: Mapping[str, Column],
        parser: Parser,
        targets: Targets,
        progress: Callable[[str, int], None],
    ) -> Encoder:
        """`parser` has read the log, and knows how its columns are spelt."""
        numbers, labels = self._survey.sample()
        columns, vectors, separators, guessed = [], {}, {}, []
        for name in names:
            column = declared.get(name)
            if column is None:
                column = infer_role(name, self._survey.columns[name], numbers[name], labels)
                if column.role == "sparse" and name in parser.spellings.respelt:
                    column = replace(column, both=False)  # Ids are scored as they are written.
            elif column.role == "sparse" and self._survey.columns[name].is_list:
                column = Column(name, "list", column.reason)
            elif column.role == "dense" and (found := self._survey.columns[name]).kinds[TIME]:
                if 20 * found.kinds[TIME] <= found.present:
                    raise InputError(f"{found.first[TIME]}, though its other values are numbers. Mend it.")
                column = Column(name, "time", column.reason)
            guessed.append(column)
        for column, counted in zip(guessed, in_order(self._count, guessed, ahead=0), strict=True):
            name = column.name
            if counted is not None:
                column = self._fit_ids(column, *counted, inferred=name not in declared or is_typed(column))
            if column.role in ("dense", "time") or column.both:
                self._fit_numbers(column, numbers[name])
            if column.role == "vector":
                vectors[name] = fit_vectors(numbers[name])
                column = replace(column, reason=f"{column.reason}; {len(numbers[name]):,} numbers")
            if column.role in ("dense", "time", "vector"):
                column = replace(column, known=self._survey.columns[name].present / self._survey.rows)
            if column.role == "list":  # A separator that was in no id can only be a separator when scoring.
                own = parser.compounds.separators.get(name, "")
                separators[name] = own + self._survey.columns[name].unused_separators
                column = replace(
                    column,
                    reason=column.reason.replace("lists of ids", f"lists of ids joined by {own[:1]!r}")
                    if own
                    else column.reason,
                )
            columns.append(column)
            progress("fitting columns", len(columns))
        if not (self._scalings or self._features or vectors):
            reasons = "; ".join(f"{c.name!r}: {c.reason}" for c in columns if c.role == "ignored")
            raise InputError(
                f"no column is left to learn from ({reasons}). Name some with --dense or --sparse."
            )
        if vectors and not self._features:  # A model needs a table. This one's only row acts as a bias.
            column, rows = next(c for c in columns if c.role == "vector"), self._survey.rows
            name = self._add(column, Transform("hashed", hash_rows=1), np.array([rows]), rows)
            self.counts.uses[name] = np.array([rows], np.float32)
        stored = parser.spellings.of_roles({column.name: column.role for column in columns})
        negatives = {each.name: each.negative for each in targets.labels if each.negative is not None}
        features, moments = list(self._features.values()), _moments(self._spool, targets.names)
        return Encoder(
            self._options,
            columns,
            self._scalings,
            features,
            stored,
            "text",
            separators,
            vectors,
            negatives,
            moments,
        )

    def _add(self, column: Column, transform: Transform, counts: np.ndarray, total: int) -> str:
        """Returns the feature's name."""
        stem = re.sub(r"\W", "_", column.name, flags=re.ASCII) + (
            "" if transform.takes_keys else f"_{transform.kind}"
        )
        if hasattr(ModuleDict, stem) or stem == "training":  # A table's name is an attribute of a module.
            stem += "_"
        name, copies = stem, 1
        while name in self._features:
            copies += 1
            name = f"{stem}_{copies}"
        counts = np.sort(counts[counts > 0])[::-1][: transform.rows].copy()
        is_list = column.role == "list"
        length = total / self._survey.rows if is_list else 1.0
        feature = Feature(name, column.name, transform.kind, transform.rows, is_list, length, counts, total)
        self._features[name] = feature, transform
        return name

    def _fit_numbers(self, column: Column, numbers: np.ndarray) -> None:
        numbers = to_seconds(numbers) if column.role == "time" else numbers
        if column.role == "time" and not self._survey.columns[column.name].kinds[TIME]:
            numbers = from_serial_days(numbers)
        scaling = self._scalings[column.name] = Scaling.fit(numbers, column.role == "time")
        shifted = scaling.from_origin(numbers)
        transforms = [Transform("hour"), Transform("weekday")] if column.role == "time" else []
        if self._options.buckets:
            transforms.append(Transform("bucket", fit_edges(shifted, self._options.buckets)))
        for transform in transforms:
            values = shifted if transform.kind == "bucket" else numbers
            counts = np.bincount(
                transform.apply(values, np.empty(len(numbers), np.int64)), minlength=transform.rows
            )
            if transform.kind == "bucket" or np.count_nonzero(counts[1:]) > 1:
                name = self._add(column, transform, counts, len(numbers))
                self.counts.uses[name] = (counts * (self._spool.rows / len(numbers))).astype(np.float32)

    def _count(self, column: Column) -> tuple[np.ndarray, np.ndarray, int] | None:
        has_ids = column.role in ("sparse", "list") or column.both
        return (
            count_ids(self._spool, column.name, column.role, self._options.max_vocabulary)
            if has_ids
            else None
        )

    def _fit_ids(
        self, column: Column, keys: np.ndarray, counts: np.ndarray, total: int, inferred: bool
    ) -> Column:
        options = self._options
        if inferred and counts[counts > 1].sum() < _MIN_REPEATED * counts.sum():
            if column.role == "dense":
                return replace(column, both=False, doubtful=False)
            if column.both and not self._survey.columns[column.name].kinds[TEXT]:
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
        known = self._survey.columns[column.name].present / self._survey.rows
        if most is not None and (overflowed or len(kept) > most or most == 0):
            transform = Transform("hashed", hash_rows=options.hash_rows)
            uses, rare = np.zeros(min(transform.rows, MOST_USES)), np.empty((2, 0), np.int64)
            np.add.at(uses, transform.apply(keys, np.empty_like(keys)) % len(uses), counts)
            counts, note = counts[counts > 1], f"hashed into {options.hash_rows:,} rows"
        else:
            kept = kept[np.argsort(-counts[kept], kind="stable")]
            transform = Transform("vocabulary", keys[kept])
            note = f"vocabulary {len(kept):,}" + (
                f", rare values {len(keys) - len(kept):,}" * (len(keys) > len(kept))
            )
            present = keys != MISSING_KEY
            known *= float(counts[kept][present[kept]].sum() / max(1, counts[present].sum()))
            rare = np.stack([keys, counts])[:, counts < options.min_count]
            uses = counts = np.append(total - counts[kept].sum(), counts[kept])
        name = self._add(column, transform, counts, total)
        self.counts.uses[name], self.counts.rare[name] = uses.astype(np.float32), rare
        return replace(column, reason=f"{column.reason}; {note}", known=known)
