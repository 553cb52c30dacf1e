"""A run from its data files to its finished folder."""

import contextlib
import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from forerec import checkpoint
from forerec.checkpoint.folder import sync
from forerec.data import Prepared, fingerprint, prepare
from forerec.data.names import listing
from forerec.data.permissions import withhold, withholding
from forerec.data.readers.files import list_files, separate_files, signature
from forerec.data.readers.tally import describe_rows
from forerec.errors import InputError, writing
from forerec.metrics import BinaryMetrics
from forerec.models.description import build_model
from forerec.planner import Plan
from forerec.training.folder import RunFolder
from forerec.training.job import Job
from forerec.training.outputs import check_outputs, permissions_to_withhold
from forerec.training.recipe import Recipe, choose_recipe
from forerec.training.report import write_report
from forerec.training.settings import Settings
from forerec.training.stopping import handling_signals
from forerec.training.traces import check_trace, trace_of_rank
from forerec.training.trainer import Trainer, describe
from forerec.version import VERSION


def train(
    job: Job,
    out: Path,
    paths: Sequence[Path],
    settings: Settings,
    *,
    valid: Sequence[Path] = (),
    checkpoint_every: int | None = None,
    resume: bool = False,
    trace: Path | None = None,
    config_file: Path | None = None,
) -> dict[str, Any]:
    """Train into the folder `out`, which all ranks share. Only rank 0 reads `paths` and `valid`.

    Returns the run's metrics. A signal to stop during the steps saves a checkpoint and raises `Stopped`.
    `config_file` is where the settings came from, which no output may replace.
    """
    folder, data = RunFolder(out), [*paths, *valid]
    traces = [trace_of_rank(trace, rank) for rank in range(job.world_size)] if trace else []

    def check() -> int:
        check_outputs("--out", folder.parts, data, [config_file])
        check_outputs("--trace", traces, data, [config_file])
        for file in traces:
            check_trace(file, folder)
        return permissions_to_withhold(out, data, [folder.encoder])

    withheld = job.on_first(check)
    with withholding(withheld), contextlib.ExitStack() as stack:

        def begin() -> bool:
            stack.enter_context(folder.claim(resume))
            withhold(out, withheld)
            finished = folder.model.exists()
            if finished or folder.checkpoint.exists():
                _check_unchanged(folder, paths, valid, settings)
            else:
                folder.clear()
                _create(job, folder, paths, valid, settings)
            return finished

        if job.on_first(begin):
            job.watcher.say(f"the run {out} has already finished")
        else:
            if trace:
                trace = traces[job.rank]
                _make_trace(trace, job.on_first(lambda: permissions_to_withhold(traces[0], data)))
            _fit(job, folder, checkpoint_every, trace)
        job.sum(torch.zeros(1))  # Waits until every rank has let go of its files in the work folder.
        job.on_first(folder.clear_work)
        return job.on_first(lambda: _metrics(folder))


def _make_trace(file: Path, withheld: int) -> None:
    """The pipeline writes into this file, and leaves its mode as it is."""
    with writing(f"the trace {file}"):
        file.touch(0o666 & ~withheld)
        withhold(file, withheld)


def _metrics(folder: RunFolder) -> dict[str, Any]:
    with folder.reading(folder.metrics) as metrics:
        return metrics | {"valid": metrics["valid"] and {**metrics["valid"]}}


def _check_unchanged(
    folder: RunFolder, paths: Sequence[Path], valid: Sequence[Path], settings: Settings
) -> None:
    with folder.reading_config() as config:
        changes = settings.differences(config["asked"])
        if fingerprint(paths, valid) != config["fingerprint"]:
            before = ", ".join(config["files"]["train"] + config["files"]["valid"])
            changes.append(f"the data differ from what {before} held when the run began")
    if changes:
        raise InputError(
            f"cannot resume {folder.path}: {'; '.join(changes)}. Repeat its command, or choose another --out"
        )


def _create(
    job: Job, folder: RunFolder, paths: Sequence[Path], valid: Sequence[Path], settings: Settings
) -> None:
    folder.work.mkdir(exist_ok=True)
    files, _ = separate_files(paths, valid)
    if repeats := len(list_files(paths)) - len(files):
        job.watcher.say(
            f"files left out of training, as they are validation files or came twice: {repeats:,}"
        )
    prepared = prepare(paths, folder.rows, settings.data, valid=valid, progress=job.watcher.advance)
    encoder = prepared.encoder
    roles = [column.describe() for column in encoder.columns]
    widths = {key: max(len(line[key]) for line in roles) for key in ("name", "role")}
    for line in roles:
        job.watcher.say(
            f"{line['name']:<{widths['name']}}  {line['role']:<{widths['role']}}  {line['reason']}"
        )
    job.watcher.say(describe_rows(prepared.train.rows + prepared.valid.rows, prepared.left_out))
    rows = {"train": prepared.train.rows, "valid": prepared.valid.rows, "skipped": prepared.skipped}
    job.watcher.say("{train:,} rows to train on, {valid:,} to validate, {skipped:,} skipped".format(**rows))
    _refuse_leaks(prepared)
    if not encoder.features:
        raise InputError("the log has no sparse feature; name a column with --sparse")
    recipe = choose_recipe(settings.train, prepared, settings.model, held_out=not valid)
    description = {
        "architecture": dataclasses.asdict(settings.model),
        "dense_features": encoder.dense_width,
        "features": [{"name": f.name, "rows": f.rows, "is_list": f.is_list} for f in encoder.features],
    }
    build_model(description)  # So that a model that does not suit the log leaves no run behind.
    config = {
        "forerec": VERSION,
        "files": {"train": [str(path) for path in paths], "valid": [str(path) for path in valid]},
        "fingerprint": prepared.fingerprint,
        "trained_on": [signature(file.path) for file in files],
        "rows": rows,
        "asked": settings.sections(),
        "settings": settings.sections() | {"train": dataclasses.asdict(recipe)},
        "description": description,
    }
    encoder.save(folder.encoder)
    with writing(folder.path):  # A checkpoint is of no use if a power cut takes the rows that it belongs to.
        for part in (folder.rows, folder.encoder):
            for path in (*part.rglob("*"), part, part.parent):
                sync(path)
    folder.write(folder.config, config)


def _refuse_leaks(prepared: Prepared) -> None:
    if leaks := [column for column in prepared.encoder.columns if column.name in prepared.leaks]:
        names = [column.name for column in leaks]
        keep = " ".join(f"--{'dense' if c.role == 'time' else c.role} {shlex.quote(c.name)}" for c in leaks)
        raise InputError(
            f"the label is given away by {listing(names)}: one such column alone tells it in nearly every "
            "row, as a value that is recorded after the event does. Leave it out with "
            f"--ignore {shlex.quote(','.join(names))} or, if it is known when scoring, keep it with {keep}"
        )


def _fit(job: Job, folder: RunFolder, checkpoint_every: int | None, trace: Path | None) -> None:
    with folder.reading_config() as config:
        recipe = Recipe(**config["settings"]["train"])
        torch.manual_seed(config["settings"]["data"]["seed"])  # The tables draw their seeds from it.
        module = build_model(config["description"])
    prepared = Prepared.open(folder.rows)
    with job.place(module, prepared.encoder, folder.work, recipe.batch_size, "rowwise_adagrad") as (
        model,
        plan,
    ):
        trainer = Trainer(job, folder, model, prepared, recipe, checkpoint_every, trace)
        progress = trainer.progress
        with handling_signals(trainer.stop), trainer.pipeline:
            if progress.valid is None:
                metrics = trainer.search()
                progress.valid = dict(metrics.result()) if metrics else {}
                job.on_first(lambda: _report(trainer, config, plan, metrics))
            job.watcher.say(f"keeping: {describe(progress.best)}")
            if recipe.refit:
                trainer.refit(progress.best)
            results = {
                "valid": progress.valid or None,
                "best": progress.best,
                "refit": recipe.refit,
                "rows": config["rows"],
                "steps": progress.steps,
                "seconds": round(trainer.seconds, 3),
                "history": progress.history,
            }
            job.on_first(lambda: folder.write(folder.metrics, results))
            if recipe.refit:
                checkpoint.save(folder.model, model)
            else:
                job.on_first(lambda: str(folder.best.rename(folder.model)))


def _report(trainer: Trainer, config: dict[str, Any], plan: Plan, metrics: BinaryMetrics | None) -> None:
    progress, stats = trainer.progress, trainer.pipeline.stats
    moved = ("batches", "hit_rate", "bytes_read", "bytes_written", "bytes_sent")
    trial = progress.best["trial"]
    write_report(
        trainer.folder.report,
        config={key: config[key] for key in ("forerec", "files", "rows")} | config["settings"],
        history=[record for record in progress.history if record["trial"] == trial or not record["step"]],
        metrics=metrics,
        tables={
            "Columns": [column.describe() for column in trainer.prepared.encoder.columns],
            "Evaluations": [
                record | {"kept": "yes" * (record == progress.best)} for record in progress.history
            ],
            "Tables": plan.table_rows(),
            "Pipeline of rank 0": [{key: getattr(stats, key) for key in moved}],
            "Its stages": [{"stage": name, **dataclasses.asdict(s)} for name, s in stats.stages.items()],
        },
    )
