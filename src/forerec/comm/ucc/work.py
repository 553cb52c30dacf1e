"""What a caller gets for a collective that it has enqueued."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from forerec.comm import progress
from forerec.errors import CollectiveError, UsageError

_lock = threading.Lock()
# Users' callbacks on a torch future may wait for another collective, as PowerSGD's do, so they run here.
_callbacks = ThreadPoolExecutor(64, "forerec-callback")


class Work(dist.Work):
    _error: BaseException | None = None
    _done = False
    _future: torch.futures.Future | None = None

    def __init__(self, name: str, sequence: int, outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._name, self._sequence, self._outputs = name, sequence, outputs
        self._pending = threading.Lock()  # An Event would take several times as long.
        self._pending.acquire()

    def __str__(self) -> str:
        return f"{self._name} (sequence number {self._sequence})"

    def finish(self, error: BaseException | None) -> None:
        with _lock:
            self._error, self._done = error, True
            future, self._future = self._future, None
        self._pending.release()
        if future is not None:
            try:
                _callbacks.submit(future.set_result, None)
            except RuntimeError:  # The interpreter is exiting.
                future.set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Raise if the collective failed. If `timeout` ends first, it goes on and can be awaited again."""
        if not self._done:
            if progress.on_progress_thread():
                raise UsageError(f"{self} cannot be awaited on the progress thread, which has to run it")
            seconds = max(timeout.total_seconds(), 0) if timeout else -1
            if not self._pending.acquire(timeout=seconds):
                raise CollectiveError(f"{self} was not done after a wait of {seconds:g} s")
            self._pending.release()
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._done

    def is_success(self) -> bool:
        return self._done and self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future:
        with _lock:
            if self._done:
                future: torch.futures.Future = torch.futures.Future()
                future.set_result(None)
            else:
                future = self._future = self._future or torch.futures.Future()
        # An error raised in `then` reaches C++ callers as one; `set_exception` would hand it over as a value.
        return future.then(lambda _: self.result())
