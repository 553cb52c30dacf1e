"""A small log whose labels need a user-by-item interaction, for tests of training."""

import numpy as np
import pandas as pd


def write_log(path, rows=3000, seed=0, interaction=2.0):
    truth, random = np.random.default_rng(0), np.random.default_rng(seed + 1)
    bias, taste = truth.standard_normal((2, 20)) * 0.7, truth.choice([-1, 1], (2, 20))
    user, item = random.integers(20, size=(2, rows))
    price = random.standard_normal(rows).round(3)
    logits = bias[0, user] + bias[1, item] + interaction * taste[0, user] * taste[1, item] - 0.5 * price
    log = {
        "user_id": user,
        "item": [f"i{each}" for each in item],
        "tags": ["|".join(random.choice(list("abcde"), count, replace=False)) for count in item % 4],
        "price": price,
        "click": (random.logistic(size=rows) < logits).astype(int),
    }
    pd.DataFrame(log).to_csv(path, index=False)
    return path


def read_scores(path):
    return pd.read_csv(path)["score"].to_numpy()
