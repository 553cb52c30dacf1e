"""Lanes on a GPU: each is a CUDA stream, with a thread that launches its work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from forerec.kernels.streams import CudaStreams
from forerec.pipeline.lanes import Lane, ThreadLanes, Uses


@dataclass(eq=False)
class _Event:
    launched: Any = None  # The thread's event. `mark` is there once that is set.
    mark: Any = None


class _Background:
    def __init__(self, lanes: "StreamLanes", thread: Lane) -> None:
        self._lanes, self._thread = lanes, thread
        self.stream = torch.cuda.Stream(lanes.device, priority=-1)  # Its short kernels go before the loop's.
        # For batches that are on the device already, and whatever else the caller has launched so far.
        self.stream.wait_stream(torch.cuda.current_stream(lanes.device))

    def submit(self, waits: Sequence[_Event], work: Callable[[], None], uses: Uses) -> _Event:
        event = _Event()

        def launch() -> None:
            torch.cuda.set_stream(self.stream)  # For this thread, which is the lane's alone.
            self._lanes.launch(waits, work, uses, event, self.stream)

        event.launched = self._thread.submit([each.launched for each in waits], launch, uses)
        return event


class _Compute:
    """Whichever stream is current. A new one waits for the last, so that the lane keeps one order."""

    def __init__(self, lanes: "StreamLanes", caller: Lane) -> None:
        self._lanes, self._caller = lanes, caller
        self._stream = torch.cuda.current_stream(lanes.device)

    def submit(self, waits: Sequence[_Event], work: Callable[[], None], uses: Uses) -> _Event:
        lanes, event = self._lanes, _Event()
        if (stream := torch.cuda.current_stream(lanes.device.index)) != self._stream:
            stream.wait_stream(self._stream)
            self._stream, lanes.alone = stream, False
        if lanes.alone:
            work()
            return event
        self._caller.submit(
            [each.launched for each in waits], lambda: lanes.launch(waits, work, uses, event, stream), uses
        )
        if lanes.failure is not None:
            raise lanes.failure
        return event


class StreamLanes:
    """A thread waits until the work that it needs is launched, and its stream until that work has run."""

    def __init__(self, device: torch.device, threads: ThreadLanes, alone: bool) -> None:
        """With `alone`, the compute lane is the only one, so it needs no events."""
        self.device, self._streams, self._threads, self.alone = device, CudaStreams(device), threads, alone
        self._background: dict[str, _Background] = {}
        self._compute = _Compute(self, self._threads.current())
        self.failure: Exception | None = None  # Of the device. The loop raises it.

    def background(self, name: str) -> Lane:
        if name not in self._background:
            self._background[name] = _Background(self, self._threads.background(name))
        return self._background[name]

    def current(self) -> Lane:
        return self._compute

    def launch(
        self, waits: Sequence[_Event], work: Callable[[], None], uses: Uses, event: _Event, stream: Any
    ) -> None:
        try:
            try:
                for each in waits:
                    self._streams.wait(each.mark, stream)
                self._streams.hand_over(uses(), stream)
            finally:
                work()  # Even on a failed device: other lanes and ranks wait to hear from it.
            event.mark = self._streams.mark(stream)
        except Exception as error:
            self.failure = self.failure or error

    def close(self) -> None:
        self._threads.close()
        for lane in self._background.values():
            lane.stream.synchronize()  # So that any stream may use the tables from now on.
