from types import SimpleNamespace

import torch

from forerec.sparse import KeyedJaggedTensor
from forerec.training.penalty import RowPenalty, penalties_of


def test_an_epoch_penalises_each_used_row_once():
    torch.manual_seed(0)
    tables = [torch.randn(rows, 4) for rows in (50, 3)]
    ids = torch.stack([torch.randint(len(table), (60,)) for table in tables])
    parts = ids.split(25, 1)
    batches = [
        SimpleNamespace(
            sparse=KeyedJaggedTensor(["a", "b"], part.flatten(), lengths=torch.ones_like(part).flatten())
        )
        for part in parts
    ]
    penalty = RowPenalty([SimpleNamespace(rows=len(table)) for table in tables], batches, torch.device("cpu"))

    total = sum(
        penalties_of(
            torch.cat([tables[0][part[0]], tables[1][part[1]]], 1), penalty.of_bags(batch.sparse)
        ).sum()
        for batch, part in zip(batches, parts, strict=True)
    )

    expected = sum(table[used.unique()].square().sum() / 2 for table, used in zip(tables, ids, strict=True))
    torch.testing.assert_close(total, expected)
