"""What encoder.json holds."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from forerec.data.readers.cells import KeyRule
from forerec.data.schema import FeatureKind, Role
from forerec.manifests import Manifest, Record
from forerec.specs import MAX_ROWS

Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ColumnRecord(Manifest):
    name: str
    role: Role
    reason: str
    doubtful: bool = False
    both: bool = False
    known: Finite | None = None


class FeatureRecord(Manifest):
    name: str
    column: str
    kind: FeatureKind
    rows: int = Field(ge=1, le=MAX_ROWS)
    is_list: bool
    mean_length: Finite = Field(ge=0)
    total: int = 0


class ScalingRecord(Manifest):
    centre: Finite
    spread: Positive
    mean: Finite
    deviation: Positive
    origin: Finite = 0.0


class CatalogueRecord(Manifest):
    """What a next-item model knows of its log."""

    user: str
    item: str
    time: str
    columns: list[str]  # All of the log's, for a file with no header.
    spellings: dict[str, str] = Field(default_factory=dict)
    id_type: str = Field(
        default="string", pattern=r"^(string|u?int(8|16|32|64))$"
    )  # The items', as Arrow names it.
    repeats: Finite = 0.0  # The share of events whose user had had their item before.


class EncoderRecord(Manifest):
    options: dict[str, Any]
    columns: list[ColumnRecord]
    scalings: list[Annotated[tuple[str, ScalingRecord], Field(strict=False)]]  # In the dense inputs' order.
    features: list[FeatureRecord]
    spellings: dict[str, str]
    key_rule: KeyRule
    separators: dict[str, str]
    vectors: list[str]
    negative: str | dict[str, str] | None  # The class that `positive` leaves: of all labels, or of each.
    # The mean and deviation of each label and of the weight. A binary label's scores do not depend on them.
    moments: list[Annotated[tuple[str, Finite, Positive], Field(strict=False)]] = Field(default_factory=list)
    catalogue: CatalogueRecord | None = None

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        roles = {column.name: column.role for column in self.columns}
        both = {column.name for column in self.columns if column.both}

        def having(*wanted: str) -> set[str]:
            return {name for name, role in roles.items() if role in wanted}

        numbers, ids = both | having("dense", "time"), both | having("sparse", "list", "vector")
        if not (
            bool(having("label")) is (self.catalogue is None)
            and numbers | ids
            and {name for name, *_ in self.moments} in (having("label", "weight"), having("weight"))
            and both <= having("dense", "sparse")
            and self.separators.keys() <= having("list")
            and all(each.isascii() for each in self.separators.values())
            and {name for name, _ in self.scalings} == numbers
            and set(self.vectors) == having("vector")
            and all(
                each.column in (ids if each.kind in ("vocabulary", "hashed") else numbers)
                and (roles[each.column] == "list") is each.is_list
                for each in self.features
            )
        ):
            raise ValueError("its columns and features do not fit together")
        return self


def one_to_two(content: Record) -> None:
    """Version 1 keyed ids by their value, and had no vectors, classes in words or other separators."""
    content |= {"key_rule": "value", "separators": {}, "vectors": [], "negative": None}
