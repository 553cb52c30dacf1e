"""Fitting an encoder to a spooled log: a task for each column, and then one rank puts them together."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch.nn import ModuleDict

from forerec.data.encoding.counts import Counts
from forerec.data.encoding.encoder import Encoder
from forerec.data.encoding.transforms import NO_DATA, Transform
from forerec.data.options import DataOptions
from forerec.data.preparing.columns import ColumnFitter, FeatureArrays, Fitted
from forerec.data.preparing.parsing import Parsing
from forerec.data.preparing.samples import Sample, choose_samples
from forerec.data.preparing.scratch import ArrayWriter, Scratch
from forerec.data.preparing.spool import Spool
from forerec.data.preparing.workers import Workers
from forerec.data.readers.targets import Targets
from forerec.data.schema import Column, Feature, FeatureKind
from forerec.errors import InputError
from forerec.manifests import Record, from_record, to_record
from forerec.paths import Location
from forerec.tasks import TASKS

_ARRAYS = len(FeatureArrays._fields)


def refuse_constant(spool: Spool, targets: Targets, path: Location, options: DataOptions) -> None:
    """Raise if a label is always missing or has only one value. Rows of weight 0 are ignored."""
    labels = [each.name for each in targets.labels]
    lows, highs = np.full(len(labels), np.inf), np.full(len(labels), -np.inf)
    for values, weights in spool.truths():
        values = values if weights is None else values[weights > 0]
        lows = np.fmin(lows, np.fmin.reduce(values, initial=np.inf))
        highs = np.fmax(highs, np.fmax.reduce(values, initial=-np.inf))
    remedy = "Check --label" if options.positive_from is None else "Choose another --positive-from"
    remedy = remedy if options.positive is None else "Check --positive"
    for label, low, high in zip(labels, lows, highs, strict=True):
        if low > high:
            raise InputError(f"{path}: the label {label!r} is missing, or has the weight 0, in every row.")
        if low == high:
            only = f"class: it is {'positive' if low else 'negative'}"
            only = only if TASKS[options.task].labels == "classes" else f"value: it is {low:g}"
            raise InputError(
                f"{path}: the label {label!r} has only one {only} in all {spool.rows:,} rows. "
                f"{remedy}, or give more data."
            )


def fit_columns(
    parsed: Parsing, declared: Mapping[str, Column], options: DataOptions, workers: Workers, scratch: Scratch
) -> dict[str, Record]:
    """Fit each column. Return, by name, its `fitted` record and its arrays' `file` and `extent`."""
    spool, state, names = parsed.spool, parsed.state, list(parsed.surveys)

    def write_samples(writer: ArrayWriter) -> Sequence[int]:
        width = sum(state.shapes.compounds.widths.get(name, 1) for name in names)
        chosen = choose_samples(spool, options.seed, width, TASKS[options.task].labels == "classes")
        return writer.put([array for sample in chosen for array in (sample.rows, sample.classes)])

    extent = workers.ranks.on_first(lambda: scratch.once("samples", write_samples))
    arrays: list[np.ndarray] = []
    workers.ranks.on_each(lambda: arrays.extend(*scratch.get("samples", extent)))
    samples = list(map(Sample, arrays[::2], arrays[1::2]))

    def fit(number: int) -> Record:
        name, file = names[number], f"column-{number}"

        def write(writer: ArrayWriter) -> Record:
            fitter = ColumnFitter(name, parsed.surveys[name], options, spool)
            fitted = fitter.fit(declared.get(name), name in state.spellings.respelt, samples)
            return {"fitted": to_record(fitted), "file": file, "extent": writer.put(fitter.arrays)}

        workers.advance(1)
        return scratch.once(file, write)

    return dict(zip(names, workers.map("fitting columns", fit, range(len(names))), strict=True))


def assemble(
    parsed: Parsing,
    names: Sequence[str],
    declared: Mapping[str, Column],
    found: Mapping[str, Record],
    options: DataOptions,
    scratch: Scratch,
) -> tuple[Encoder, Counts, list[str]]:
    """The encoder of what `fit_columns` found, its counts, and the columns that give a label away."""
    state, rows, features = parsed.state, parsed.spool.rows, _Features(parsed.spool.rows, options.hash_rows)
    columns, scalings, vectors, separators, leaks = [], {}, {}, {}, []
    for name in names:
        if name not in found:
            columns.append(declared[name])
            continue
        fitted: Fitted = from_record(Fitted, found[name]["fitted"])
        column, (arrays,) = fitted.column, scratch.get(found[name]["file"], found[name]["extent"])
        for index, (kind, total) in enumerate(fitted.features):
            features.add(
                column, kind, total, FeatureArrays(*map(np.copy, arrays[_ARRAYS * index :][:_ARRAYS]))
            )
        if fitted.scaling:
            scalings[name] = fitted.scaling
        if column.role == "vector":
            vectors[name] = arrays[0]
        leaks += [name] * fitted.leaks
        if column.role == "list":  # A separator that was in no id can only be a separator when scoring.
            own = state.shapes.compounds.separators.get(name, "")
            separators[name] = own + parsed.surveys[name].unused_separators
            joined = f"lists of ids joined by {own[:1]!r}" if own else "lists of ids"
            column = replace(column, reason=column.reason.replace("lists of ids", joined))
        columns.append(column)
    if not (scalings or features.named or vectors):
        reasons = "; ".join(f"{c.name!r}: {c.reason}" for c in columns if c.role == "ignored")
        raise InputError(f"no column is left to learn from ({reasons}). Name some with --dense or --sparse.")
    if vectors and not features.named:  # A model needs a table. This one's only row acts as a bias.
        column, features.hash_rows = next(c for c in columns if c.role == "vector"), 1
        features.add(
            column, "hashed", rows, FeatureArrays(NO_DATA, np.array([rows]), np.array([rows], np.float32))
        )
    encoder = Encoder(
        options,
        columns,
        scalings,
        list(features.named.values()),
        state.spellings.of_roles({column.name: column.role for column in columns}),
        "text",
        separators,
        vectors,
        {each.name: each.negative for each in state.targets.labels if each.negative is not None},
        _moments(parsed.spool, state.targets.names),
    )
    return encoder, features.counts, leaks


class _Features:
    """Collects the features and their id counts, and gives each feature a unique name."""

    def __init__(self, rows: int, hash_rows: int) -> None:
        self._rows, self.hash_rows = rows, hash_rows
        self.named: dict[str, tuple[Feature, Transform]] = {}
        self.counts = Counts()

    def add(self, column: Column, kind: FeatureKind, total: int, arrays: FeatureArrays) -> None:
        transform = Transform(kind, arrays.data, self.hash_rows)
        stem = re.sub(r"\W", "_", column.name, flags=re.ASCII) + ("" if transform.takes_keys else f"_{kind}")
        if hasattr(ModuleDict, stem) or stem == "training":  # A table's name is an attribute of a module.
            stem += "_"
        name, copies = stem, 1
        while name in self.named:
            copies += 1
            name = f"{stem}_{copies}"
        is_list = column.role == "list"
        length = total / self._rows if is_list else 1.0
        feature = Feature(name, column.name, kind, transform.rows, is_list, length, arrays.counts, total)
        self.named[name], self.counts.uses[name] = (feature, transform), arrays.uses
        if kind == "vocabulary":
            self.counts.rare[name] = arrays.rare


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
