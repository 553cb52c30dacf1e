"""Metrics and scores of a model on batches, and of a finished run on files."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from forerec import checkpoint
from forerec.data import Batch, BatchStream, Encoder, ScoreWriter
from forerec.errors import InputError
from forerec.metrics import BinaryMetrics
from forerec.models.description import build_model
from forerec.pipeline import prefetch
from forerec.training.folder import RunFolder
from forerec.training.job import Job

BATCH_SIZE = 4096


def labels_of(batch: Batch) -> Tensor:
    if batch.labels is None:
        raise InputError("these rows have no labels")
    return batch.labels


def measure(job: Job, model: nn.Module, batches: Iterable[Batch]) -> BinaryMetrics:
    """Of the rows of all ranks."""
    metrics = BinaryMetrics()
    for batch, logits in _logits(job, model, batches):
        metrics.update(logits, labels_of(batch))
    return BinaryMetrics.from_state(job.sum(metrics.state()))


def evaluate(job: Job, run: Path, paths: Sequence[Path], skip_bad_rows: bool = False) -> dict[str, Any]:
    with _open(job, run, paths, True, skip_bad_rows) as (model, stream):
        return {**measure(job, model, stream).result(), "skipped": stream.skipped}


def predict(job: Job, run: Path, paths: Sequence[Path], out: Path, overwrite: bool = False) -> dict[str, Any]:
    """Write one probability for each row, in order. Rank 0 alone writes."""
    with contextlib.ExitStack() as stack:
        writers = []
        job.on_first(lambda: writers.append(stack.enter_context(ScoreWriter(out, overwrite=overwrite))))
        model, stream = stack.enter_context(_open(job, run, paths, False, False))
        for _, logits in _logits(job, model, stream):
            scores = job.gather(logits.sigmoid().cpu())
            if scores.isnan().any():
                raise InputError(f"the model in {run} gives scores that are not numbers; train it again")
            for writer in writers:
                writer.write(scores)
        return {"rows": stream.rows, "out": str(out)}


def _logits(job: Job, model: nn.Module, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Tensor]]:
    rows = 0
    for batch in prefetch(model, batches):
        with torch.no_grad():
            logits = model(batch.dense, batch.sparse)
        rows += batch.total
        job.watcher.advance("scoring rows", rows)
        yield batch, logits


@contextlib.contextmanager
def _open(
    job: Job, run: Path, paths: Sequence[Path], labels: bool, skip_bad_rows: bool
) -> Iterator[tuple[nn.Module, BatchStream]]:
    folder = RunFolder(run)
    with folder.reading_config() as config:
        module = build_model(config["description"])
    if not folder.model.exists():
        raise InputError(f"the run {run} has not finished; repeat its `forerec train` command with --resume")
    encoder = Encoder.load(folder.encoder)
    stream = BatchStream(
        encoder,
        paths,
        BATCH_SIZE,
        labels=labels,
        rank=job.rank,
        world_size=job.world_size,
        skip_bad_rows=skip_bad_rows,
    )
    with job.place(module, encoder, folder.path, BATCH_SIZE, None) as (model, _):
        checkpoint.load(folder.model, model)
        yield model.eval(), stream
