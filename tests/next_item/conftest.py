import numpy as np
import pandas as pd
import pytest

import forerec as fr

COLUMNS = {"task": "next-item", "user": "who", "item": "what", "time": "when"}
SMALL = {"dim": 16, "context": 8, "negatives": 32, "progress": False}


def walks(users=300, items=60, seed=0):
    """Each user mostly goes on to the next item of a ring. The rows are shuffled."""
    random, rows = np.random.default_rng(seed), []
    for user in range(users):
        item = random.integers(items)
        for step in range(random.integers(1, 14)):
            rows.append((f"u{user}", f"{item:03d}", 1_700_000_000 + 60 * step))
            item = (item + 1) % items if random.random() < 0.85 else random.integers(items)
    return pd.DataFrame(rows, columns=["who", "what", "when"]).sample(frac=1, random_state=0)


@pytest.fixture(scope="session")
def ring(tmp_path_factory):
    """A folder with events.csv and its run, and the run's predictor."""
    folder = tmp_path_factory.mktemp("ring")
    walks().to_csv(folder / "events.csv", index=False)
    return folder, fr.fit(folder / "events.csv", folder / "run", **COLUMNS, **SMALL, epochs=12, table_lr=0.02)
