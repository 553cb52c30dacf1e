"""The fitted transforms of a log, which give training and prediction the same features."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Self, cast

import numpy as np
import pyarrow as pa
import safetensors.numpy
from numpy.typing import DTypeLike

from forerec.data.encoding.batch import Batch, Block
from forerec.data.encoding.catalogue import Catalogue
from forerec.data.encoding.drift import Drift, Watch
from forerec.data.encoding.hashing import spread
from forerec.data.encoding.records import EncoderRecord, one_to_two
from forerec.data.encoding.scaling import Scaling, scale_vectors
from forerec.data.encoding.transforms import (
    Transform,
    from_serial_days,
    integer_keys,
    single_keys,
    to_seconds,
)
from forerec.data.manifest import REMEDY, checked, manifest_bytes
from forerec.data.options import DataOptions
from forerec.data.readers.cells import IdLists, KeyRule, Values
from forerec.data.readers.chunk import Expected
from forerec.data.readers.compounds import Compounds
from forerec.data.readers.labels import Labels
from forerec.data.readers.reader import Parser
from forerec.data.readers.request import read_request
from forerec.data.readers.spellings import Spellings
from forerec.data.readers.tally import Tally
from forerec.data.readers.targets import Targets, Truth, number_labels
from forerec.data.schema import Column, Feature
from forerec.errors import MALFORMED, InputError, StorageError, writing
from forerec.manifests import Format
from forerec.paths import Location, StoreError, Where, locate
from forerec.paths.atomic import write_through
from forerec.planner import Access
from forerec.tasks import TASKS, Objective, RankingObjective, RankingTask

_FORMAT = Format(EncoderRecord, REMEDY, migrations=[one_to_two])


def targets_of(
    options: DataOptions, labels: Sequence[str], weight: str | None, negatives: Mapping[str, str] | None
) -> Targets:
    """A reader for one stream. Without `negatives` it is training's, and finds them."""
    if isinstance(task := TASKS[options.task], RankingTask) and task.labels == "numbers":
        return Targets([number_labels(name, task.lowest_label) for name in labels], weight)
    positive_from, positive = options.positive_from, options.positive
    return Targets(
        [
            Labels(name, positive_from, positive, (negatives or {}).get(name), negatives is None)
            for name in labels
        ],
        weight,
    )


def _fill(out: np.ndarray, apply: Callable, given: np.ndarray, codes: np.ndarray | None, kind: type) -> None:
    """Give each row the result for its value. `apply` writes results of the type `kind`."""
    results = out if codes is None and out.dtype == kind else np.empty(len(given), kind)
    apply(given, results)
    if codes is not None:
        spread(results, codes, out)
    elif results is not out:
        out[:] = results


class Encoder:
    """It never changes once made, so many threads may call it at once."""

    FILES = ("encoder.json", "encoder.safetensors")  # What `save` writes.

    def __init__(
        self,
        options: DataOptions,
        columns: Sequence[Column],
        scalings: Mapping[str, Scaling],
        features: Sequence[tuple[Feature, Transform]],
        spellings: Mapping[str, str],
        key_rule: KeyRule,
        separators: Mapping[str, str],
        vectors: Mapping[str, np.ndarray],
        negatives: Mapping[str, str],
        moments: Mapping[str, tuple[float, float]],
        catalogue: Catalogue | None = None,
    ) -> None:
        """`vectors` has what `fit_vectors` gives, and `negatives` each label's class that `positive` leaves.

        `moments` has the mean and deviation of each label, in the order of the outputs, and of the weight.
        A next-item model has no labels, and a `catalogue`.
        """
        features = sorted(features, key=lambda pair: pair[0].is_list)
        self.options, self.columns = options, tuple(columns)
        self.features = tuple(feature for feature, _ in features)
        self.weight = next((column.name for column in columns if column.role == "weight"), None)
        self.labels = tuple(name for name in moments if name != self.weight)
        self.moments = dict(moments)
        self._catalogue, task = catalogue, TASKS[options.task]
        self.objective = (
            RankingObjective(task, self.labels, [moments[name] for name in self.labels])
            if isinstance(task, RankingTask)
            else Objective(task, [self.catalogue.log.item])
        )
        unused = ("label", "weight", "ignored")
        self.inputs = {c.name: cast(Expected, c.role) for c in columns if c.role not in unused}
        self.widths = {name: each.shape[1] for name, each in vectors.items()}  # Of each vector.
        # The column that each dense input comes from.
        self.dense_columns = [*scalings, *(name for name, width in self.widths.items() for _ in range(width))]
        self.dense_width = len(self.dense_columns)
        # The dense columns whose values float32 would round together.
        self.precise = {
            name for name, scaling in scalings.items() if scaling.origin and self.inputs[name] == "dense"
        } | {
            feature.column
            for feature, transform in features
            if self.inputs[feature.column] == "dense"
            and transform.takes_keys
            and (transform.kind == "hashed" or transform.data.max(initial=0) > 2**24)
        }
        self._compounds = Compounds(dict(separators), self.widths)
        self._vectors, self._negatives = dict(vectors), dict(negatives)
        self.keys = [feature.name for feature in self.features]
        self._scalings, self._spellings = dict(scalings), dict(spellings)
        self._key_rule = key_rule
        self.transforms = [transform for _, transform in features]
        self._singles = sum(not feature.is_list for feature in self.features)

    @property
    def recommends(self) -> bool:
        return self._catalogue is not None

    @property
    def catalogue(self) -> Catalogue:
        if self._catalogue is None:
            raise InputError("this model scores rows: use predict. To recommend, train with --task next-item")
        return self._catalogue

    @property
    def ranking(self) -> RankingObjective:
        if not isinstance(self.objective, RankingObjective):
            raise InputError("this model recommends items, and has no score for a row: use recommend")
        return self.objective

    def with_features(self, features: Sequence[tuple[Feature, Transform]]) -> Self:
        """A copy with the same features in the same order, whose vocabularies may be longer."""
        grown = copy.copy(self)
        grown.features = tuple(feature for feature, _ in features)
        grown.transforms = [transform for _, transform in features]
        return grown

    def parser(self, tally: Tally, labels: bool, weighted: bool = True) -> Parser:
        options, weight = self.options, self.weight if weighted else None
        reader = targets_of(options, self.labels, weight, self._negatives) if labels else None
        spellings = Spellings(self._spellings, options.date_format, self._key_rule)
        return Parser(self.inputs, reader, spellings, self._compounds, tally)

    def _numbers(self, name: str, values: Values) -> np.ndarray:
        if self.inputs[name] != "time":
            return values.numbers
        seconds, scaling = to_seconds(values.numbers, self._key_rule), self._scalings[name]
        return from_serial_days(seconds) if abs(scaling.origin + scaling.centre) > 1e7 else seconds

    def transform(
        self, values: Mapping[str, Values], truth: Truth | None, id_type: DTypeLike = np.int64
    ) -> Block:
        numbers = {name: self._numbers(name, values[name]) for name in self._scalings}
        shifted = {name: scaling.from_origin(numbers[name]) for name, scaling in self._scalings.items()}
        rows = values[next(iter(self.inputs))].rows
        dense, ids = np.empty((self.dense_width, rows), np.float32), np.empty((self._singles, rows), id_type)
        for index, (name, scaling) in enumerate(self._scalings.items()):
            _fill(dense[index], scaling.apply, shifted[name], values[name].codes, np.float32)
        first = len(self._scalings)
        for name, moments in self._vectors.items():
            dense[first : first + self.widths[name]] = scale_vectors(values[name].numbers, moments).T
            first += self.widths[name]
        bags = []
        for index, (feature, transform) in enumerate(zip(self.features, self.transforms, strict=True)):
            name = feature.column
            if feature.is_list:
                offsets, keys = values[name].bags()
                bags.append(IdLists(offsets, transform.apply(keys, np.empty_like(keys))))
                continue
            if self.inputs[name] == "vector":
                ids[index] = 0
                continue
            if not transform.takes_keys:
                given = (shifted if transform.kind == "bucket" else numbers)[name]
            else:
                given = (
                    integer_keys(numbers[name]) if self.inputs[name] == "dense" else single_keys(values[name])
                )
            _fill(ids[index], transform.apply, given, values[name].codes, np.int64)
        return Block(dense.T, ids.T, bags, truth)

    def drift(self) -> Drift:
        """A new count of the rows in which each column is still known."""
        return Drift(self.columns, self.features)

    def access(self) -> dict[str, Access]:
        """What the planner needs to know of each feature."""
        return {f.name: Access.from_counts(f.counts, f.mean_length, total=f.total) for f in self.features}

    def encode(
        self, rows: pa.Table | pa.RecordBatch | Mapping[str, Any], watch: Watch | None = None
    ) -> Batch:
        """A batch with no labels, from an Arrow table or a dict of columns. Unused columns are not read."""
        chunk = read_request(rows, self.inputs)
        size = len(chunk.places)
        parsed = self.parser(Tally(skip=False, remedy=""), labels=False).parse(chunk) if size else None
        if parsed is None:
            shapes = {name: (0, self.widths[name]) if name in self.widths else (0,) for name in self.inputs}
            empty = {
                name: Values(np.empty(0, np.int64), np.empty(shape), None) for name, shape in shapes.items()
            }
            return self.transform(empty, None).to_batch(self.keys, 0)
        block = self.transform(parsed.cells, None)
        if watch is not None:
            watch.add(parsed.cells, block)
        return block.to_batch(self.keys, size)

    def to_files(self) -> dict[str, bytes]:
        """The contents of `FILES`, by name."""
        arrays = {f"{feature.name}.counts": feature.counts for feature in self.features}
        arrays |= {f"{name}.data": t.data for name, t in zip(self.keys, self.transforms, strict=True)}
        arrays |= {f"vector-{index}": moments for index, moments in enumerate(self._vectors.values())}
        data = safetensors.numpy.save(arrays | (self.catalogue.arrays() if self.recommends else {}))
        content: dict[str, Any] = {
            "options": asdict(self.options),
            "columns": [asdict(column) for column in self.columns],
            "scalings": [[name, asdict(scaling)] for name, scaling in self._scalings.items()],
            "features": [{k: v for k, v in vars(f).items() if k != "counts"} for f in self.features],
            "spellings": self._spellings,
            "key_rule": self._key_rule,
            "separators": self._compounds.separators,
            "vectors": list(self._vectors),
            "negative": self._negatives,
            "moments": [[name, *each] for name, each in self.moments.items()],
        }
        content |= {"catalogue": self.catalogue.log.model_dump()} if self.recommends else {}
        return dict(zip(self.FILES, (manifest_bytes(_FORMAT.version, content, data), data), strict=True))

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], source: Location) -> Self:
        """The encoder that `to_files` described. `source` is the folder that errors name."""
        if set(cls.FILES) - files.keys():
            raise StorageError(f"{source} lacks one of {' and '.join(cls.FILES)}. {REMEDY}")
        (text, data), path = (files[name] for name in cls.FILES), source / cls.FILES[0]
        record = replace(_FORMAT, content=functools.partial(checked, data=data)).parse(text, path)
        try:
            return cls._from_record(record, safetensors.numpy.load(data))
        except (safetensors.SafetensorError, *MALFORMED) as error:
            raise StorageError(f"{path} is damaged: {error!r}. {REMEDY}") from error

    @classmethod
    def _from_record(cls, record: EncoderRecord, arrays: Mapping[str, np.ndarray]) -> Self:
        features = [Feature(**vars(f), counts=arrays[f"{f.name}.counts"]) for f in record.features]
        transforms = [Transform(f.kind, arrays[f"{f.name}.data"], f.rows) for f in features]
        if [f.rows for f in features] != [transform.rows for transform in transforms]:
            raise ValueError("a feature's rows do not match its vocabulary")
        vectors = {name: arrays[f"vector-{index}"] for index, name in enumerate(record.vectors)}
        if not all(
            each.shape == (2, each.shape[1] or -1) and (each[1] > 0).all() for each in vectors.values()
        ):
            raise ValueError("a vector has no means and deviations")
        labels, negative = [c.name for c in record.columns if c.role == "label"], record.negative or {}
        moments = {name: (mean, deviation) for name, mean, deviation in record.moments}
        return cls(
            DataOptions(**record.options),
            [Column(**vars(column)) for column in record.columns],
            {name: Scaling(**vars(scaling)) for name, scaling in record.scalings},
            list(zip(features, transforms, strict=True)),
            record.spellings,
            record.key_rule,
            record.separators,
            vectors,
            dict.fromkeys(labels, negative) if isinstance(negative, str) else negative,
            moments or dict.fromkeys(labels, (0.5, 0.5)),
            Catalogue.from_arrays(record.catalogue, arrays, features[0].rows - 1)
            if record.catalogue
            else None,
        )

    def save(self, folder: Where) -> None:
        with writing(folder):
            locate(folder).mkdir(parents=True, exist_ok=True)
            for name, data in reversed(self.to_files().items()):
                write_through(locate(folder) / name, data)

    @classmethod
    def load(cls, folder: Where) -> Self:
        try:
            files = {name: (locate(folder) / name).read_bytes() for name in cls.FILES}
        except StoreError:
            raise
        except OSError as error:
            raise StorageError(
                f"{error.filename} is missing or damaged ({error.strerror}). {REMEDY}"
            ) from error
        return cls.from_files(files, locate(folder))
