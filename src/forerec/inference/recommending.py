"""From a next-item model's vectors to each user's best items."""

from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor, nn

from forerec.data.encoding.catalogue import ITEM, Catalogue
from forerec.data.events.histories import Histories
from forerec.data.readers.cells import IdLists
from forerec.retrieval import top_k


class Recommendations(NamedTuple):
    """A list for each history, best first. It is shorter than k only where no more items are left."""

    items: list[list[Any]]  # The log's ids: integers if it had them so, and else text.
    scores: list[list[float]]


def barred_of(batch: Histories, repeat: bool) -> IdLists:
    had = cast(IdLists, batch.had)
    return IdLists(np.zeros_like(had.offsets), had.values[:0]) if repeat else had


def best_items(
    model: nn.Module, catalogue: Catalogue, batch: Histories, vectors: Tensor, k: int, repeat: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The rows and scores of the best items, [users, min(k, items)], with -1 and minus infinity for none.

    A user with no known item gets the most popular ones, scored by the log of their share of all events.
    The ranks of a sharded model call it together.
    """
    k, (offsets, barred) = min(k, len(catalogue)), barred_of(batch, repeat)
    popular = catalogue.most_popular(IdLists(np.zeros(2, np.int64), barred[:0]), k)
    rows = popular.repeat(len(vectors), 0)
    scores, known = catalogue.log_shares[rows], np.flatnonzero(np.diff(cast(IdLists, batch.had).offsets))
    with_zeros = np.insert(barred, offsets[:-1], 0)  # Row 0 is no item.
    exclude = [with_zeros[offsets[user] + user : offsets[user + 1] + user + 1] for user in known.tolist()]
    found = top_k(model, ITEM, vectors.cpu()[known], k, exclude)
    rows[known], scores[known] = found.ids.numpy(), found.scores.numpy()
    return rows, scores


def as_lists(catalogue: Catalogue, rows: np.ndarray, scores: np.ndarray) -> Recommendations:
    found = rows > 0
    items, values, ends = (
        catalogue.written(rows[found]).to_pylist(),
        scores[found].tolist(),
        found.sum(1).cumsum(),
    )
    places = [slice(*each) for each in zip([0, *ends], ends, strict=False)]
    return Recommendations([items[each] for each in places], [values[each] for each in places])
