"""A group's collectives from the call to the result: numbered, guarded, run, and drained at exit."""

import atexit
import os
import threading

import torch

from forerec.comm import progress
from forerec.comm.protocol import Disagreement
from forerec.comm.ucc.collectives import Steps
from forerec.comm.ucc.guard import Guard, Sizes
from forerec.comm.ucc.team import Team
from forerec.comm.ucc.work import Work
from forerec.errors import CollectiveError, UsageError

_open: set["Queue"] = set()


class Queue:
    def __init__(self, team: Team) -> None:
        self._team, self._guard = team, Guard(team.rank, team.size)
        self._lock, self._posted = threading.Lock(), 0
        _open.add(self)

    def post(
        self, description: str, outputs: list[torch.Tensor], steps: Steps, sizes: Sizes | None = None
    ) -> Work:
        """`description` must be equal on all ranks, and `sizes` must match pair by pair."""
        with self._lock:
            work = Work(description, self._posted, outputs)
            if self not in _open:
                raise UsageError(f"{work} was posted on a group that was shut down, or made before a fork")
            progress.submit(self._run(work, self._posted, description, steps, sizes))
            self._posted += 1
        return work

    def _run(
        self, work: Work, sequence: int, description: str, steps: Steps, sizes: Sizes | None
    ) -> progress.Job:
        failure = None
        try:
            header, check = self._guard.header(sequence, description, sizes)
            payload = next(steps, None)
            yield from self._team.run(*((header,) if payload is None else (header, payload)), check=check)
            next(steps, None)
        except Exception as error:
            self._team.fail(error)
            kind = Disagreement if isinstance(error, Disagreement) else CollectiveError
            failure = kind(f"{work} failed on rank {self._team.rank}: {error}")
            failure.__cause__ = error
        work.finish(failure)

    def close(self, patience: float | None = None) -> None:
        """Refuse new work, and wait for the posted work, which fails after `patience` seconds."""
        with self._lock:
            if self not in _open:
                return
            _open.remove(self)
        closed = self._team.close(patience)
        if not progress.on_progress_thread():
            closed.wait()


@atexit.register
def _drain() -> None:
    for queue in list(_open):
        queue.close(progress.patience_at_exit())


os.register_at_fork(after_in_child=_open.clear)
