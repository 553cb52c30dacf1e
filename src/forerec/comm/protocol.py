"""How one call runs on the progress thread: get the payload, agree on headers, transfer."""

import time
from collections import Counter
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch

from forerec.comm.engine import Engine
from forerec.comm.header import Header, Layout, State
from forerec.comm.operations import Operation
from forerec.comm.progress import Wait
from forerec.errors import CollectiveError, InputError

HEARTBEAT = 1.0  # Seconds between a rank's "no payload yet" headers.


class Disagreement(CollectiveError):
    """The ranks posted different operations. All of them know."""


@dataclass
class Call:
    """An operation that has its place in a channel's order."""

    description: str  # Must be equal on all ranks.
    tag: str
    payload: Any  # A value, an exception, or a future of either.
    build: Callable[[Any], Operation]
    channel: str
    sequence: int
    future: Future = field(default_factory=Future)

    def __str__(self) -> str:
        return f"{self.description} (sequence number {self.sequence} on channel {self.channel!r})"


@dataclass
class Settings:
    """What the channels of a communicator share."""

    rank: int
    layout: Layout
    timeout: float
    payload_timeout: float
    closing_deadline: float = float("inf")  # Payloads that are not there by then are given up.
    bytes_sent: Counter[str] = field(default_factory=Counter)


def perform(call: Call, engine: Engine, settings: Settings) -> Generator[Wait, bool, Any]:
    """Give the call's result, or an exception that leaves the ranks in step. Raise if they are not."""
    local: Operation | BaseException | None = None
    started = time.monotonic()
    while True:
        if local is None:
            local = yield from _await_payload(call, engine, settings, started)
        sent = _pack(call, local, settings.layout)
        received = bytearray(len(sent))
        yield from engine.all_to_all(_tensor(received), _tensor(sent), [], [])
        headers = settings.layout.unpack(received)
        _check_agreement(call, headers)
        states = {header.state for header in headers}
        if State.FAILED in states:
            return (
                local if isinstance(local, BaseException) else CollectiveError(f"{call}: {_errors(headers)}")
            )
        if State.WAITING not in states and isinstance(local, Operation):
            settings.bytes_sent[call.tag.partition(" ")[0]] += local.bytes_sent(settings.rank)
            return (yield from local.finish(engine, headers, states == {State.INLINE}))


def _await_payload(
    call: Call, engine: Engine, settings: Settings, started: float
) -> Generator[Wait, bool, Operation | BaseException | None]:
    """Give None when it is time to tell the peers that this rank is alive, which restarts their timeouts."""
    payload = call.payload
    if isinstance(payload, Future):
        if not (yield Wait(payload.done, time.monotonic() + min(HEARTBEAT, settings.timeout / 4))):
            if time.monotonic() > settings.closing_deadline:
                return CollectiveError(f"{call}: the communicator was closed before the payload came")
            if time.monotonic() > started + settings.payload_timeout:
                return CollectiveError(f"{call}: its payload did not come in {settings.payload_timeout:g} s")
            return None
        if payload.cancelled():
            return CollectiveError(f"{call}: its payload was cancelled")
        payload = payload.result() if payload.exception() is None else payload.exception()
    if isinstance(payload, BaseException):
        return payload
    try:
        operation = call.build(payload)
    except Exception as error:
        return error
    if operation.tensor.device.type not in engine.device_types:
        return InputError(f"{call}: the group's CPU backend cannot send tensors on {operation.tensor.device}")
    return operation


def _pack(call: Call, local: Operation | BaseException | None, layout: Layout) -> bytearray:
    state, sizes, inline = State.WAITING, [0] * layout.world_size, []
    if isinstance(local, BaseException):
        text = f"{type(local).__name__}: {local}".encode(errors="replace")[: layout.capacity]
        state, sizes = State.FAILED, [len(text)] * layout.world_size
        inline = [memoryview(text)] * layout.world_size
    elif local is not None:
        state, sizes = State.FOLLOWS, local.sizes
        if local.tensor.is_cpu and max(sizes) <= layout.capacity:
            state, inline = State.INLINE, local.pieces()
    return layout.pack(call.sequence, call.description, state, sizes, inline)


def _check_agreement(call: Call, headers: list[Header]) -> None:
    first: dict[tuple[int, bytes], int] = {}
    for rank, header in enumerate(headers):
        first.setdefault((header.sequence, header.digest), rank)
    if len(first) > 1:
        posted = ", ".join(f"rank {rank} posted {headers[rank].describe()}" for rank in first.values())
        raise Disagreement(
            f"{call}: the ranks disagree: {posted}. Every rank must make the same calls in the same order. "
            f"{_errors(headers)}".strip()
        )


def _errors(headers: list[Header]) -> str:
    return "; ".join(
        f"rank {rank} raised {bytes(header.payload).decode(errors='replace')}"
        for rank, header in enumerate(headers)
        if header.state == State.FAILED
    )


def _tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
