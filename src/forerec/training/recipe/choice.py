"""The settings of training, and what all tasks share in choosing them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forerec.data import Prepared
from forerec.errors import InputError
from forerec.planner import checks
from forerec.training.records import Origin

LEAST_RATE = 0.2  # However little of the history is new, the model keeps following it.
REFIT_PENALTY = 2  # Over the kept model's. No validation watches over the refit.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings under [train]. Each task replaces most of these defaults."""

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
    dropout: float | None = None  # Of a next-item model.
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
        if self.dropout is not None:
            checks.number("dropout", self.dropout, 0, 0.99)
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


def onward_rate(prepared: Prepared, origin: Origin | None) -> float:
    """`Recipe.rate`, which falls as the new rows become a smaller part of the history."""
    share = prepared.rows / (prepared.rows + (origin.rows if origin else 0))
    return round(max(math.sqrt(share), LEAST_RATE), 3)


def choose_recipe(defaults: Mapping[str, Any], given: Mapping[str, Any], held_out: bool) -> Recipe:
    """`held_out` says whether there are validation rows that came out of the training files."""
    recipe = Recipe(**{"refit": held_out, **defaults, **given})
    if recipe.refit and not held_out:
        raise InputError("refit adds the held-out rows to training, and there are none; leave it out")
    return recipe
