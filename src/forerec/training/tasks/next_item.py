"""Training a sequence model to foretell each user's next item, and ranking all items to measure it."""

import math
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn

from forerec import optim
from forerec.data import Batch, Encoder, Prepared
from forerec.data.events.histories import Histories
from forerec.data.readers.cells import IdLists
from forerec.errors import InputError
from forerec.inference.recommending import barred_of, best_items
from forerec.metrics.common import Curve
from forerec.metrics.retrieval import RetrievalMetrics
from forerec.models.description import Architecture
from forerec.models.sasrec import SASRec
from forerec.tables import dense_parameters, unwrap
from forerec.training.loop.learner import DENSE_EPS, UNIT, Adam, Learner
from forerec.training.measuring import Measures, by_model, evaluating, measures_of
from forerec.training.recipe.choice import Recipe, onward_rate
from forerec.training.records import Config, Origin
from forerec.training.site import Site

K = 10
DEPTH = 100  # The model is chosen by the NDCG of lists this long, which is less noisy than that at K.
BUDGET_TARGETS, MOST_EPOCHS, BLIND_EPOCHS, ONWARD_EPOCHS = 12_000_000, 30, 15, 10
TABLE_LR = 0.004


class NextItemMeasures:
    """The metrics of the model's lists, beside those of the most popular items."""

    def __init__(self, encoder: Encoder, model: nn.Module, k: int, depth: int, repeat: bool = False) -> None:
        self._catalogue, self._model, self._repeat = encoder.catalogue, model, repeat
        self._depth = min(depth, len(self._catalogue))
        self._own, self._popular = (RetrievalMetrics(len(self._catalogue), k, self._depth) for _ in range(2))

    def update(self, batch: Batch, outputs: Tensor) -> None:
        catalogue, histories = self._catalogue, cast(Histories, batch)
        wanted = cast(IdLists, histories.wanted)
        lists = best_items(self._model, catalogue, histories, outputs, self._depth, self._repeat)[0]
        self._own.update(lists, *wanted)
        self._popular.update(catalogue.most_popular(barred_of(histories, self._repeat), self._depth), *wanted)

    def merge(self, site: Site) -> None:
        for metrics in (self._own, self._popular):
            metrics.state().copy_(site.sum(metrics.state()))

    def by_label(self) -> dict[str, "NextItemMeasures"]:
        return {self._catalogue.log.item: self}

    def result(self) -> dict[str, Any]:
        if not self._own.users:
            raise InputError(
                "no user has two events, so none can be held out. Give earlier ones with --history"
            )
        popular = {f"popular_{name}": value for name, value in self._popular.result().items()}
        return self._own.result() | popular | {"rows": self._own.users}

    def loss(self) -> float:
        return -self._own.deep_ndcg()

    def curves(self) -> list[Curve]:
        points = [
            (0.0, 0.0),
            *zip(*(each.hit_rates().tolist() for each in (self._popular, self._own)), strict=True),
        ]
        name = f"lists of 1 to {self._depth} items"
        return [
            Curve("Hit rate", "of the most popular items", "of the model", name, "no better", points, False)
        ]


class NextItemLearner(Learner):
    """A penalty is the item rows' weight decay."""

    rule = "adam"

    def __init__(self, model: nn.Module, config: Config, recipe: Recipe, prepared: Prepared) -> None:
        super().__init__(model, config, recipe, prepared)
        self._module = cast(SASRec, unwrap(model))
        self._module.dropout = recipe.dropout or 0.0
        self._tables = optim.Adam(
            model, eps=DENSE_EPS if recipe.table_eps is None else recipe.table_eps / UNIT
        )
        self._dense = Adam(dense_parameters(model), eps=DENSE_EPS, fused=True)
        self.optimizers = [self._tables, self._dense]

    @staticmethod
    def defaults(prepared: Prepared, model: Architecture, origin: Origin | None) -> dict[str, Any]:
        """The fewer events an item has, the more dropout keeps the model from learning them by heart."""
        targets, events = prepared.train.rows, prepared.encoder.catalogue.events
        most = ONWARD_EPOCHS if origin else MOST_EPOCHS if prepared.valid.rows else BLIND_EPOCHS
        return {
            "epochs": min(max(round(BUDGET_TARGETS / targets), 1), most),
            "batch_size": min(max(targets // 64, 64), 1024),
            "patience": 5,
            "table_lr": TABLE_LR,
            "dropout": round(min(max(0.45 - 0.1 * math.log(events.mean() / 10), 0.1), 0.5), 2),
            "rate": onward_rate(prepared, origin),
        }

    def start(self, seed: int) -> None:
        torch.manual_seed(seed)
        for layer in self._module.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()

    def set_pace(self, rate: float, penalty: float) -> None:
        recipe = self.recipe
        for group in self._tables.param_groups:
            group["lr"], group["weight_decay"] = rate * recipe.rate * (recipe.table_lr or 0.0), penalty
        self._dense.param_groups[0]["lr"] = rate * recipe.rate * recipe.dense_lr

    def step(self, batch: Batch) -> Tensor:
        with torch.autocast(batch.dense.device.type, torch.bfloat16, self.recipe.bf16, cache_enabled=False):
            losses = self.model(batch.dense, batch.sparse, cast(Histories, batch).draws)
        self.descend(losses)
        return torch.stack([losses.detach().sum(), losses.new_tensor(len(losses))])

    def measure(self, site: Site, batches: Iterable[Batch]) -> Measures:
        encoder = self.prepared.encoder
        with evaluating(self.model):
            scored = by_model(self.model, encoder.objective, batches)
            return measures_of(site, NextItemMeasures(encoder, self.model, K, DEPTH), scored)
