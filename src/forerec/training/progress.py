"""How far a run has come. A checkpoint holds this record beside the weights."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    trial: int = 0  # An index into the recipe's penalties; one past them is the refit.
    step: int = 0  # Steps done in this trial.
    steps: int = 0  # Steps done in all trials.
    seconds: float = 0.0
    loss: float = 0.0  # Summed over `rows`, the training rows since the last evaluation.
    rows: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)  # One record for each evaluation.
    best: dict[str, Any] = field(default_factory=dict)  # The record of the model that is kept.
    to_beat: float | None = None  # The validation log loss that would replace it.
    linear_penalties: list[float] | None = None
    valid: dict[str, Any] | None = None  # The kept model's metrics, once the trials are over.

    def evaluations_since_trial_best(self) -> int:
        losses = [r["valid_logloss"] for r in self.history if r["trial"] == self.trial and r["step"]]
        return len(losses) - 1 - losses.index(min(losses)) if losses and None not in losses else 0
