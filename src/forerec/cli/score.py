"""`forerec evaluate` and `forerec predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from forerec.cli import options
from forerec.cli.launch import run_job

Model = Annotated[Path, Argument(help="A finished run, or an export.", show_default=False)]
Devices = Annotated[
    str | None,
    Option(metavar="LIST", help="Devices of this one process, such as cuda:0,cuda:1 or cpu,cpu."),
]
PlanFile = Annotated[Path | None, Option(metavar="FILE", help="A saved plan for --devices, as JSON.")]


def evaluate(
    context: Context,
    model: Model,
    data: options.Data,
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Also give gauc, the AUC within this column's groups.")
    ] = None,
    skip_bad_rows: options.SkipBadRows = False,
    encoding: options.Encoding = None,
    custom: options.OwnModel = None,
    ranks: options.Ranks = None,
    device: options.Device = "cpu",
    backend: options.Backend = None,
    devices: Devices = None,
    plan: PlanFile = None,
    memory: options.Memory = None,
    as_json: options.Json = False,
) -> None:
    """Measure a model on labelled rows: AUC, log loss and calibration, or the errors of a regression."""
    from forerec.training import scoring

    where = scoring.Devices(options.device_names(devices), plan)
    run_job(
        context.obj,
        lambda job: scoring.evaluate(job, model, data, skip_bad_rows, where, encoding, group, custom),
        ranks=ranks,
        device=device,
        backend=backend,
        memory=memory,
        as_json=as_json,
    )


def predict(
    context: Context,
    model: Model,
    data: options.Data,
    out: Annotated[Path, Option(metavar="FILE", help="A .csv or .parquet file.", show_default=False)],
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMNS", help="Input columns to copy, separated by commas.")
    ] = None,
    overwrite: options.Overwrite = False,
    skip_bad_rows: Annotated[
        bool, Option("--skip-bad-rows", help="Give an empty score to a row that cannot be read.")
    ] = False,
    encoding: options.Encoding = None,
    custom: options.OwnModel = None,
    ranks: options.Ranks = None,
    device: options.Device = "cpu",
    backend: options.Backend = None,
    devices: Devices = None,
    plan: PlanFile = None,
    memory: options.Memory = None,
    as_json: options.Json = False,
) -> None:
    """Write each row's scores, in order. The labels may be absent."""
    from forerec.training import scoring
    from forerec.training.settings import split_names

    kept = split_names(keep) or []
    where = scoring.Devices(options.device_names(devices), plan)
    run_job(
        context.obj,
        lambda job: scoring.predict(
            job, model, data, out, overwrite, where, encoding, skip_bad_rows, kept, custom
        ),
        ranks=ranks,
        device=device,
        backend=backend,
        memory=memory,
        as_json=as_json,
    )
