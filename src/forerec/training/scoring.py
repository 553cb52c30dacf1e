"""Metrics and scores of a run or an export on files."""

import contextlib
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from forerec import checkpoint
from forerec.data import Batch, BatchStream, Encoder, ScoreWriter
from forerec.errors import InputError
from forerec.inference import Predictor
from forerec.inference.folder import check_free, is_export
from forerec.training.exporting import export_run, open_run
from forerec.training.folder import RunFolder
from forerec.training.job import Job
from forerec.training.measuring import BATCH_SIZE, Scored, by_model, metrics_of, watched


@dataclass(frozen=True)
class Devices:
    """Where a predictor puts a model. With neither given, a run is scored on the job's ranks."""

    names: Sequence[str] = ()
    plan: Path | None = None


def evaluate(
    job: Job, model: Path, paths: Sequence[Path], skip_bad_rows: bool = False, devices: Devices | None = None
) -> dict[str, Any]:
    with _open(job, model, devices, paths, True, skip_bad_rows) as (scored, stream):
        return {**metrics_of(job, scored).result(), "skipped": stream.skipped}


def predict(
    job: Job,
    model: Path,
    paths: Sequence[Path],
    out: Path,
    overwrite: bool = False,
    devices: Devices | None = None,
) -> dict[str, Any]:
    """Write one probability for each row, in order. Rank 0 alone writes."""
    with contextlib.ExitStack() as stack:
        writers = []
        job.on_first(lambda: writers.append(stack.enter_context(ScoreWriter(out, overwrite=overwrite))))
        scored, stream = stack.enter_context(_open(job, model, devices, paths, False, False))
        for _, logits in watched(job, scored):
            scores = job.gather(logits.sigmoid().cpu())
            if scores.isnan().any():
                raise InputError(f"the model in {model} gives scores that are not numbers; train it again")
            for writer in writers:
                writer.write(scores)
        return {"rows": stream.rows, "out": str(out)}


def export(
    job: Job, run: Path, out: Path, precision: str, paths: Sequence[Path], skip_bad_rows: bool = False
) -> dict[str, Any]:
    """Export a run and, given rows, measure what that cost. Rows that cannot be read stop it beforehand."""
    check_free(out)
    before = evaluate(job, run, paths, skip_bad_rows) if paths else None
    job.watcher.advance("exporting", 0)
    result = export_run(run, out, precision)
    if before is not None:
        auc = evaluate(job, out, paths, skip_bad_rows)["auc"]
        loss = None if auc is None else before["auc"] - auc
        result |= {"auc_fp32": before["auc"], "auc": auc, "auc_loss": loss, "skipped": before["skipped"]}
    return result


def _by_predictor(predictor: Predictor, batches: Iterable[Batch], pool: ThreadPoolExecutor) -> Scored:
    """In order, with a batch on each device while the next is read."""

    def score(batch: Batch) -> tuple[Batch, Tensor]:
        return batch, predictor.logits(batch)

    running: deque[Future[tuple[Batch, Tensor]]] = deque()
    for batch in batches:
        running.append(pool.submit(score, batch))
        if len(running) > len(predictor.devices):
            yield running.popleft().result()
    yield from (each.result() for each in running)


@contextlib.contextmanager
def _open(
    job: Job, path: Path, devices: Devices | None, paths: Sequence[Path], labels: bool, skip_bad_rows: bool
) -> Iterator[tuple[Scored, BatchStream]]:
    def stream_of(encoder: Encoder) -> BatchStream:
        share = {"rank": job.rank, "world_size": job.world_size}
        return BatchStream(encoder, paths, BATCH_SIZE, labels=labels, skip_bad_rows=skip_bad_rows, **share)

    folder = RunFolder(path)
    if not (is_export(path) or folder.config.exists()):
        raise InputError(
            f"{path} is not a run or an export: give a folder that `forerec train` or `forerec export` wrote"
        )
    if is_export(path) or (devices or Devices()) != Devices():
        with _predictor(job, path, devices or Devices()) as predictor:
            stream = stream_of(predictor.encoder)
            with ThreadPoolExecutor(len(predictor.devices)) as pool:
                yield _by_predictor(predictor, stream, pool), stream
        return
    module, _, encoder = open_run(folder)
    stream = stream_of(encoder)
    with job.place(module, encoder, folder.path, BATCH_SIZE, None) as (model, _):
        checkpoint.load(folder.model, model)
        yield by_model(model.eval(), stream), stream


@contextlib.contextmanager
def _predictor(job: Job, path: Path, devices: Devices) -> Iterator[Predictor]:
    """A run is first exported, without loss, to a temporary folder."""
    if job.world_size > 1 and devices != Devices():
        raise InputError("--devices and --plan are for one process: leave out either them or --ranks")
    if devices.names and job.device.type != "cpu":
        raise InputError("--devices takes the place of --device: give only one of them")
    with contextlib.ExitStack() as stack:
        if not is_export(path):
            run, path = (
                path,
                Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="forerec-")), "model"),
            )
            export_run(run, path, "fp32")
        yield Predictor.load(path, devices.names or [job.device], devices.plan)
