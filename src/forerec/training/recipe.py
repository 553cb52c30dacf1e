"""How to train, and the defaults that follow from the size of a log."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forerec.data import Prepared
from forerec.errors import InputError
from forerec.models.description import Architecture
from forerec.planner import checks

# A small log has its linear term solved in memory, which takes about 100 bytes for each id or dense value.
SMALL_ROWS = 500_000
SMALL_VALUES = 12_000_000


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings under [train]. `choose_recipe` replaces most of these defaults."""

    epochs: int = 1
    batch_size: int = 2048
    evaluate_every: int = 1000  # Steps.
    patience: int = 3  # Evaluations without a better log loss before a trial stops.
    table_lr: float = 0.05
    # Adagrad's epsilon, in gradients of one sample. Where it is large, a row's first gradients move it in
    # proportion to their size, which protects rare rows.
    table_eps: float = 0.3
    dense_lr: float = 1e-3
    solve_linear: bool = False  # Solve the linear term first, then train the deep part on top of it.
    penalties: Sequence[float] = (0.0,)  # L2 penalties on table rows: one trial for each.
    refit: bool = False  # Repeat the best trial with the held-out rows included.
    bf16: bool = False  # Run the dense layers' training steps under autocast. Weights stay float32.

    def __post_init__(self) -> None:
        for key in ("epochs", "batch_size", "evaluate_every", "patience"):
            checks.integer(key, getattr(self, key), 1, 2**31 - 1)
        for key in ("table_lr", "table_eps", "dense_lr"):
            checks.number(key, getattr(self, key), 0, 1e6)
        for key in ("solve_linear", "refit", "bf16"):
            if not isinstance(getattr(self, key), bool):
                raise InputError(f"{key} must be true or false, not {getattr(self, key)!r}")
        if not isinstance(self.penalties, list | tuple) or not self.penalties:
            raise InputError(f"penalties must be a list of one or more numbers, not {self.penalties!r}")
        for penalty in self.penalties:
            checks.number("a penalty", penalty, 0)


def choose_recipe(
    given: Mapping[str, Any], prepared: Prepared, model: Architecture, held_out: bool
) -> Recipe:
    """Fill in what is not given. `held_out` says that the validation rows came out of the training files."""
    encoder, rows, validating = prepared.encoder, prepared.train.rows, prepared.valid.rows > 0
    values = rows * (encoder.dense_width + sum(feature.mean_length for feature in encoder.features))
    small = given.get("solve_linear", model.linear and rows <= SMALL_ROWS and values <= SMALL_VALUES)
    batch_size = given.get("batch_size", min(max(2 ** round(math.log2(rows / 64)), 128), 2048))
    batches = prepared.train.batch_count(batch_size)
    chosen: dict[str, Any] = {"batch_size": batch_size, "solve_linear": small}
    if small:
        chosen |= {"epochs": 12, "evaluate_every": batches, "refit": held_out and validating}
        penalties = [20, 5]
        if model.name != "deepfm":  # Gradients reach these models' tables through layers, and far weaker.
            chosen |= {"table_eps": 0.003, "dense_lr": 0.003}
            penalties = [4, 1]
        chosen["penalties"] = penalties if validating else penalties[:1]
    else:
        chosen |= {"epochs": min(max(4_000_000 // rows, 1), 3), "evaluate_every": math.ceil(batches / 2)}
    recipe = Recipe(**(chosen | dict(given)))
    if recipe.refit and not (held_out and validating):
        raise InputError("refit adds the held-out rows to training, and there are none; leave it out")
    if len(recipe.penalties) > 1 and not validating:
        raise InputError("choosing among penalties needs validation rows; give one penalty, or --valid")
    return recipe
