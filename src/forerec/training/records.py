"""What a run's config.json and metrics.json hold."""

import dataclasses
from typing import Any

from pydantic import Field, field_validator

from forerec.data.batches.rows import PieceList
from forerec.data.manifest import REMEDY, checked
from forerec.manifests import Format, Manifest, Record
from forerec.models.description import Architecture

NAME = "forerec-run"


class TableRecord(Manifest):
    name: str
    rows: int = Field(ge=1)
    is_list: bool


class Description(Manifest):
    """What `build_model` takes."""

    architecture: Record
    dense_features: int = Field(ge=0)
    features: list[TableRecord] = Field(min_length=1)
    outputs: int = Field(1, ge=1)

    @field_validator("architecture")
    @classmethod
    def _has_known_settings(cls, architecture: Record) -> Record:
        if unknown := architecture.keys() - {field.name for field in dataclasses.fields(Architecture)}:
            raise ValueError(f"no model has the setting {min(unknown)!r:.40}")
        return architecture


class Sections(Manifest):
    data: Record
    model: Record
    train: Record


class Origin(Manifest):
    """The run that this one went on from."""

    path: str
    digest: str  # Of its config, which has the fingerprint of its data.
    penalty: float  # The one that it kept.
    rows: int  # All that it and those before it were trained on.
    has_state: bool  # Whether it kept its optimizers' state.


class Config(Manifest):
    forerec: str
    files: dict[str, list[str]]
    fingerprint: str
    trained_on: list[str] = Field(default_factory=list)  # Each training file's signature.
    rows: dict[str, int]
    asked: Sections
    settings: Sections
    description: Description
    split_by: str | None = None  # The column whose latest rows were held out.
    origin: Origin | None = None
    linear_penalties: dict[str, float] = Field(default_factory=dict)  # By feature.
    prepared: str | None = None  # The folder of its encoded rows, if that is not its own.
    kept: PieceList | None = None  # The rows in that folder.
    counts: int | None  # The CRC-32 of that file. A run without one has no optimizer state either.

    @property
    def described(self) -> Record:
        """The description as JSON, in which one output goes without saying."""
        return self.description.model_dump(exclude_defaults=True)


class Results(Manifest):
    valid: Record | None
    best: Record
    refit: bool
    rows: dict[str, int]
    steps: int
    seconds: float
    history: list[dict[str, Any]]


def _config_one_to_two(content: Record) -> None:
    content["counts"] = None
    for sections in ("asked", "settings"):
        content[sections]["train"].pop("solve_linear", None)


def _results_one_to_two(content: Record) -> None:
    """Version 1 numbered its trials, and gave the linear term alone no penalty."""
    for record in (content["best"], *content["history"]):
        record["penalty"] = record["penalty"] or 0.0


CONFIG = Format(Config, REMEDY, NAME, [_config_one_to_two], checked)
RESULTS = Format(Results, REMEDY, NAME, [_results_one_to_two], checked)
