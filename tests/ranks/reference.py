"""A scenario in one process of plain PyTorch."""

import torch
from torch import nn

from tests.ranks.scenario import EPS, LEARNING_RATE, collate, dense_optimizer, head, reduce_sequences


class RowWiseAdagrad(torch.optim.Optimizer):
    def __init__(self, parameters, lr, eps):
        super().__init__(parameters, {"lr": lr, "eps": eps})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                total = self.state[weight].setdefault("row_sum", torch.zeros(len(weight), 1))
                total += weight.grad.square().mean(1, keepdim=True)
                weight -= group["lr"] * weight.grad / (total.sqrt() + group["eps"])


OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, LEARNING_RATE),
    "adagrad": lambda weights: torch.optim.Adagrad(weights, LEARNING_RATE, eps=EPS),
    "rowwise_adagrad": lambda weights: RowWiseAdagrad(weights, LEARNING_RATE, EPS),
    "adam": lambda weights: torch.optim.SparseAdam(weights, LEARNING_RATE, eps=EPS),
}


class Reference(nn.Module):
    def __init__(self, scenario):
        super().__init__()
        self.pooling, self.configs = scenario.pooling, scenario.configs()
        self.group = "embeddings" if self.pooling == "sequence" else "embedding_bags"
        self.tables = nn.ModuleDict(
            {self.group: nn.ModuleDict({c.name: self.table(c) for c in self.configs})}
        )
        self.head = head(self.configs)
        self.seen = {config.name: set() for config in self.configs}

    def table(self, config):
        shape = config.num_embeddings, config.embedding_dim
        if self.pooling == "sequence":
            return nn.Embedding(*shape)
        mode = "mean" if self.pooling == "mean" else "sum"
        return nn.EmbeddingBag(*shape, mode=mode, padding_idx=config.padding_idx, include_last_offset=True)

    def look_up(self, config, bags):
        table, ids, lengths = self.tables[self.group][config.name], bags.values(), bags.lengths()
        real = ids != (-1 if config.padding_idx is None else config.padding_idx)
        self.seen[config.name].update(ids[real].tolist())
        if self.pooling == "sequence":
            return reduce_sequences(table(ids) * real[:, None], lengths)
        pooled = table(ids, bags.offsets(), bags.weights_or_none())
        if self.pooling == "weighted" and config.pooling.name == "MEAN":  # Which nn.EmbeddingBag lacks.
            counts = torch.zeros(len(lengths)).index_add(0, torch.repeat_interleave(lengths), real.float())
            return pooled / counts.clamp(min=1)[:, None]
        return pooled

    def forward(self, sparse, dense):
        vectors = [self.look_up(c, sparse[feature]) for c in self.configs for feature in c.feature_names]
        return self.head(torch.cat([dense, *vectors], 1))[:, 0]


def train(scenario, start):
    """What `product.train` must give, from the state dict `start`."""
    model = Reference(scenario)
    model.load_state_dict(start)
    tables = model.tables[model.group]
    sparse, dense = (
        OPTIMIZERS[scenario.rule](list(tables.parameters())),
        dense_optimizer(model.head.parameters()),
    )
    scores, weight_gradients, norms = [], [], []
    for number, batch in enumerate(scenario.batches(), 1):
        features, numbers, targets = collate(
            [s for samples in batch for s in samples], scenario.pooling == "weighted"
        )
        scores.append(model(features, numbers))
        (scores[-1] - targets).square().mean().backward()
        weight_gradients.append(gradients_by_feature(features))
        if number % scenario.accumulation:
            continue
        if scenario.max_norm is not None:
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), scenario.max_norm, scenario.norm_type))
        for name, table in tables.items():
            rows, weight = torch.tensor(sorted(model.seen[name]), dtype=torch.int64), table.weight
            model.seen[name].clear()
            if scenario.rule == "adam":  # SparseAdam moves the rows that were looked up, and only those.
                weight.grad = torch.sparse_coo_tensor(
                    rows[None], weight.grad[rows], weight.shape, check_invariants=True
                )
        sparse.step()
        dense.step()
        model.zero_grad()
    return {
        "weights": model.state_dict(),
        "state": {
            name: {k: v for k, v in sparse.state[t.weight].items() if k != "step"}
            for name, t in tables.items()
        },
        "momentum": [dense.state[p]["momentum_buffer"] for p in model.head.parameters()],
        "norms": norms,
        "scores": [score.detach() for score in scores],
        "weight_gradients": weight_gradients,
    }


def gradients_by_feature(features):
    weights = features.weights_or_none()
    if weights is None:
        return {}
    gradient = torch.zeros_like(weights) if weights.grad is None else weights.grad
    return dict(zip(features.keys(), gradient.split(features.length_per_key()), strict=True))
