"""A scenario with keyed tables, in one process of plain PyTorch: each table is a dict of rows."""

import dataclasses

import torch

from tests.ranks import reference
from tests.ranks.scenario import KEYED, collate, dense_optimizer, head, reduce_sequences


@dataclasses.dataclass
class Entry:
    """Each row has a torch optimizer of its own, which goes with it."""

    row: torch.Tensor
    optimizer: torch.optim.Optimizer
    count: int = 0
    last: int = 0


class DictTable:
    """`first(id)` gives an id's first value, [1, width]."""

    def __init__(self, config, rule, first):
        self.config, self.rule, self.first = config, rule, first
        self.entries, self.seen, self.steps = {}, set(), 0

    def read(self, key):
        if key == self.config.padding_idx:
            return torch.zeros(1, self.config.embedding_dim)
        self.seen.add(key)
        if key not in self.entries:
            row = self.first(key).clone().requires_grad_()
            self.entries[key] = Entry(row, reference.OPTIMIZERS[self.rule]([row]))
        entry = self.entries[key]
        return entry.row if entry.count >= self.config.admit_after else torch.zeros_like(entry.row)

    def step(self):
        self.steps += 1
        for key in self.seen:
            entry = self.entries[key]
            if entry.count >= self.config.admit_after:
                if self.rule == "adam":  # Its count of steps is the table's.
                    entry.row.grad, state = entry.row.grad.to_sparse(1), entry.optimizer.state[entry.row]
                    if not entry.row.grad._nnz():
                        zero = torch.zeros_like(entry.row)
                        entry.row.grad = torch.sparse_coo_tensor([[0]], zero, check_invariants=True)
                    for name in ("exp_avg", "exp_avg_sq"):
                        state.setdefault(name, torch.zeros_like(entry.row))
                    state["step"] = self.steps - 1
                entry.optimizer.step()
            entry.row.grad, entry.count, entry.last = None, entry.count + 1, self.steps
        self.seen.clear()
        lifetime = self.config.expire_after or float("inf")
        self.entries = {key: e for key, e in self.entries.items() if self.steps - e.last < lifetime}

    def look_up(self, bags, pooling):
        ids, lengths = bags.values().tolist(), bags.lengths()
        rows = torch.cat([torch.zeros(0, self.config.embedding_dim), *map(self.read, ids)])
        if pooling == "sequence":
            return reduce_sequences(rows, lengths)
        owners = torch.repeat_interleave(lengths)
        rows = rows * bags.weights()[:, None] if pooling == "weighted" else rows
        sums = torch.zeros(len(lengths), rows.shape[1]).index_add(0, owners, rows)
        real = torch.tensor([key != self.config.padding_idx for key in ids], dtype=torch.float32)
        counts = torch.zeros(len(lengths)).index_add(0, owners, real).clamp(min=1)
        return sums / counts[:, None] if self.config.pooling.name == "MEAN" else sums

    def admitted(self):
        return sorted(key for key, entry in self.entries.items() if entry.count >= self.config.admit_after)


def train(scenario, start, first):
    """From the state dict `start`. `first` has each keyed table's first values, by id."""
    configs, group = scenario.configs(), "embeddings" if scenario.pooling == "sequence" else "embedding_bags"
    tables, layers = {}, head(configs)
    layers.load_state_dict({key[5:]: value for key, value in start.items() if key.startswith("head.")})
    for config in configs:
        fixed = start[f"tables.{group}.{config.name}.weight"]
        rows = first[config.name] if config.name in KEYED else dict(enumerate(fixed))
        tables[config.name] = DictTable(config, scenario.rule, lambda key, rows=rows: rows[key][None])
    dense, scores, gradients, norms = dense_optimizer(layers.parameters()), [], [], []
    for number, batch in enumerate(scenario.batches(), 1):
        sparse, numbers, targets = collate(
            [s for part in batch for s in part], scenario.pooling == "weighted"
        )
        vectors = [
            tables[c.name].look_up(sparse[f], scenario.pooling) for c in configs for f in c.feature_names
        ]
        scores.append(layers(torch.cat([numbers, *vectors], 1))[:, 0])
        (scores[-1] - targets).square().mean().backward()
        gradients.append(reference.gradients_by_feature(sparse))
        if number % scenario.accumulation == 0:
            rows = [entry.row for table in tables.values() for entry in table.entries.values()]
            if scenario.max_norm is not None:
                parameters = [*rows, *layers.parameters()]
                norms.append(
                    torch.nn.utils.clip_grad_norm_(parameters, scenario.max_norm, scenario.norm_type)
                )
            for each in (*tables.values(), dense):
                each.step()
            dense.zero_grad()
    weights = {f"head.{key}": value for key, value in layers.state_dict().items()}
    for name, table in tables.items():
        key, rows = f"tables.{group}.{name}", {key: e.row.detach() for key, e in table.entries.items()}
        if name in KEYED:
            weights[f"{key}.ids"] = torch.tensor(table.admitted(), dtype=torch.int64)
            weights[f"{key}.weight"] = torch.cat([start[f"{key}.weight"], *map(rows.get, table.admitted())])
        else:
            weights[f"{key}.weight"] = torch.cat(
                [rows.get(at, row[None]) for at, row in enumerate(start[f"{key}.weight"])]
            )
    counts = {name: (len(t.admitted()), len(t.entries) - len(t.admitted())) for name, t in tables.items()}
    history = {"scores": [score.detach() for score in scores], "weight_gradients": gradients, "norms": norms}
    return {"weights": weights, "counts": {name: counts[name] for name in KEYED}, **history}
