"""The one recipe, whose defaults change smoothly with the number of rows.

Training starts under a strong penalty, which is halved each epoch until the validation loss stops falling.
So one pass down that path takes the place of a trial for each penalty.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forerec.data import Prepared
from forerec.errors import InputError
from forerec.models.description import Architecture
from forerec.planner import checks
from forerec.training.records import Origin

BUDGET_ROWS = 1_400_000  # Unless one epoch is longer, the search visits at most this many rows.
MOST_EPOCHS, BLIND_EPOCHS = 20, 4  # With validation rows, and without.
STEPS_PER_EPOCH = 48
# The first penalty of a small log with three features. The noise in dot products grows with the number of
# features, and a longer log has fewer epochs in which to come down.
FIRST_PENALTY, SMALL_ROWS = 60.0, 6000
ONWARD_EPOCHS = 2
LEAST_RATE = 0.2  # However little of the history is new, the model keeps following it.
USUAL_FALL = 12  # The first penalty over that which validation tends to keep.
REFIT_PENALTY = 2  # Over the kept model's. No validation watches over the refit.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings under [train]. `choose_recipe` replaces most of these defaults."""

    epochs: float = 1
    batch_size: int = 2048
    evaluate_every: int | None = None  # Steps. An epoch's end is always evaluated.
    patience: int = 3  # Evaluations without a better loss before the search stops.
    table_lr: float | None = None  # None gives each table its own.
    # Adagrad's epsilon, in gradients of one sample. Where it is large, a row's first gradients move it in
    # proportion to their size, which protects rare rows. None makes it follow the penalty.
    table_eps: float | None = None
    dense_lr: float = 3e-3
    rate: float = (
        1.0  # Multiplies the learning rates. The layers, which overfit soonest, get its fourth power.
    )
    penalties: Sequence[float] = (0.0,)  # The L2 penalty of each epoch. The last one serves all later epochs.
    refit: bool = False  # After the search, train on with the held-out rows included.
    bf16: bool = False  # Run the dense layers' training steps under autocast. Weights stay float32.

    def __post_init__(self) -> None:
        if not (type(self.epochs) in (int, float) and 1 <= self.epochs < 2**31):
            raise InputError(f"epochs must be a number from 1 up, not {self.epochs!r}")
        for key in ("batch_size", "patience", *["evaluate_every"] * (self.evaluate_every is not None)):
            checks.integer(key, getattr(self, key), 1, 2**31 - 1)
        for key in ("table_lr", "table_eps", "dense_lr", "rate"):
            if getattr(self, key) is not None:
                checks.number(key, getattr(self, key), 0, 1e6)
        for key in ("refit", "bf16"):
            if not isinstance(getattr(self, key), bool):
                raise InputError(f"{key} must be true or false, not {getattr(self, key)!r}")
        if not isinstance(self.penalties, list | tuple) or not self.penalties:
            raise InputError(f"penalties must be a list of one or more numbers, not {self.penalties!r}")
        for penalty in self.penalties:
            checks.number("a penalty", penalty, 0)

    def penalty_of(self, epoch: int) -> float:
        return self.penalties[min(epoch, len(self.penalties) - 1)]


def novelty(prepared: Prepared, origin: Origin | None) -> float:
    """The share that these rows, new and rehearsed, have of all that the model will have been trained on."""
    return (prepared.rows + prepared.rehearsed) / (prepared.rows + (origin.rows if origin else 0))


def choose_recipe(
    given: Mapping[str, Any], prepared: Prepared, model: Architecture, held_out: bool, origin: Origin | None
) -> Recipe:
    """Fill in what is not given.

    Args:
        held_out: Whether the validation rows, if any, came out of the training files.
        origin: The run that this one goes on from.
    """
    rows, validating = prepared.train.rows, prepared.valid.rows > 0
    most = ONWARD_EPOCHS if origin else MOST_EPOCHS if validating else BLIND_EPOCHS
    every = prepared.rows + origin.rows if origin else rows
    first = FIRST_PENALTY * math.sqrt(len(prepared.encoder.features) / 3 / max(every / SMALL_ROWS, 1))
    if not model.has_pairs:  # Gradients reach the tables only through layers, and far weaker.
        first /= 8
    path = [first / 2**epoch for epoch in range(MOST_EPOCHS)]
    if origin:  # What few rows chose counts for little once there are many.
        path = [origin.penalty ** (origin.rows / every) * (first / USUAL_FALL) ** (prepared.rows / every)]
    chosen: dict[str, Any] = {
        "epochs": round(min(max(BUDGET_ROWS / rows, 1), most), 2),
        "batch_size": min(max(rows // STEPS_PER_EPOCH // 16 * 16, 64), 2048),
        "penalties": [float(f"{penalty:.3g}") for penalty in path],
        "rate": round(max(math.sqrt(prepared.rows / every), LEAST_RATE), 3) if origin else 1.0,
        "refit": held_out and validating,
    }
    recipe = Recipe(**(chosen | dict(given)))
    if recipe.refit and not (held_out and validating):
        raise InputError("refit adds the held-out rows to training, and there are none; leave it out")
    return recipe
