"""A model's logits on batches, and their metrics over all ranks."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from forerec.data import Batch
from forerec.errors import InputError
from forerec.metrics import BinaryMetrics
from forerec.pipeline import prefetch
from forerec.training.job import Job

BATCH_SIZE = 4096

Scored = Iterator[tuple[Batch, Tensor]]  # Batches with their logits.


def labels_of(batch: Batch) -> Tensor:
    if batch.labels is None:
        raise InputError("these rows have no labels")
    return batch.labels


def measure(job: Job, model: nn.Module, batches: Iterable[Batch]) -> BinaryMetrics:
    """Of the rows of all ranks."""
    return metrics_of(job, by_model(model, batches))


def metrics_of(job: Job, scored: Scored) -> BinaryMetrics:
    """Summed by the job: `merged` needs a sharded model, and each rank may score with a whole export."""
    metrics = BinaryMetrics()
    for batch, logits in watched(job, scored):
        metrics.update(logits, labels_of(batch))
    return BinaryMetrics.from_state(job.sum(metrics.state()))


def watched(job: Job, scored: Scored) -> Scored:
    rows = 0
    for batch, logits in scored:
        rows += batch.total
        job.threads.adjust()
        job.watcher.advance("scoring rows", rows)
        yield batch, logits


@torch.no_grad()  # Also while batches are routed, which then prepares no gradients.
def by_model(model: nn.Module, batches: Iterable[Batch]) -> Scored:
    for batch in prefetch(model, batches):
        yield batch, model(batch.dense, batch.sparse)
