"""Commands in real processes, forked from this one so that none spends seconds on imports.

A command runs `forerec.cli.main` unchanged. Its launcher is the real one too, but forks where it would exec.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path

from forerec.cli import main, supervising

PATIENCE = 300  # Seconds for any one command, compiling included.
ORPHAN_SECONDS = 20  # For ranks to notice that their launcher has gone.
_FORK = multiprocessing.get_context("fork")


class Failure(Exception):
    """forerec did not do what it promises."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Failure(problem)


class Command:
    """`forerec ARGUMENTS`, started at once. `setup` runs first in its process.

    Another `program` gets the arguments in the place of the command line.
    """

    def __init__(
        self,
        *arguments: object,
        setup: Callable[[], object] = lambda: None,
        program: Callable[[list[str]], int | None] = main,
    ) -> None:
        self._program = program
        self._output, self._pids = (tempfile.TemporaryFile("a+") for _ in range(2))  # noqa: SIM115
        self._process = _FORK.Process(target=self._run, args=(list(map(str, arguments)), setup))
        self._process.start()
        self.pid = self._process.pid

    def _run(self, arguments: list[str], setup: Callable[[], object]) -> None:
        def start_rank(line: Sequence[str], environment: Mapping[str, str]) -> _Rank:
            rank = _Rank(line, environment)
            print(rank.pid, file=self._pids, flush=True)
            return rank

        for descriptor in (1, 2):
            os.dup2(self._output.fileno(), descriptor)
        supervising.start_rank = start_rank
        setup()
        sys.exit(self._program(arguments))

    def ends_within(self, seconds: float) -> bool:
        """Whether all its processes do: each holds the other end of this pipe."""
        return bool(wait([self._process.sentinel], seconds))

    def finish(self, *codes: int, seconds: float = PATIENCE) -> str:
        """Wait for the end of all its processes, check the exit code, and return what they wrote."""
        ended = self.ends_within(seconds)
        if not ended:
            for pid in [*map(int, _text(self._pids).split()), self.pid]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self._process.join()
        self.code, said = self._process.exitcode, _text(self._output)
        require(ended, f"a process was still there after {seconds} s:\n{said}")
        require(self.code in codes, f"the exit code is {self.code}, not one of {codes}:\n{said}")
        require("Traceback" not in said, f"a traceback:\n{said}")
        return said


class _Rank:
    """As much of a `subprocess.Popen` as the launcher uses."""

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        def run() -> None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.environ.update(environment)
            os.setsid()
            sys.exit(main(arguments))

        self._process = _FORK.Process(target=run)
        self._process.start()
        self.pid = self._process.pid
        self.terminate, self.kill, self.wait = self._process.terminate, self._process.kill, self._process.join
        while self.poll() is None and os.getsid(self.pid) != self.pid:  # As Popen waits for the exec.
            self._process.join(0.001)

    def poll(self) -> int | None:
        return self._process.exitcode


def _text(file) -> str:
    return os.pread(file.fileno(), 1 << 24, 0).decode(errors="replace")


def children(pid: int) -> list[int]:
    """Those that a process's main thread has started."""
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
