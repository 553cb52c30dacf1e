"""Made-up rows for comparing two forms of one model when no data is given."""

import numpy as np

from forerec.data import Batch, Encoder, Feature
from forerec.data.encoding.batch import Block
from forerec.data.readers.cells import IdLists


def sample_batch(encoder: Encoder, rows: int) -> Batch:
    """Rows whose ids are about as frequent as in training. Each feature is drawn apart from the others."""
    random = np.random.default_rng(0)
    singles = [_draw(feature, rows, random) for feature in encoder.features if not feature.is_list]
    bags = []
    for feature in encoder.features[len(singles) :]:
        offsets = (np.arange(rows + 1) * feature.mean_length).astype(np.int64)
        bags.append(IdLists(offsets, _draw(feature, offsets[-1], random)))
    dense = random.standard_normal((rows, encoder.dense_width), np.float32)  # Dense inputs are standardised.
    ids = np.array(singles, np.int64).reshape(len(singles), rows).T
    return Block(dense, ids, bags, None).to_batch(encoder.keys, rows)


def _draw(feature: Feature, count: int, random: np.random.Generator) -> np.ndarray:
    """Only a vocabulary tells which rows are used most: it has them from row 1 on, in order."""
    if feature.kind != "vocabulary" or not len(feature.counts):
        return random.integers(feature.rows, size=count)
    ranks = random.choice(len(feature.counts), count, p=feature.counts / feature.counts.sum())
    return (ranks + 1) % feature.rows
