"""Metrics and scores of a run or an export on files."""

import contextlib
import functools
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from forerec import checkpoint
from forerec.data import Batch, BatchStream, Encoder, ScoreWriter
from forerec.data.names import fold, listing
from forerec.data.permissions import withhold, withholding
from forerec.data.readers.cells import read_cells
from forerec.data.readers.files import list_files, signature
from forerec.data.readers.parsing import MISSING_KEY
from forerec.data.readers.tally import describe_rows
from forerec.errors import InputError
from forerec.inference import Predictor
from forerec.inference.folder import check_free, is_export
from forerec.metrics.grouped import grouped_auc
from forerec.models.description import OwnModel
from forerec.tables import data_types
from forerec.training.exporting import export_run, open_run
from forerec.training.folder import RunFolder
from forerec.training.job import Job
from forerec.training.measuring import BATCH_SIZE, Scored, by_model, labels_of, measures_of, watched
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
    group: str | None = None,
    custom: OwnModel = None,
) -> dict[str, Any]:
    """The task's metrics of each label. With a `group`, rank 0 keeps every row's score to add `gauc`."""
    with _open(job, model, devices, custom) as (encoder, score):
        objective, carried = encoder.objective, [] if group is None else [group]
        if carried and objective.task.labels != "classes":
            raise InputError("--group gives the AUC within groups, which needs a binary label")
        stream = _stream(job, encoder, paths, encoding, True, skip_bad_rows, carried)
        _name_training_files(job, model, paths)
        if encoder.weight is not None and not stream.weighted:
            job.watcher.say(f"the rows have no column {encoder.weight!r}, so each weighs 1")
        groups = _Groups(job, stream)
        scored = groups.keeping(score(stream)) if carried else score(stream)
        result = measures_of(job, objective, scored).result()
        if carried:
            names = [objective.named("gauc", label) for label in objective.labels]
            result |= zip(names, job.on_first(groups.aucs), strict=True)
        _account(job, stream)
        return {**result, "skipped": stream.skipped}


class _Groups:
    """Gathers on rank 0 each row's group, which is the stream's carried column, and its scores and truth."""

    def __init__(self, job: Job, stream: BatchStream) -> None:
        self._job, self._stream = job, stream
        self._keys: list[np.ndarray] = []
        self._rows: list[Tensor] = []  # [rows, the weight + outputs + labels]

    def keeping(self, scored: Scored) -> Scored:
        for batch, outputs in scored:
            weights = torch.ones(len(outputs)) if batch.weights is None else batch.weights
            columns = [each.cpu().float() for each in (weights, outputs, labels_of(batch))]
            self._rows.append(self._job.gather(torch.column_stack(columns)))
            parts = self._stream.take(batch.total)
            self._keys += [_group_keys(part) for part in parts]
            yield batch, outputs

    def aucs(self) -> list[float | None]:
        """Of each label. A row without a group is in none."""
        keys, (weights, *columns) = np.concatenate(self._keys), torch.cat(self._rows).numpy().T
        aucs = []
        for outputs, labels in zip(columns[: len(columns) // 2], columns[len(columns) // 2 :], strict=True):
            known = (keys != MISSING_KEY) & ~np.isnan(labels)
            aucs.append(grouped_auc(keys[known], outputs[known], labels[known], weights[known]))
        return aucs


def _group_keys(part: pa.RecordBatch) -> np.ndarray:
    with contextlib.suppress(pa.ArrowException):
        if (cells := read_cells(part[0])).offsets is None:
            return cells.keys
    raise InputError(f"--group needs one id in each row, and {part.schema.names[0]!r} is {part[0].type}")


def _account(job: Job, stream: BatchStream) -> None:
    """Say what became of the rows of a finished pass, and which columns the model no longer knows."""
    job.watcher.say(describe_rows(stream.rows, stream.tally.left_out))
    for warning in stream.drift.warnings():
        job.watcher.say(f"warning: {warning}")


def _name_training_files(job: Job, model: Path, paths: Sequence[Path]) -> None:
    """Training cannot know which of a folder's files were meant for a test, so evaluation tells."""
    if is_export(model):
        return
    trained_on = set(RunFolder(model).read_config().trained_on)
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
    keep: Sequence[str] = (),
    custom: OwnModel = None,
) -> dict[str, Any]:
    """Write the columns `keep` and the scores of each row, in order. Rank 0 alone writes."""

    def check() -> int:
        withheld = _check_output(out, model, paths, devices.plan if devices else None)
        ScoreWriter(out, overwrite=overwrite)  # It refuses a wrong or taken name.
        return withheld

    withheld = job.on_first(check)
    with contextlib.ExitStack() as stack:
        encoder, score = stack.enter_context(_open(job, model, devices, custom))
        objective, keep = encoder.objective, list(dict.fromkeys(keep))
        if taken := [name for name in keep if fold(name) in map(fold, objective.outputs)]:
            raise InputError(f"--keep cannot take {taken[0]!r}, since the scores get that name")
        stream = _stream(job, encoder, paths, encoding, False, skip_bad_rows, keep)
        writer = None
        for batch, outputs in watched(job, score(stream)):
            scores, kept = job.gather(objective.scores(outputs)), stream.take(batch.total)
            if scores.isnan().any():
                raise InputError(f"the model in {model} gives scores that are not numbers; train it again")
            if job.rank == 0:
                if writer is None:  # The first rows tell the kept columns' types.
                    fields = list(kept[0].schema) if kept else []
                    writer = ScoreWriter(
                        out, objective.outputs, fields, overwrite=overwrite, withheld=withheld
                    )
                    stack.enter_context(writer)
                writer.write(scores, stream.tally.gaps, kept)
        if writer is not None:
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
    custom: OwnModel = None,
) -> dict[str, Any]:
    """Export a run, and measure what that cost: on the rows given or else, if it quantises, on made-up rows.

    Rows that cannot be read stop it before anything is written.
    """
    withheld = _check_output(out, run, paths)
    check_free(out)
    # A wrong run or precision is named before any scoring.
    data_types(open_run(RunFolder(run), custom)[0], precision)
    measure = functools.partial(_measure, job, paths, skip_bad_rows, encoding, custom)
    before = measure(run) if paths or precision != "fp32" else None
    job.watcher.advance("exporting", 0)
    with withholding(withheld):
        result = export_run(run, out, precision, model=custom)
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
    for name, exact in before.headlines.items():
        now = after.headlines[name]
        loss = None if exact is None or now is None else (exact - now) * before.sign
        result |= {f"{name}_fp32": exact, name: now, f"{name}_loss": loss}
    return result | ({"skipped": before.skipped} if paths else {})


@dataclass(frozen=True)
class _Measured:
    scores: Tensor
    headlines: dict[str, float | None] = field(default_factory=dict)  # Each label's, such as its AUC.
    sign: int = 1  # 1 if a higher headline is better, and else -1.
    skipped: int = 0


def _measure(
    job: Job, paths: Sequence[Path], skip_bad_rows: bool, encoding: str | None, custom: OwnModel, model: Path
) -> _Measured:
    scores = []

    def keeping(scored: Scored) -> Scored:
        for batch, outputs in scored:
            scores.append(objective.scores(outputs))
            yield batch, outputs

    with _open(job, model, None, custom) as (encoder, score):
        objective, task = encoder.objective, encoder.objective.task
        if not paths:
            ((_, outputs),) = score([sample_batch(encoder, BATCH_SIZE)])
            return _Measured(objective.scores(outputs))
        stream = _stream(job, encoder, paths, encoding, labels=True, skip_bad_rows=skip_bad_rows)
        result = measures_of(job, objective, keeping(score(stream))).result()
        if not is_export(model):  # The export is then measured on the same rows.
            _account(job, stream)
        names = [objective.named(task.headline, label) for label in objective.labels]
        sign = 1 if task.headline_rises else -1
        return _Measured(torch.cat(scores), {name: result[name] for name in names}, sign, stream.skipped)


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
    carried: Sequence[str] = (),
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
        carried=carried,
    )


def _by_predictor(
    job: Job, predictor: Predictor, pool: ThreadPoolExecutor, batches: Iterable[Batch]
) -> Scored:
    """In order, with a batch on each device while the next is read."""

    def score(batch: Batch) -> tuple[Batch, Tensor]:
        job.threads.adjust()
        return batch, predictor.encoder.objective.checked(predictor.logits(batch), len(batch.dense))

    running: deque[Future[tuple[Batch, Tensor]]] = deque()
    for batch in batches:
        running.append(pool.submit(score, batch))
        if len(running) > len(predictor.devices):
            yield running.popleft().result()
    yield from (each.result() for each in running)


@contextlib.contextmanager
def _open(
    job: Job, path: Path, devices: Devices | None, custom: OwnModel
) -> Iterator[tuple[Encoder, Scorer]]:
    folder = RunFolder(path)
    if not (is_export(path) or folder.config.exists()):
        raise InputError(
            f"{path} is not a run or an export: give a folder that `forerec train` or `forerec export` wrote"
        )
    if is_export(path) or (devices or Devices()) != Devices():
        with (
            _predictor(job, path, devices or Devices(), custom) as predictor,
            ThreadPoolExecutor(len(predictor.devices)) as pool,
        ):
            yield predictor.encoder, functools.partial(_by_predictor, job, predictor, pool)
        return
    module, _, encoder = open_run(folder, custom)
    with job.place(module, encoder, folder.path, BATCH_SIZE, None) as (model, _):
        checkpoint.load(folder.model, model)
        yield encoder, functools.partial(by_model, model.eval(), encoder.objective)


@contextlib.contextmanager
def _predictor(job: Job, path: Path, devices: Devices, custom: OwnModel) -> Iterator[Predictor]:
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
            export_run(run, path, "fp32", model=custom)
        yield Predictor.load(path, devices.names or [job.device], devices.plan, model=custom)
