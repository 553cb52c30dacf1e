from types import SimpleNamespace

import pytest
import torch
from torch import nn

import forerec as fr
from forerec.training.recipe.penalty import RowPenalty

ROWS = {"a": 50, "b": 3}


@pytest.mark.parametrize("kind", ["pooled", "reordered", "unpooled"])
def test_an_epoch_penalises_each_used_row_once(kind):
    torch.manual_seed(0)
    ids = torch.stack([torch.randint(rows, (60,)) for rows in ROWS.values()])
    uses = {
        name: own.bincount(minlength=ROWS[name]).float().numpy() for name, own in zip(ROWS, ids, strict=True)
    }
    if kind == "unpooled":
        tables = fr.EmbeddingCollection([fr.EmbeddingConfig(rows, 4, name) for name, rows in ROWS.items()])
    else:
        shapes = [("a", 4), ("b", 4)] if kind == "pooled" else [("b", 2), ("a", 4)]
        tables = fr.EmbeddingBagCollection([fr.EmbeddingBagConfig(ROWS[n], width, n) for n, width in shapes])
    model = nn.ModuleDict({"tables": tables})
    features = [SimpleNamespace(name=name, rows=rows, is_list=False) for name, rows in ROWS.items()]
    penalty, optimizer = RowPenalty(model, features, uses, torch.device("cpu")), fr.optim.SGD(model, lr=1)
    before = {name: fr.read_rows(model, name, torch.arange(rows)) for name, rows in ROWS.items()}

    for part in ids.split(25, 1):
        batch = fr.KeyedJaggedTensor(list(ROWS), part.flatten(), lengths=torch.ones_like(part).flatten())
        with penalty.applied(penalty.of_bags(batch), 0.25, {}):
            out = tables(batch)
        (0 * sum(each.values().sum() for each in (out.values() if kind == "unpooled" else [out]))).backward()
    optimizer.step()

    for name, rows in ROWS.items():
        kept = torch.where(torch.from_numpy(uses[name]) > 0, 0.75, 1)[:, None]
        torch.testing.assert_close(fr.read_rows(model, name, torch.arange(rows)), before[name] * kept)
