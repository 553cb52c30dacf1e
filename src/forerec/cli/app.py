"""The commands under one name, and what becomes of their errors."""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import typer

from forerec.cli import launch
from forerec.cli.doctor import doctor
from forerec.cli.export import export
from forerec.cli.plan import plan
from forerec.cli.score import evaluate, predict, recommend, vectors
from forerec.cli.serve import serve
from forerec.cli.synth import synth
from forerec.cli.train import train
from forerec.errors import ForerecError, InputError
from forerec.paths import local_path
from forerec.training.display import tell
from forerec.training.stopping import Stopped, handling_signals, stop_now


def _on_local_paths(command: Callable[..., None]) -> Callable[..., None]:
    """The command, refusing an address such as s3://bucket/run for any of its paths."""

    @functools.wraps(command)
    def checked(**arguments: Any) -> None:
        for value in arguments.values():
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, Path):
                    local_path(each)
        command(**arguments)

    return checked


app = typer.Typer(
    help="Train recommendation models on logs, and score or recommend with them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (train, evaluate, predict, recommend, vectors, export, serve, plan, synth, doctor):
    app.command()(_on_local_paths(command))


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Without the line of source, which means nothing to a command's user."""
    tell(f"warning: {message}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with handling_signals(stop_now), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(arguments, prog_name="forerec", obj=arguments)
    except SystemExit as exit:
        return int(exit.code or 0)
    except launch.Ended as ended:
        return launch.fail(ended.code, str(ended))
    except Stopped as stopped:
        return launch.fail(128 + stopped.number, str(stopped))
    except (InputError, OSError) as error:
        return launch.fail(2, f"error: {error}")
    except ForerecError as error:
        return launch.fail(1, f"error: {error}")
    return 0
