"""Results on standard output, and progress on standard error."""

import contextlib
import json
import sys
import time
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

QUIET_SECONDS = 10.0


def printable(text: str) -> str:
    """Names from a log must not reach the terminal as control codes."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def tell(line: str) -> None:
    """Print to standard error. When its terminal has closed, a command must still reach its checkpoint."""
    with contextlib.suppress(OSError):
        print(printable(line), file=sys.stderr, flush=True)


def show(result: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result), flush=True)
        return
    width = max(map(len, result))
    for key, value in result.items():
        print(printable(f"{key:<{width}}  {_text(value)}"), flush=True)


def _text(value: Any) -> str:
    match value:
        case float():
            return f"{value:.1e}" if 0 < abs(value) < 1e-3 else f"{value:.4f}"
        case int():
            return f"{value:,}"
        case list():
            return ", ".join(map(_text, value)) or "none"
        case None:
            return "undefined"
    return str(value)


class Display:
    """A bar on a terminal. Anywhere else, a line whenever nothing has been said for a while."""

    def __init__(self, visible: bool) -> None:
        self._visible = visible
        self._last_line = time.monotonic()
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("starting", total=None)
        self._live = visible and sys.stderr.isatty()

    def __enter__(self) -> "Display":
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            with contextlib.suppress(OSError):  # The terminal has closed.
                self._bar.stop()

    def say(self, line: str) -> None:
        if self._visible:
            tell(line)
            self._last_line = time.monotonic()

    def advance(self, task: str, done: int, total: int | None = None) -> None:
        text = task + (f": {done:,}" if done else "") + (f" of {total:,}" if total else "")
        if self._live:
            self._bar.tasks[0].total = total  # `update` cannot set it back to unknown.
            self._bar.update(self._task, description=text, completed=done)
        elif time.monotonic() - self._last_line > QUIET_SECONDS:
            self.say(text)
