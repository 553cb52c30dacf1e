"""What the manifests of exports and updates hold."""

import hashlib
import json
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from forerec.manifests import Format, Manifest, Record, checksum, unseal
from forerec.specs import DataType

DENSE, ENCODER = "dense.safetensors", "encoder"
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
RowSum = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]  # See `checksums`.
EncoderFile = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class File(Manifest):
    bytes: NonNegativeInt
    sha256: Digest


class Lookup(Manifest):
    """What, beside its weights, decides a table's outputs."""

    features: list[str]
    pooling: Literal["SUM", "MEAN"] | None
    weighted: bool
    padding: NonNegativeInt | None


class Tensor(Manifest):
    dtype: str
    shape: list[NonNegativeInt]


class TableFacts(Manifest):
    """What is the same however a table is stored."""

    rows: PositiveInt
    width: PositiveInt
    data_type: Literal["FP32", "BF16", "FP16", "INT8", "INT4"]
    lookup: Lookup
    row_sum: RowSum | None = None  # Version 1 has none.

    @property
    def precision(self) -> DataType:
        return DataType(self.data_type)

    @property
    def row_bytes(self) -> int:
        return self.precision.row_bytes(self.width)


class StoredTable(TableFacts):
    """Rows that are not stored have the first values that the last three fields decide."""

    stored_rows: NonNegativeInt
    seed: int
    first_values: list[list[float]] | None
    init_by_block: bool


class ChangedTable(TableFacts):
    row_sum: RowSum
    changed_rows: NonNegativeInt
    removed_rows: NonNegativeInt


class _Model(Manifest):
    description: Record | None  # Of a model that `forerec train` built.
    dense: dict[str, Tensor]
    files: dict[str, File]

    @field_validator("files")
    @classmethod
    def _has_dense(cls, files: dict[str, File]) -> dict[str, File]:
        if DENSE not in files:
            raise ValueError(f"{DENSE} is missing")
        return files


class Export(_Model):
    tables: dict[str, StoredTable]

    @property
    def encoder(self) -> dict[str, File]:
        """The encoder's files, by their own names."""
        named = ((name.partition("/"), file) for name, file in self.files.items())
        return {name: file for (folder, _, name), file in named if folder == ENCODER and "/" not in name}


class RebuiltFile(File):
    """A file of the encoder: these spans, one after another, of the old file and then the carried bytes."""

    spans: list[Annotated[list[NonNegativeInt], Field(min_length=2, max_length=2)]]  # Start and stop.


class Update(_Model):
    base: Digest  # The checksum of the model that it applies to.
    result: Digest  # The checksum of the model that it gives.
    chain: str  # Shared by the updates that follow one another from one export.
    number: PositiveInt  # Its place among them.
    earlier: list[str]  # Where the one before it and the export were: absolute, then relative paths.
    tables: dict[str, ChangedTable]
    encoder: dict[EncoderFile, RebuiltFile]


Contents = Export | Update


def logical_checksum(contents: Contents) -> str:
    """Of the model that is stored or given: the same for all that hold it, whatever files they have."""
    facts = {
        "description": contents.description,
        "tables": {
            key: table.model_dump(include=set(TableFacts.model_fields))
            for key, table in contents.tables.items()
        },
        "dense": contents.files[DENSE].sha256,
        "encoder": {name: file.sha256 for name, file in contents.encoder.items()},
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def checksum_of(export: Export) -> str:
    """An export without row sums is known by its manifest, which has the digest of each of its files."""
    if all(table.row_sum for table in export.tables.values()):
        return logical_checksum(export)
    return checksum(export.model_dump(mode="json"))


def _mark_first_values_by_block(content: Record) -> None:
    """In version 1, the `init_fn` of unwritten rows took each block of rows for a whole table."""
    for table in content["tables"].values():
        table["init_by_block"] = table["first_values"] is not None


EXPORT = Format(
    Export, "Copy or export the model again", "forerec-export", [_mark_first_values_by_block], unseal
)
UPDATE = Format(Update, "Copy or write the update again", "forerec-update", content=unseal)
