"""The fitted transforms of a log, which give training and prediction the same features."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self, cast, get_args

import numpy as np
import pyarrow as pa
import safetensors.numpy

from forerec.data.batches.batch import Batch, Block
from forerec.data.encoding.drift import Drift, Watch
from forerec.data.encoding.scaling import Scaling, scale_vectors
from forerec.data.encoding.transforms import (
    Transform,
    from_serial_days,
    integer_keys,
    single_keys,
    to_seconds,
)
from forerec.data.manifest import digest, read_manifest, write_manifest
from forerec.data.options import DataOptions
from forerec.data.readers.cells import Bags, KeyRule, Values
from forerec.data.readers.chunk import Expected
from forerec.data.readers.compounds import Compounds
from forerec.data.readers.labels import Labels
from forerec.data.readers.reader import Parser
from forerec.data.readers.request import read_request
from forerec.data.readers.spellings import Spellings
from forerec.data.readers.tally import Tally
from forerec.data.schema import Column, Feature, Role
from forerec.errors import writing
from forerec.planner import Access
from forerec.specs import MAX_ROWS

VERSION = 2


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
        negative: str | None,
    ) -> None:
        """`vectors` has what `fit_vectors` gives, and `negative` is the class that `positive` leaves."""
        features = sorted(features, key=lambda pair: pair[0].is_list)
        self.options, self.columns = options, tuple(columns)
        self.features = tuple(feature for feature, _ in features)
        self.label = {column.role: column.name for column in columns}["label"]
        self.inputs = {c.name: cast(Expected, c.role) for c in columns if c.role not in ("label", "ignored")}
        self.widths = {name: moments.shape[1] for name, moments in vectors.items()}  # Of each vector.
        self.dense_width = len(scalings) + sum(self.widths.values())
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
        self._vectors, self._negative = dict(vectors), negative
        self.keys = [feature.name for feature in self.features]
        self._scalings, self._spellings = dict(scalings), dict(spellings)
        self._key_rule = key_rule
        self._transforms = [transform for _, transform in features]
        self._singles = sum(not feature.is_list for feature in self.features)

    def parser(self, tally: Tally, labels: bool) -> Parser:
        options = self.options
        reader = (
            Labels(self.label, options.positive_from, options.positive, self._negative) if labels else None
        )
        spellings = Spellings(self._spellings, options.date_format, self._key_rule)
        return Parser(self.inputs, reader, spellings, self._compounds, tally)

    def _numbers(self, name: str, values: Values) -> np.ndarray:
        if self.inputs[name] != "time":
            return values.numbers
        seconds, scaling = to_seconds(values.numbers, self._key_rule), self._scalings[name]
        return from_serial_days(seconds) if abs(scaling.origin + scaling.centre) > 1e7 else seconds

    def transform(self, values: Mapping[str, Values], labels: np.ndarray | None) -> Block:
        numbers = {name: self._numbers(name, values[name]) for name in self._scalings}
        shifted = {name: scaling.from_origin(numbers[name]) for name, scaling in self._scalings.items()}
        rows = len(values[next(iter(self.inputs))].numbers)
        dense, ids = np.empty((self.dense_width, rows), np.float32), np.empty((self._singles, rows), np.int64)
        for index, (name, scaling) in enumerate(self._scalings.items()):
            scaling.apply(shifted[name], dense[index])
        first = len(self._scalings)
        for name, moments in self._vectors.items():
            dense[first : first + self.widths[name]] = scale_vectors(values[name].numbers, moments).T
            first += self.widths[name]
        bags = []
        for index, (feature, transform) in enumerate(zip(self.features, self._transforms, strict=True)):
            name = feature.column
            if feature.is_list:
                offsets, keys = values[name].bags()
                bags.append(Bags(offsets, transform.apply(keys, np.empty_like(keys))))
            elif not transform.takes_keys:
                transform.apply((shifted if transform.kind == "bucket" else numbers)[name], ids[index])
            elif self.inputs[name] == "dense":
                transform.apply(integer_keys(numbers[name]), ids[index])
            else:
                transform.apply(single_keys(values[name]), ids[index])
        return Block(dense.T, ids.T, bags, labels)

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

    def save(self, folder: str | Path) -> None:
        """Write encoder.json and encoder.safetensors."""
        folder = Path(folder)
        arrays = {f"{feature.name}.counts": feature.counts for feature in self.features}
        arrays |= {f"{name}.data": t.data for name, t in zip(self.keys, self._transforms, strict=True)}
        arrays |= {f"vector-{index}": moments for index, moments in enumerate(self._vectors.values())}
        data = safetensors.numpy.save(arrays)
        content: dict[str, Any] = {
            "options": asdict(self.options),
            "columns": [asdict(column) for column in self.columns],
            "scalings": [[name, asdict(scaling)] for name, scaling in self._scalings.items()],
            "features": [{k: v for k, v in vars(f).items() if k != "counts"} for f in self.features],
            "spellings": self._spellings,
            "key_rule": self._key_rule,
            "separators": self._compounds.separators,
            "vectors": list(self._vectors),
            "negative": self._negative,
        }
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "encoder.safetensors").write_bytes(data)
            write_manifest(folder / "encoder.json", VERSION, content, data)

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        with read_manifest(Path(folder, "encoder.json"), VERSION) as content:
            data = Path(folder, "encoder.safetensors").read_bytes()
            if content.pop("sha256") != digest(content, data):
                raise ValueError("it or encoder.safetensors fails the checksum")
            arrays = safetensors.numpy.load(data)
            features = [Feature(**f, counts=arrays[f"{f['name']}.counts"]) for f in content["features"]]
            transforms = [Transform(f.kind, arrays[f"{f.name}.data"], f.rows) for f in features]
            if [f.rows for f in features] != [transform.rows for transform in transforms]:
                raise ValueError("a feature's rows do not match its vocabulary")
            encoder = cls(
                DataOptions(**content["options"]),
                [Column(**column) for column in content["columns"]],
                {name: Scaling(**scaling) for name, scaling in content["scalings"]},
                list(zip(features, transforms, strict=True)),
                content["spellings"],
                content.get("key_rule", "value"),  # Version 1 had no other rule, and did not name it.
                content.get("separators", {}),
                {name: arrays[f"vector-{index}"] for index, name in enumerate(content.get("vectors", ()))},
                content.get("negative"),
            )
            encoder._check_parts_fit()
            return encoder

    def _check_parts_fit(self) -> None:
        roles = self.inputs
        texts = [*(c.name for c in self.columns), *self.keys, *self._spellings, *self._spellings.values()]
        separators = self._compounds.separators
        texts += [*separators, *separators.values(), self._negative or ""]
        both = {column.name for column in self.columns if column.both}
        if not (
            roles
            and self._key_rule in get_args(KeyRule)
            and all(isinstance(text, str) for text in texts)
            and all(role in get_args(Role) for role in roles.values())
            and all(roles[name] == "list" and each.isascii() for name, each in separators.items())
            and all(isinstance(column.known, float | None) for column in self.columns)
            and all(roles[name] in ("dense", "sparse") for name in both)
            and set(self._scalings) == both | {name for name in roles if roles[name] in ("dense", "time")}
            and set(self._vectors) == {name for name in roles if roles[name] == "vector"}
            and all(
                moments.shape == (2, moments.shape[1] or -1) and (moments[1] > 0).all()
                for moments in self._vectors.values()
            )
            and all(
                (f.column in both or (roles[f.column] in ("sparse", "list")) == transform.takes_keys)
                and roles[f.column] != "vector"
                and (roles[f.column] == "list") is f.is_list
                and type(f.rows) is int
                and f.rows <= MAX_ROWS
                for f, transform in zip(self.features, self._transforms, strict=True)
            )
        ):
            raise ValueError("its columns and features do not fit together")
