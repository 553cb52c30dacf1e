"""Records of a log's columns and of the sparse features made from them."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

Role = Literal["label", "dense", "sparse", "list", "time", "ignored"]
FeatureKind = Literal["vocabulary", "hashed", "bucket", "hour", "weekday"]


@dataclass(frozen=True)
class Column:
    name: str
    role: Role
    reason: str


@dataclass(frozen=True)
class Feature:
    """One key of a batch's sparse features, and the table that it needs."""

    name: str  # Letters, digits and underscores, so it can name a table.
    column: str
    kind: FeatureKind
    rows: int
    is_list: bool
    mean_length: float
    # int64, descending: the uses of the most used rows, among the training rows or a sample of them.
    counts: np.ndarray = field(compare=False, repr=False)
    total: int = 0  # The ids that `counts` was taken from, if known. When hashed, more than their sum.
