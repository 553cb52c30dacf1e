"""Logs on disk to batches. These signatures are final; the bodies land within minutes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch

from forerec.data.options import DataOptions
from forerec.sparse import KeyedJaggedTensor

Paths = Sequence[str | Path]


@dataclass
class Batch:
    dense: torch.Tensor  # float32 [B, encoder.dense_width]
    sparse: KeyedJaggedTensor  # keys: [f.name for f in encoder.features]
    labels: torch.Tensor | None  # float32 [B]
    first: int  # This slice's place in the global batch.
    total: int  # The global batch's size.

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch": ...


@dataclass(frozen=True)
class Column:
    name: str
    role: Literal["label", "dense", "sparse", "list", "time", "ignored"]
    reason: str


@dataclass(frozen=True)
class Feature:
    name: str  # Letters, digits and underscores: usable as a table's name.
    column: str
    kind: Literal["vocabulary", "hashed", "bucket", "hour", "weekday"]
    rows: int  # Of its table.
    is_list: bool
    mean_length: float
    counts: np.ndarray  # int64, descending: uses of the most used rows in the training rows.


class Encoder:
    columns: tuple[Column, ...]  # Every column of the log, in file order.
    features: tuple[Feature, ...]
    dense_width: int
    label: str
    options: DataOptions

    def encode(self, rows: Any | Mapping[str, Any]) -> Batch: ...  # An Arrow table or a dict of columns.
    def save(self, folder: str | Path) -> None: ...  # encoder.json and encoder.safetensors
    @classmethod
    def load(cls, folder: str | Path) -> Self: ...


class EncodedRows:
    rows: int  # Also len().
    positives: int

    def batch_count(self, batch_size: int) -> int: ...
    def batches(
        self, batch_size: int, *, seed: int = 0, epoch: int = 0, rank: int = 0, world_size: int = 1,
        start: int = 0, shuffle: bool = True,
    ) -> Iterator[Batch]: ...


class Prepared:
    encoder: Encoder
    train: EncodedRows
    valid: EncodedRows  # May hold no rows.
    fingerprint: str  # == fingerprint(paths, valid)
    skipped: int

    @classmethod
    def open(cls, folder: str | Path) -> Self: ...


def prepare(
    paths: Paths, folder: str | Path, options: DataOptions | None = None, *, valid: Paths = (),
    progress: Callable[[str, int], None] | None = None,  # (stage, rows or columns done)
) -> Prepared:
    """`folder` must be absent or empty; it appears only when complete."""


def fingerprint(paths: Paths, valid: Paths = ()) -> str: ...


class BatchStream:
    """Iterable of batches in input order. Files and columns are checked when it is made."""

    rows: int  # So far, over all ranks.
    skipped: int

    def __init__(
        self, encoder: Encoder, paths: Paths, batch_size: int, *, labels: bool, rank: int = 0,
        world_size: int = 1, skip_bad_rows: bool = False,
    ) -> None: ...
    def __iter__(self) -> Iterator[Batch]: ...


class ScoreWriter:
    """A context manager. CSV or Parquet by suffix; the file appears only on success."""

    def __init__(self, path: str | Path, *, overwrite: bool = False) -> None: ...
    def write(self, scores: torch.Tensor | np.ndarray) -> None: ...


def synth(
    path: str | Path, rows: int, *, seed: int = 0, criteo: bool = False, dense: int = 4, sparse: int = 8,
    ids: int = 100_000, overwrite: bool = False,
) -> None: ...
