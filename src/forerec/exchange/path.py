"""Everything that one collection needs on one rank to look up and update its tables."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any, Protocol

import torch

from forerec.comm import Communicator, Message
from forerec.exchange.direct import DirectLookup
from forerec.exchange.gradients import Gradients
from forerec.exchange.layout import Layout
from forerec.exchange.owner import Owner
from forerec.exchange.updates import Updater
from forerec.exchange.wire import Loopback
from forerec.kernels import kernels_for, streams_for
from forerec.storage import Store


class Watcher(Protocol):
    """Told, on the thread that changes a collection's rows, before and after it does."""

    def before_change(self, path: "DataPath") -> None: ...

    def after_change(self, path: "DataPath", stepped: bool) -> None: ...


class Ticket:
    """A place in a channel's order, taken now in program order, and filled later on any thread."""

    def __init__(self, comm: Communicator | None, channel: str, tag: str, device: torch.device) -> None:
        self._payload: Future[Message] = Future()
        transport: Any = Loopback() if comm is None else comm.channel(channel)
        empty, self._streams = kernels_for(device).empty, streams_for(device)
        self._reply = transport.exchange(tag, self._payload, lambda size: empty((size,), torch.uint8))

    def fill(self, build: Callable[[], Message]) -> "Ticket":
        """Send what `build` gives. If it raises, every rank gets that error from `result`."""
        try:
            self._payload.set_result(build())
        except Exception as error:
            self.fail(error)
        except BaseException as error:
            self.fail(RuntimeError(f"interrupted by {type(error).__name__}"))
            raise
        return self

    def fail(self, error: Exception) -> None:
        """Tell the peers that nothing will come, unless something already has."""
        with contextlib.suppress(InvalidStateError):
            self._payload.set_exception(error)

    def result(self) -> Message:
        message = self._reply.result()
        self._streams.hand_over((message.data,))
        return message


class DataPath:
    def __init__(
        self,
        layout: Layout,
        stores: list[Store],
        device: torch.device,
        comm: Communicator | None = None,
        wire_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.layout, self.device, self.comm, self.wire_dtype = layout, device, comm, wire_dtype
        self.name = layout.specs[0].collection or "tables"
        self.owner = Owner(stores, device)
        self.updater = Updater(layout, self.owner, self.swap)
        self.gradients = self.new_gradients()
        self.steps = self.rewrites = 0  # The changes of rows so far: by an optimizer's step, and otherwise.
        self.rows_lock = threading.RLock()  # Keeps a lookup on a lane apart from a change.
        self.peers: list[DataPath] = []  # For inference in one process: every device's path.
        self.watchers: list[Watcher] = []
        self._direct: DirectLookup | None = None
        once = len(set(layout.features)) == len(layout.features)
        self._plain = (
            self.owner.plain
            and layout.direct
            and once
            and not layout.weighted
            and DirectLookup.serves(layout)
        )

    def direct(self) -> DirectLookup | None:
        """The shortcut to the tables where they are now, if the collection has one."""
        if not self._plain:
            return None
        addresses, direct = self.owner.stores[0].addresses(), self._direct
        if direct is None or direct.addresses is not addresses:
            self._direct = direct = DirectLookup(self.layout, addresses)
        return direct

    def new_gradients(self) -> Gradients:
        return Gradients(self.owner, self.updater.table, len(self.layout.specs))

    def swap(self, what: str, message: Message) -> Message:
        return self.ticket("step", f"{what} of {self.name}").fill(lambda: message).result()

    def ticket(self, channel: str, tag: str) -> Ticket:
        return Ticket(self.comm, channel, tag, self.device)

    @contextlib.contextmanager
    def changing(self, stepped: bool = False) -> Iterator[None]:
        for watcher in self.watchers:
            watcher.before_change(self)
        with self.rows_lock:
            self.steps += stepped
            self.rewrites += not stepped
            yield
        for watcher in self.watchers:
            watcher.after_change(self, stepped)
