"""Solve a model's linear term on all the rows of a small log."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from forerec.data import Batch, Encoder
from forerec.tables import RowBlock, named_tables, unwrap
from forerec.training import regression
from forerec.training.job import Job
from forerec.training.measuring import labels_of

LINEAR_TABLES = "linear.tables"


def solve_linear(
    job: Job, model: nn.Module, encoder: Encoder, batches: Iterable[Batch], penalties: Sequence[float] | None
) -> list[float]:
    """Set the linear term from whole, unsplit batches. Returns the penalties, chosen here unless given."""
    solved = job.on_first(lambda: _solve(encoder, list(batches), penalties))
    term = unwrap(model).get_submodule("linear")
    with torch.no_grad():
        term.get_parameter("weight").copy_(torch.tensor(solved["dense"]))
    tables = named_tables(model)
    for name, (rows, weights) in solved["tables"].items():
        block = RowBlock(
            rows=torch.tensor(rows, dtype=torch.int64),
            columns=range(1),
            weight=torch.tensor(weights)[:, None],
            state={},
        )
        tables[f"{LINEAR_TABLES}.{name}"].write_block(block)
    return solved["penalties"]


def _solve(encoder: Encoder, batches: list[Batch], penalties: Sequence[float] | None) -> dict:
    labels = torch.cat([labels_of(batch) for batch in batches])
    dense = torch.cat([torch.ones(len(labels), 1), torch.cat([batch.dense for batch in batches])], 1)
    # The regression has a column only for each id in use, so its size does not follow that of the tables.
    used: dict[str, Tensor] = {}
    rows, columns, width = [], [], 0
    for feature in encoder.features:
        bags = [batch.sparse[feature.name] for batch in batches]
        used[feature.name], places = torch.cat([bag.values() for bag in bags]).unique(return_inverse=True)
        rows.append(torch.repeat_interleave(torch.cat([bag.lengths() for bag in bags]).long()))
        columns.append(places + width)
        width += len(used[feature.name])
    sizes = [len(ids) for ids in used.values()]
    groups = torch.repeat_interleave(torch.tensor([1] * dense.shape[1] + sizes))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The order of sums, and so the solution, must not follow the share of cores.
    try:
        design = regression.Design(dense, torch.cat(rows), torch.cat(columns), width)
        given = None if penalties is None else torch.tensor(penalties, dtype=torch.float64)
        solution = regression.solve(design, labels, groups, given)
    finally:
        torch.set_num_threads(threads)
    dense_weights, *table_weights = solution.weights.split([dense.shape[1], *sizes])
    return {
        "dense": dense_weights.tolist(),
        "tables": {
            name: (ids.tolist(), weights.tolist())
            for (name, ids), weights in zip(used.items(), table_weights, strict=True)
        },
        "penalties": solution.penalties.tolist(),
    }
