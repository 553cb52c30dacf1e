"""How a CUDA payload passes from its producer to a channel's stream, and the result on to its consumer."""

from collections.abc import Generator
from concurrent.futures import Future
from typing import Any

import torch

from forerec.comm.operations import Message
from forerec.comm.progress import Wait


def _on_device(value: Any) -> torch.Tensor | None:
    tensor = value.data if isinstance(value, Message) else value
    return tensor if isinstance(tensor, torch.Tensor) and tensor.is_cuda else None


class Handover:
    """The point in the current stream from which a value is there. For a host value it does nothing."""

    def __init__(self, value: Any) -> None:
        self.value, self.tensor = value, _on_device(value)
        if self.tensor is not None:
            self._event = torch.cuda.current_stream(self.tensor.device).record_event()

    def take(self) -> Any:
        """The value, for the current stream, which waits for it and keeps its memory from being reused."""
        if self.tensor is not None:
            stream = torch.cuda.current_stream(self.tensor.device)
            stream.wait_event(self._event)
            self.tensor.record_stream(stream)
        return self.value


class Outcome(Future):
    """A future whose `result` makes the caller's current stream wait for a result on a device."""

    handover: Handover | None = None

    def result(self, timeout: float | None = None) -> Any:
        value = super().result(timeout)
        return value if self.handover is None else self.handover.take()


class ChannelStream:
    """A channel's own stream, made for its first CUDA payload. Only the progress thread uses it."""

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None

    def run(self, device: torch.device, steps: Generator[Wait, bool, Any]) -> Generator[Wait, bool, Any]:
        """Make the stream current whenever `steps` runs, and only then: other jobs run in between."""
        if self._stream is None or self._stream.device != device:
            self._stream = torch.cuda.Stream(device)
        torch.cuda.set_device(device)
        answer: Any = None
        while True:
            with torch.cuda.stream(self._stream):
                try:
                    wait = steps.send(answer)
                except StopIteration as end:
                    return end.value
            answer = yield wait
