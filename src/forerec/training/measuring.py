"""A model's outputs on batches, and their metrics over all ranks."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from forerec.data import Batch
from forerec.errors import InputError
from forerec.pipeline import prefetch
from forerec.tasks import Metrics, Objective
from forerec.training.job import Job

BATCH_SIZE = 4096

Scored = Iterator[tuple[Batch, Tensor]]  # Batches with the model's outputs.


def labels_of(batch: Batch) -> Tensor:
    if batch.labels is None:
        raise InputError("these rows have no labels")
    return batch.labels


class Measures:
    """The metrics of each label, over the rows that have it and weigh something."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self._metrics = [objective.task.metrics() for _ in objective.labels]
        self._rows = torch.zeros(1 + len(objective.labels), dtype=torch.float64)  # All, then each label's.

    def update(self, batch: Batch, outputs: Tensor) -> None:
        shape = len(outputs), len(self._metrics)
        values, labels = self.objective.values(outputs).view(shape), labels_of(batch).cpu().view(shape)
        weights = None if batch.weights is None else batch.weights.cpu()
        known = ~labels.isnan() if weights is None else ~labels.isnan() & (weights[:, None] > 0)
        for metrics, own, truth, rows in zip(self._metrics, values.T, labels.T, known.T, strict=True):
            metrics.update(own[rows], truth[rows], None if weights is None else weights[rows])
        self._rows += torch.tensor([len(known), *known.sum(0)])

    def merge(self, job: Job) -> None:
        """Add the rows of the other ranks. The job sums, since each rank may score with a whole export."""
        if job.world_size > 1:
            self._rows = job.sum(self._rows)
            self._metrics = [each.from_state(job.sum(each.state())) for each in self._metrics]

    def by_label(self) -> dict[str, Metrics]:
        """Of the labels that some row had."""
        parts = zip(self.objective.labels, self._metrics, self._rows[1:], strict=True)
        return {label: metrics for label, metrics, rows in parts if rows}

    def result(self) -> dict[str, Any]:
        """Plain numbers, fit for JSON. One that the labels leave undefined is None."""
        objective, results = self.objective, {label: each.result() for label, each in self.by_label().items()}
        return {
            objective.named(key, label): results[label][key]
            if label in results
            else 0
            if key == "rows"
            else None
            for label in objective.labels
            for key in (*objective.task.figures, "rows")
        } | {"rows": int(self._rows[0])}

    def loss(self) -> float | None:
        """The sum of the labels' losses, each in the units of its output."""
        stretches = dict(zip(self.objective.labels, self.objective.stretches, strict=True))
        losses = [
            m.result()[self.objective.task.loss] / stretches[label] for label, m in self.by_label().items()
        ]
        return sum(losses) if losses else None


def measure(job: Job, model: nn.Module, objective: Objective, batches: Iterable[Batch]) -> Measures:
    """Of the rows of all ranks."""
    with evaluating(model):
        return measures_of(job, objective, by_model(model, objective, batches))


def measures_of(job: Job, objective: Objective, scored: Scored) -> Measures:
    measures = Measures(objective)
    for batch, outputs in watched(job, scored):
        measures.update(batch, outputs)
    measures.merge(job)
    return measures


def watched(job: Job, scored: Scored) -> Scored:
    rows = 0
    for batch, outputs in scored:
        rows += batch.total
        job.threads.adjust()
        job.watcher.advance("scoring rows", rows)
        yield batch, outputs


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Context manager that turns off dropout and the like, and then gives each module its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@torch.no_grad()  # Also while batches are routed, which then prepares no gradients.
def by_model(model: nn.Module, objective: Objective, batches: Iterable[Batch]) -> Scored:
    for batch in prefetch(model, batches):
        yield batch, objective.checked(model(batch.dense, batch.sparse), len(batch.dense))
