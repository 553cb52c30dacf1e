"""Metrics and scores of a run or an export on files."""

import contextlib
import functools
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from forerec import checkpoint
from forerec.data import Batch, BatchStream, Encoder, ScoreWriter
from forerec.data.names import listing
from forerec.data.permissions import withhold, withholding
from forerec.data.readers.files import list_files, signature
from forerec.data.readers.tally import describe_rows
from forerec.errors import InputError
from forerec.inference import Predictor
from forerec.inference.folder import check_free, is_export
from forerec.tables import data_types
from forerec.training.exporting import export_run, open_run
from forerec.training.folder import RunFolder
from forerec.training.job import Job
from forerec.training.measuring import BATCH_SIZE, Scored, by_model, metrics_of, watched
from forerec.training.outputs import check_outputs, permissions_to_withhold
from forerec.training.sampling import sample_batch

Scorer = Callable[[Iterable[Batch]], Scored]


@dataclass(frozen=True)
class Devices:
    """Where a predictor puts a model. With neither given, a run is scored on the job's ranks."""

    names: Sequence[str] = ()
    plan: Path | None = None


def evaluate(
    job: Job,
    model: Path,
    paths: Sequence[Path],
    skip_bad_rows: bool = False,
    devices: Devices | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    with _open(job, model, devices) as (encoder, score):
        stream = _stream(job, encoder, paths, encoding, labels=True, skip_bad_rows=skip_bad_rows)
        _name_training_files(job, model, paths)
        result = metrics_of(job, score(stream)).result()
        _account(job, stream)
        return {**result, "skipped": stream.skipped}


def _account(job: Job, stream: BatchStream) -> None:
    """Say what became of the rows of a finished pass, and which columns the model no longer knows."""
    job.watcher.say(describe_rows(stream.rows, stream.tally.left_out))
    for warning in stream.drift.warnings():
        job.watcher.say(f"warning: {warning}")


def _name_training_files(job: Job, model: Path, paths: Sequence[Path]) -> None:
    """Training cannot know which of a folder's files were meant for a test, so evaluation tells."""
    if is_export(model):
        return
    with RunFolder(model).reading_config() as config:
        trained_on = set(config.get("trained_on", ()))
    if seen := [str(file.path) for file in list_files(paths) if signature(file.path) in trained_on]:
        job.watcher.say(f"warning: the run was trained on {listing(seen)}, so these figures flatter it")


def predict(
    job: Job,
    model: Path,
    paths: Sequence[Path],
    out: Path,
    overwrite: bool = False,
    devices: Devices | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
) -> dict[str, Any]:
    """Write a probability for each row, in order. A skipped row's is empty. Rank 0 alone writes."""
    with contextlib.ExitStack() as stack:
        writers = []

        def begin() -> None:
            withheld = _check_output(out, model, paths, devices.plan if devices else None)
            writers.append(stack.enter_context(ScoreWriter(out, overwrite=overwrite, withheld=withheld)))

        job.on_first(begin)
        encoder, score = stack.enter_context(_open(job, model, devices))
        stream = _stream(job, encoder, paths, encoding, labels=False, skip_bad_rows=skip_bad_rows)
        for _, logits in watched(job, score(stream)):
            scores = job.gather(logits.sigmoid().cpu())
            if scores.isnan().any():
                raise InputError(f"the model in {model} gives scores that are not numbers; train it again")
            for writer in writers:
                writer.write(scores, stream.tally.gaps)
        for writer in writers:
            writer.write(torch.empty(0), stream.tally.gaps)  # The rows left out after the last score.
        _account(job, stream)
        return {"rows": stream.rows, "skipped": stream.skipped, "out": str(out)}


def export(
    job: Job,
    run: Path,
    out: Path,
    precision: str,
    paths: Sequence[Path],
    skip_bad_rows: bool = False,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Export a run, and measure what that cost: on the rows given or else, if it quantises, on made-up rows.

    Rows that cannot be read stop it before anything is written.
    """
    withheld = _check_output(out, run, paths)
    check_free(out)
    data_types(
        open_run(RunFolder(run))[0], precision
    )  # A wrong run or precision is named before any scoring.
    measure = functools.partial(_measure, job, paths, skip_bad_rows, encoding)
    before = measure(run) if paths or precision != "fp32" else None
    job.watcher.advance("exporting", 0)
    with withholding(withheld):
        result = export_run(run, out, precision)
    withhold(out, withheld)
    if before is None:
        return result
    after = measure(out)
    change = (after.scores - before.scores).abs()
    result |= {
        "measured_on": f"{len(change):,} {'given' if paths else 'made-up'} rows",
        "mean_score_change": float(change.mean()),
        "max_score_change": float(change.max()),
    }
    if paths:
        loss = None if before.auc is None or after.auc is None else before.auc - after.auc
        result |= {"auc_fp32": before.auc, "auc": after.auc, "auc_loss": loss, "skipped": before.skipped}
    return result


@dataclass(frozen=True)
class _Measured:
    scores: Tensor  # float32 [rows]
    auc: float | None = None
    skipped: int = 0


def _measure(
    job: Job, paths: Sequence[Path], skip_bad_rows: bool, encoding: str | None, model: Path
) -> _Measured:
    scores = []

    def keeping(scored: Scored) -> Scored:
        for batch, logits in scored:
            scores.append(logits.sigmoid())
            yield batch, logits

    with _open(job, model, None) as (encoder, score):
        if not paths:
            ((_, logits),) = score([sample_batch(encoder, BATCH_SIZE)])
            return _Measured(logits.sigmoid())
        stream = _stream(job, encoder, paths, encoding, labels=True, skip_bad_rows=skip_bad_rows)
        auc = metrics_of(job, keeping(score(stream))).result()["auc"]
        if not is_export(model):  # The export is then measured on the same rows.
            _account(job, stream)
        return _Measured(torch.cat(scores), auc, stream.skipped)


def _check_output(out: Path, model: Path, paths: Sequence[Path], plan: Path | None = None) -> int:
    """Refuse an output that overlaps an input. Returns the permission bits that the output must lack."""
    run = RunFolder(model)
    exported = is_export(model)
    check_outputs("--out", [out], paths, [*([model] if exported else run.parts), plan])
    return permissions_to_withhold(out, paths, [model] if exported else [run.encoder, run.model])


def _stream(
    job: Job,
    encoder: Encoder,
    paths: Sequence[Path],
    encoding: str | None,
    labels: bool,
    skip_bad_rows: bool = False,
) -> BatchStream:
    return BatchStream(
        encoder,
        paths,
        BATCH_SIZE,
        labels=labels,
        rank=job.rank,
        world_size=job.world_size,
        skip_bad_rows=skip_bad_rows,
        encoding=encoding,
    )


def _by_predictor(
    job: Job, predictor: Predictor, pool: ThreadPoolExecutor, batches: Iterable[Batch]
) -> Scored:
    """In order, with a batch on each device while the next is read."""

    def score(batch: Batch) -> tuple[Batch, Tensor]:
        job.threads.adjust()
        return batch, predictor.logits(batch)

    running: deque[Future[tuple[Batch, Tensor]]] = deque()
    for batch in batches:
        running.append(pool.submit(score, batch))
        if len(running) > len(predictor.devices):
            yield running.popleft().result()
    yield from (each.result() for each in running)


@contextlib.contextmanager
def _open(job: Job, path: Path, devices: Devices | None) -> Iterator[tuple[Encoder, Scorer]]:
    folder = RunFolder(path)
    if not (is_export(path) or folder.config.exists()):
        raise InputError(
            f"{path} is not a run or an export: give a folder that `forerec train` or `forerec export` wrote"
        )
    if is_export(path) or (devices or Devices()) != Devices():
        with (
            _predictor(job, path, devices or Devices()) as predictor,
            ThreadPoolExecutor(len(predictor.devices)) as pool,
        ):
            yield predictor.encoder, functools.partial(_by_predictor, job, predictor, pool)
        return
    module, _, encoder = open_run(folder)
    with job.place(module, encoder, folder.path, BATCH_SIZE, None) as (model, _):
        checkpoint.load(folder.model, model)
        yield encoder, functools.partial(by_model, model.eval())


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
