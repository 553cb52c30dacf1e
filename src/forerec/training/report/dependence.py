"""Which columns a model depends on: how much its loss rises when one column's values change rows."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from forerec.data import Encoder, Prepared
from forerec.data.encoding.batch import Block
from forerec.training.measuring import by_model, evaluating, labels_of
from forerec.training.site import Site

_MOST_ROWS, _LEAST_ROWS, _BUDGET = 4096, 256, 1 << 17  # The budget is of rows scored, over all columns.


def column_dependence(site: Site, model: nn.Module, prepared: Prepared) -> dict[str, dict[str, float]]:
    """By label, then by column: the rise of the loss as a share of it, on a sample of the validation rows.

    All ranks call it, and all score the same rows. The labels that the sample lacks are left out.
    """
    encoder, objective = prepared.encoder, prepared.encoder.ranking
    block = prepared.valid.sample(min(max(_BUDGET // len(encoder.inputs), _LEAST_ROWS), _MOST_ROWS))
    batches = (each.to_batch(encoder.keys, len(block)) for each in _shuffled(encoder, block))
    sums = []
    with evaluating(model):
        for batch, outputs in by_model(model, objective, batches):
            labels = objective.in_output_units(labels_of(batch))
            sums.append(objective.losses(outputs, labels, batch.weights)[0].double().sum(0).cpu())
            site.watcher.advance("weighing columns", len(sums) - 1, len(encoder.inputs))
    return {
        label: dict(zip(encoder.inputs, (own[1:] / own[0] - 1).tolist(), strict=True))
        for label, own in zip(objective.labels, torch.stack(sums).T, strict=True)
        if own[0] > 0
    }


def _shuffled(encoder: Encoder, block: Block) -> Iterator[Block]:
    """The block as it is, then once for each column with all that is made from that column shuffled."""
    yield block
    order, singles = np.random.default_rng(0).permutation(len(block)), block.ids.shape[1]
    for name in encoder.inputs:
        own = np.array([feature.column == name for feature in encoder.features])
        dense, ids = block.dense.copy(), block.ids.copy()
        for values, places in ((dense, np.array(encoder.dense_columns) == name), (ids, own[:singles])):
            values[:, places] = values[:, places][order]
        bags = [
            each.take(order) if moved else each for each, moved in zip(block.bags, own[singles:], strict=True)
        ]
        yield Block(dense, ids, bags, block.truth)
