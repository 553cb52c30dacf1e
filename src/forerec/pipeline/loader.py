"""Takes batches from the user's loader, such that running ahead changes no result.

The loader runs on the loop's thread, so its random numbers and the model's are drawn in one fixed order.
Only one that keeps waiting, as for a disk or a network, and has drawn none, moves to a thread. It then makes
each batch while the loop is busy; should it draw from torch after all, it pauses until it would have run.
"""

import random
import re
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from forerec.kernels import streams_for
from forerec.pipeline.executor import Executor
from forerec.sparse.nests import mapped, tensors_in

_SLOW, _PROOF = (
    0.001,
    3,
)  # A loader moves once it has waited this many seconds for that many batches in a row.
_DRAWS = re.compile(
    "rand|normal|uniform|bernoulli|nomial|dropout|poisson|exponential|geometric|cauchy|g[au]m"
)
END = object()


class _Gate(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.open = threading.Event()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _DRAWS.search(getattr(func, "__name__", "")):
            self.open.wait()
        return func(*args, **(kwargs or {}))


def _random_state() -> Any:
    return (
        torch.get_rng_state().numpy().tobytes(),
        hash(str(np.random.get_state())),
        random.getstate(),
    )


class Loader:
    """With `ahead` it copies each batch, since the next may overwrite it. Without `lanes` it never moves."""

    def __init__(
        self, batches: Iterable[Any], device: torch.device, ahead: bool, lanes: Executor | None
    ) -> None:
        made = type(batches) in (list, tuple, range)  # Nothing is loaded, and nothing is written again.
        self._batches, self._device, self._copies = iter(batches), device, ahead and not made
        self._lanes, self._slow = None if made else lanes, 0
        self._coming: tuple[_Gate, Future[Any]] | None = None

    def next(self) -> Any:
        """The next batch, or `END`."""
        if self._coming is not None:
            self._coming[0].open.set()
            batch, self._coming = self._coming[1].result(), None
        else:
            batch = next(self._batches, END) if self._lanes is None else self._watched()
        moves = self._lanes is not None and self._slow >= _PROOF
        if batch is not END and (moves or self._copies):
            staged = streams_for(self._device).staged  # What requires a gradient must stay itself to get one.
            batch = mapped(batch, lambda tensor: tensor if tensor.requires_grad else staged(tensor))
            if moves:
                self._start(self._lanes)
        return batch

    def _watched(self) -> Any:
        state = _random_state() if self._slow else None
        began, busy = time.perf_counter(), time.thread_time()
        batch = next(self._batches, END)
        waited = time.perf_counter() - began - (time.thread_time() - busy)
        self._slow = self._slow + 1 if waited > _SLOW else 0
        on_device = self._slow and self._device.type != "cpu" and any(not t.is_cpu for t in tensors_in(batch))
        if on_device or (state is not None and state != _random_state()):
            self._lanes = None
        return batch

    def _start(self, lanes: Any) -> None:
        gate, future = self._coming = _Gate(), Future[Any]()

        def load() -> None:
            try:
                with gate:
                    future.set_result(next(self._batches, END))
            except BaseException as error:
                future.set_exception(error)

        lanes.lane("load").queue.put(load)

    def close(self) -> None:
        if self._coming is not None:
            self._coming[0].open.set()
