"""The process's one progress thread. It runs jobs: generators that post work and yield what they await."""

import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator
from typing import NamedTuple

EAGER_POLLS = 20  # Polls before the thread starts to sleep between them.
SHORTEST_PAUSE = 20e-6
LONGEST_PAUSE = 1e-3


class Wait(NamedTuple):
    """What a job awaits. The job resumes with True once `ready()`, or with False at the deadline.

    Whoever makes `ready()` true calls `wake()` afterwards. If nobody can, set `polled`.
    """

    ready: Callable[[], bool]
    deadline: float = math.inf  # On `time.monotonic()`.
    polled: bool = False


Job = Generator[Wait, bool, None]


class _Progress:
    def __init__(self) -> None:
        self.inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self.waiting: dict[Job, Wait] = {}
        self.lock = threading.Lock()
        self.thread: threading.Thread | None = None
        self.stopping = False

    def run(self) -> None:
        fruitless = 0  # Rounds since a job last moved.
        while self.waiting or not (self.stopping and self.inbox.empty()):
            fruitless = 0 if self.turn(self.pause(fruitless)) else fruitless + 1

    def turn(self, pause: float | None) -> bool:
        try:
            new = self.inbox.get(timeout=pause)
        except queue.Empty:
            new = None
        moved = new is not None and self.advance(new, None)
        for job, wait in list(self.waiting.items()):
            moved |= self.advance(job, wait)
        return moved

    def pause(self, fruitless: int) -> float | None:
        left = min((wait.deadline for wait in self.waiting.values()), default=math.inf) - time.monotonic()
        if any(wait.polled for wait in self.waiting.values()):
            left = min(left, SHORTEST_PAUSE * (fruitless // EAGER_POLLS), LONGEST_PAUSE)
        return None if left == math.inf else max(left, 0.0)

    def advance(self, job: Job, wait: Wait | None) -> bool:
        """Run the job for as long as what it awaits is there. Say whether it moved."""
        before = wait
        try:
            wait = wait or next(job)
            while True:
                try:
                    ready = wait.ready()
                except Exception as error:
                    wait = job.throw(error)
                    continue
                if not ready and time.monotonic() < wait.deadline:
                    self.waiting[job] = wait
                    return wait is not before
                wait = job.send(ready)
        except StopIteration:
            pass
        except BaseException:  # A job reports to its own callers; a broken one must not end the others.
            sys.excepthook(*sys.exc_info())
        self.waiting.pop(job, None)
        return True


_progress = _Progress()


def submit(job: Job) -> None:
    """Hand a job to the thread, from any thread or from another job. Jobs start in this order.

    A job never blocks, and neither does a callback on a future that a job completes.
    """
    with _progress.lock:
        _progress.inbox.put(job)
        if _progress.thread is None:
            _progress.thread = threading.Thread(target=_progress.run, name="forerec-progress", daemon=True)
            _progress.thread.start()


def wake(_: object = None) -> None:
    """Make the thread look at its jobs again. It can be passed as a future's completion callback."""
    _progress.inbox.put(None)


def on_progress_thread() -> bool:
    return threading.current_thread() is _progress.thread


def finish(timeout: float) -> None:
    """At exit: let the jobs end, and join the thread."""
    if _progress.thread is not None:
        _progress.stopping = True
        wake()
        _progress.thread.join(timeout)


os.register_at_fork(after_in_child=lambda: _Progress.__init__(_progress))
