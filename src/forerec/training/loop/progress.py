"""How far a run has come. A checkpoint holds this record beside the weights."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    step: int = 0  # Steps of the search, and once that is over, of the refit.
    steps: int = 0  # Steps of both.
    seconds: float = 0.0
    # Each label's sum of losses, then each one's sum of weights, since the last evaluation.
    sums: list[float] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)  # One record for each evaluation.
    best: dict[str, Any] = field(default_factory=dict)  # The record of the model that is kept.
    to_beat: float | None = None  # The validation loss that would replace it.
    setbacks: int = 0  # Evaluations since then that count against the patience.
    valid: dict[str, Any] | None = None  # The kept model's metrics, once the search is over.
