"""A week of daily jobs against a server that never stops answering: `python examples/week.py FOLDER`.

Each day's ratings go on from yesterday's run, and only what changed is shipped. Meanwhile a client keeps
sending requests. At the end the server's scores must be those of a full export. See movielens.py for the
ratings' source.
"""

import argparse
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
from movielens import split_ratings
from request import call, served
from sklearn.metrics import roc_auc_score

import forerec as fr
from forerec.cli import main as command

MODEL = "/v2/models/demo"


def export(*arguments: object) -> None:
    if code := command(["export", *map(str, arguments), "--precision", "int8", "--json"]):
        raise SystemExit(code)


def score(address: str, rows) -> tuple[np.ndarray, str]:
    """The scores, and the version of the model that gave them."""
    inputs = [
        {"name": name, "datatype": "BYTES", "shape": [len(rows)], "data": rows[name].tolist()}
        for name in ("userId", "movieId", "genres")
    ]
    answer = call(address, f"{MODEL}/infer", {"inputs": inputs})
    return np.float32(answer["outputs"][0]["data"]), answer["model_version"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a week of daily jobs against a live server.")
    parser.add_argument("folder", type=Path, help="a new folder for the runs, the export and the updates")
    parser.add_argument("--days", type=int, default=7)
    options = parser.parse_args()
    folder, (train, test) = options.folder, split_ratings()
    days = [train[day::7] for day in range(options.days)]
    test = test.sample(8000, random_state=0)

    (folder / "updates").mkdir(parents=True)
    fr.fit(days[0], run := folder / "day-1", progress=False)
    export(run, "--out", shipped := folder / "base")
    with served(shipped, "--updates", folder / "updates") as address:
        answers, ended = Counter(), threading.Event()

        def keep_asking() -> None:
            while not ended.wait(0.005):
                answers[score(address, test[:32])[1]] += 1  # A failed request ends this thread.

        (client := threading.Thread(target=keep_asking, daemon=True)).start()
        version = score(address, test)[1]
        for day, rows in enumerate(days[1:], 2):
            fr.fit(rows, folder / f"day-{day}", from_=run, progress=False)
            run, before, shipped = folder / f"day-{day}", shipped, folder / "updates" / f"day-{day}"
            export(run, "--since", before, "--out", shipped)
            while call(address, MODEL)["versions"][0] == version:
                time.sleep(0.02)
            scores, version = score(address, test)
            print(f"day {day}: version {version[:8]} has AUC {roc_auc_score(test['y'], scores):.4f}")
        if not client.is_alive():
            raise SystemExit("a request failed")
        ended.set()
        client.join()

    export(run, "--out", folder / "full")
    full = fr.Predictor.load(folder / "full")
    print(f"{answers.total():,} requests were answered by {len(answers)} versions, and none failed")
    print("equal to a full export:", full.checksum == version and np.array_equal(full.predict(test), scores))


if __name__ == "__main__":
    main()
