"""Lanes run work in order and wait for each other's events, as streams do. On CPU each is a thread."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from forerec.kernels.streams import Tensors
from forerec.kernels.threads import run_serially

_PATIENCE = 5.0  # Seconds that closing waits for a lane which is stuck in a loader or behind a peer.
Uses = Callable[[], Tensors]


class Lane(Protocol):
    def submit(self, waits: Sequence[Any], work: Callable[[], None], uses: Uses) -> Any:
        """Run `work`, which does not raise, after earlier work and these events. Gives its event.

        After the waits, `uses()` gives the tensors that the work takes over from other lanes.
        """


class Lanes(Protocol):
    def background(self, name: str) -> Lane: ...

    def current(self) -> Lane:
        """The lane that the calling code computes on. Its `submit` returns once the work has run."""

    def close(self) -> None:
        """Finish what was submitted, and end the lanes."""


class _Caller:
    def submit(self, waits: Sequence[threading.Event], work: Callable[[], None], uses: Uses) -> None:
        for event in waits:
            if event is not None:  # Work on the caller's thread is done before anything can wait for it.
                event.wait()
        work()


class _Thread(threading.Thread):
    def __init__(self, name: str) -> None:
        super().__init__(name=f"forerec-{name}", daemon=True)
        self.queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.start()

    def submit(
        self, waits: Sequence[threading.Event], work: Callable[[], None], uses: Uses
    ) -> threading.Event:
        done = threading.Event()
        self.queue.put((waits, work, uses, done))
        return done

    def run(self) -> None:
        run_serially()
        while entry := self.queue.get():
            try:
                _Caller().submit(*entry[:3])
            finally:
                entry[3].set()
                del entry


class ThreadLanes:
    def __init__(self) -> None:
        self._threads: dict[str, _Thread] = {}

    def background(self, name: str) -> Lane:
        if name not in self._threads:
            self._threads[name] = _Thread(name)
        return self._threads[name]

    def current(self) -> Lane:
        return _Caller()

    def close(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        for thread in self._threads.values():
            thread.queue.put(None)
        for thread in self._threads.values():
            if thread is not threading.current_thread():  # The collector may close a pipeline from a lane.
                thread.join(max(0, deadline - time.monotonic()))
