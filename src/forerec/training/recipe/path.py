"""The defaults for ranking, which change smoothly with the number of rows.

Training starts under a strong penalty, which is halved each epoch until the validation loss rises.
So one pass down that path takes the place of a trial for each penalty.
"""

import math
from typing import Any

from forerec.data import Prepared
from forerec.models.description import Architecture
from forerec.training.recipe.choice import onward_rate
from forerec.training.records import Origin

BUDGET_ROWS = 1_400_000  # Unless one epoch is longer, the search visits at most this many rows.
MOST_EPOCHS, BLIND_EPOCHS = 20, 4  # With validation rows, and without.
STEPS_PER_EPOCH = 48
# The first penalty of a small log with three features. The noise in dot products grows with the number of
# features, and a longer log has fewer epochs in which to come down.
FIRST_PENALTY, SMALL_ROWS = 60.0, 6000
ONWARD_EPOCHS = 2
USUAL_FALL = 12  # The first penalty over that which validation tends to keep.


def ranking_defaults(prepared: Prepared, model: Architecture, origin: Origin | None) -> dict[str, Any]:
    rows, validating = prepared.train.rows, prepared.valid.rows > 0
    most = ONWARD_EPOCHS if origin else MOST_EPOCHS if validating else BLIND_EPOCHS
    every = prepared.rows + origin.rows if origin else rows
    first = FIRST_PENALTY * math.sqrt(len(prepared.encoder.features) / 3 / max(every / SMALL_ROWS, 1))
    if not model.has_pairs:  # Gradients reach the tables only through layers, and far weaker.
        first /= 8
    path = [first / 2**epoch for epoch in range(MOST_EPOCHS)]
    if origin:  # What few rows chose counts for little once there are many.
        path = [origin.penalty ** (origin.rows / every) * (first / USUAL_FALL) ** (prepared.rows / every)]
    return {
        "epochs": round(min(max(BUDGET_ROWS / rows, 1), most), 2),
        "batch_size": min(max(rows // STEPS_PER_EPOCH // 16 * 16, 64), 2048),
        "penalties": [float(f"{penalty:.3g}") for penalty in path],
        "rate": onward_rate(prepared, origin),
    }
