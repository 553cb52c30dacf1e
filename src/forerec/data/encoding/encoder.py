"""The fitted transforms of a log, which give training and prediction the same features."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self, cast, get_args

import numpy as np
import pyarrow as pa
import safetensors.numpy

from forerec.data.batches.batch import Batch, Block
from forerec.data.encoding.scaling import Scaling
from forerec.data.encoding.transforms import Transform, single_keys, to_seconds
from forerec.data.manifest import digest, read_manifest, write_manifest
from forerec.data.options import DataOptions
from forerec.data.readers.cells import Bags, KeyRule, Values, read_cells
from forerec.data.readers.chunk import BadRows, Expected
from forerec.data.readers.labels import Labels
from forerec.data.readers.reader import Parser
from forerec.data.readers.request import read_request
from forerec.data.readers.spellings import Spellings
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
        key_rule: KeyRule = "text",
    ) -> None:
        features = sorted(features, key=lambda pair: pair[0].is_list)
        self.options, self.columns = options, tuple(columns)
        self.features = tuple(feature for feature, _ in features)
        self.label = {column.role: column.name for column in columns}["label"]
        self.inputs = {c.name: cast(Expected, c.role) for c in columns if c.role not in ("label", "ignored")}
        self.dense_width = len(scalings)
        self.keys = [feature.name for feature in self.features]
        self._scalings, self._spellings = dict(scalings), dict(spellings)
        self._key_rule = key_rule
        self._transforms = [transform for _, transform in features]
        self._singles = sum(not feature.is_list for feature in self.features)

    def parser(self, bad: BadRows, labels: bool) -> Parser:
        reader = Labels(self.label, self.options.positive_from) if labels else None
        return Parser(
            self.inputs, reader, Spellings(self._spellings, self.options.date_format, self._key_rule), bad
        )

    def transform(self, values: Mapping[str, Values], labels: np.ndarray | None) -> Block:
        numbers = {name: values[name].numbers for name in self._scalings}
        numbers |= {name: to_seconds(numbers[name]) for name in numbers if self.inputs[name] == "time"}
        rows = len(values[next(iter(self.inputs))].numbers)
        dense, ids = np.empty((self.dense_width, rows), np.float32), np.empty((self._singles, rows), np.int64)
        for index, (name, scaling) in enumerate(self._scalings.items()):
            scaling.apply(numbers[name], dense[index])
        bags = []
        for index, (feature, transform) in enumerate(zip(self.features, self._transforms, strict=True)):
            if feature.is_list:
                offsets, keys = values[feature.column].bags()
                bags.append(Bags(offsets, transform.apply(keys, np.empty_like(keys))))
            elif transform.takes_keys:
                transform.apply(single_keys(values[feature.column]), ids[index])
            else:
                transform.apply(numbers[feature.column], ids[index])
        return Block(dense.T, ids.T, bags, labels)

    def access(self) -> dict[str, Access]:
        """What the planner needs to know of each feature."""
        return {f.name: Access.from_counts(f.counts, f.mean_length, total=f.total) for f in self.features}

    def encode(self, rows: pa.Table | pa.RecordBatch | Mapping[str, Any]) -> Batch:
        """A batch with no labels, from an Arrow table or a dict of columns. Unused columns are not read."""
        chunk = read_request(rows, self.inputs)
        size, columns = len(chunk.places), chunk.columns
        parser = self.parser(BadRows(skip=False, remedy=""), labels=False)
        parsed = parser.parse(chunk) if size else None
        cells = parsed.cells if parsed else {name: read_cells(array) for name, array in columns.items()}
        return self.transform(cells, None).to_batch(self.keys, size)

    def save(self, folder: str | Path) -> None:
        """Write encoder.json and encoder.safetensors."""
        folder = Path(folder)
        arrays = {f"{feature.name}.counts": feature.counts for feature in self.features}
        arrays |= {f"{name}.data": t.data for name, t in zip(self.keys, self._transforms, strict=True)}
        data = safetensors.numpy.save(arrays)
        content: dict[str, Any] = {
            "options": asdict(self.options),
            "columns": [asdict(column) for column in self.columns],
            "scalings": [[name, asdict(scaling)] for name, scaling in self._scalings.items()],
            "features": [{k: v for k, v in vars(f).items() if k != "counts"} for f in self.features],
            "spellings": self._spellings,
            "key_rule": self._key_rule,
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
            )
            encoder._check_parts_fit()
            return encoder

    def _check_parts_fit(self) -> None:
        roles = self.inputs
        texts = [*(c.name for c in self.columns), *self.keys, *self._spellings, *self._spellings.values()]
        if not (
            roles
            and self._key_rule in get_args(KeyRule)
            and all(isinstance(text, str) for text in texts)
            and all(role in get_args(Role) for role in roles.values())
            and all(roles[name] in ("dense", "time") for name in self._scalings)
            and all(
                (roles[f.column] in ("sparse", "list")) == transform.takes_keys
                and (roles[f.column] == "list") is f.is_list
                and type(f.rows) is int
                and f.rows <= MAX_ROWS
                for f, transform in zip(self.features, self._transforms, strict=True)
            )
        ):
            raise ValueError("its columns and features do not fit together")
