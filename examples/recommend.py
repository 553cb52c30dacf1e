"""Retrieve candidates from a history, then rank them, through two servers and Triton's client.

python examples/movielens.py data
forerec train data/events.csv --task next-item --user userId --item movieId --time timestamp --out next
forerec train data/train.csv --label y --out ranker
forerec export next --out next-export && forerec export ranker --out ranker-export
python examples/recommend.py next-export ranker-export
"""

import argparse

import numpy as np
import tritonclient.http as triton
from movielens import load_ratings
from request import served

HISTORY = ["Toy Story", "Lion King, The", "Shrek", "Finding Nemo"]
USER, CANDIDATES = "15", 50


def text(name: str, values: list[str]) -> triton.InferInput:
    return triton.InferInput(name, [len(values)], "BYTES").set_data_from_numpy(np.array(values, object))


def main() -> None:
    parser = argparse.ArgumentParser(description="Retrieve candidates from a history, then rank them.")
    parser.add_argument("retriever", help="the export of a next-item model")
    parser.add_argument("ranker", help="the export of a ranking model")
    given = parser.parse_args()
    films = load_ratings().drop_duplicates("movieId").astype({"movieId": str}).set_index("movieId")
    history = "|".join(films.index[films["title"] == title][0] for title in HISTORY)

    with served(given.retriever) as address, triton.InferenceServerClient(address) as client:
        answer = client.infer("demo", [text("history", [history])], parameters={"k": CANDIDATES})
    candidates = films.loc[[item.decode() for item in answer.as_numpy("items")[0]]]

    with served(given.ranker) as address, triton.InferenceServerClient(address) as client:
        # The one user stands for all rows.
        inputs = {
            "userId": [USER],
            "movieId": candidates.index.tolist(),
            "genres": candidates["genres"].tolist(),
        }
        candidates["chance"] = client.infer("demo", [text(*each) for each in inputs.items()]).as_numpy(
            "score"
        )

    print(f"Of {CANDIDATES} candidates, user {USER} is likeliest to enjoy:")
    for film in candidates.nlargest(5, "chance").itertuples():
        print(f"  {film.chance:.0%}  {film.title}")
    print(f"Recommended after {'; '.join(HISTORY)}:")
    for rank, title in enumerate(candidates["title"][:10], 1):
        print(f"  {rank:2}  {title}")


if __name__ == "__main__":
    main()
