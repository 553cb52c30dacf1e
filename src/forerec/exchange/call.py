"""One batch's way along the data path, in phases that a schedule may run on different threads.

Constructors take places in the order of collectives, so they run on the user's thread. Run one after the
other, the phases are the synchronous way.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from forerec.comm import Message
from forerec.errors import UsageError
from forerec.exchange import wire
from forerec.exchange.gradients import Contribution
from forerec.exchange.inbox import Inbox
from forerec.exchange.owner import Request, Snapshot
from forerec.exchange.path import DataPath, Ticket
from forerec.exchange.requester import Requester
from forerec.exchange.selection import Selection, select
from forerec.exchange.vectors import Vectors, new_outputs, output_shapes, vectors_of
from forerec.kernels.jobs import Jobs
from forerec.kernels.streams import Tensors
from forerec.sparse import KeyedJaggedTensor


class Route:
    """A batch's ids: checked, grouped and delivered to their owners. It depends on no row's value."""

    selection: Selection
    requester: Requester
    inbox: Inbox
    request: Request
    learns_weights: bool
    fill_error: Exception | None = None  # Of a cache fill ahead. The lookup raises it, so all ranks hear.

    def __init__(self, path: DataPath, channel: str = "step", label: str = "") -> None:
        self.path, self.name = path, f"{path.name}{label}"
        self.ticket = None if path.layout.direct else path.ticket(channel, f"ids of {self.name}")

    def send(self, features: Callable[[], KeyedJaggedTensor]) -> None:
        if self.ticket is None:
            self._select(features())
        else:
            self.ticket.fill(lambda: self._pack(features()))

    def _select(self, features: KeyedJaggedTensor) -> None:
        self.selection = select(self.path.layout, features, self.path.device)
        self.learns_weights = self.path.layout.weighted and features.weights().requires_grad

    def _pack(self, features: KeyedJaggedTensor) -> Message:
        self._select(features)
        self.requester = Requester(self.path.layout, self.selection.bags, self.path.device)
        return self.requester.id_message(self.learns_weights)

    def receive(self) -> None:
        layout = self.path.layout
        if self.ticket is None:
            self.request = Request(self.selection.bags, layout.table, layout.mean)
        else:
            self.inbox = Inbox(layout, self.ticket.result(), self.path.device)
            self.request, self.ticket = self.inbox.request, None

    @property
    def keeps_rows(self) -> bool:
        """Whether backward needs this rank's rows as they were read, for the gradients of weights."""
        return self.learns_weights if self.path.layout.direct else self.inbox.learns_weights

    def tensors(self) -> Tensors:
        """All that later phases read, once the ids are received."""
        bags = self.selection.bags
        yield from (bags.ids, bags.offsets, bags.weights, self.selection.origin, *self.request.tensors())
        if not self.path.layout.direct:
            yield from self.requester.tensors()


class Lookup:
    """A route's rows as they are now, pooled; and the way back for their gradients."""

    def __init__(self, route: Route, outputs: Vectors | None = None) -> None:
        self.route, self._path, self._layout = route, route.path, route.path.layout
        self.ticket = None if self._layout.direct else self._path.ticket("step", f"rows of {route.name}")
        self._outputs = outputs
        self._rows: Snapshot | None = None
        self._combined: tuple[Jobs, list[torch.Tensor]] | None = None

    def tensors(self) -> Tensors:
        """All that forward and backward read."""
        yield from self._outputs.tensors if self._outputs else ()
        yield self._rows.data if self._rows else None
        yield from self._combined[1] if self._combined else ()

    def answer(self) -> None:
        """Pool what this rank was asked for, and send it back."""
        if self.ticket is None:
            self._outputs = new_outputs(self._layout, self.route.selection, self._path.device)
            self._pool(self._outputs)
        else:
            self.ticket.fill(self._replies)

    def _replies(self) -> Message:
        message, vectors = self.route.inbox.new_replies()
        self._pool(vectors)
        return wire.narrowed(message, self._path.wire_dtype)

    def _pool(self, vectors: Vectors) -> None:
        if self.route.fill_error is not None:
            raise self.route.fill_error
        with self._path.rows_lock:
            self._rows = self._path.owner.pool(self.route.request, vectors, self.route.keeps_rows)

    def combine(self) -> None:
        if self.ticket is not None:
            replies, self.ticket = wire.widened(self.ticket.result(), self._path.wire_dtype), None
            self._outputs = new_outputs(self._layout, self.route.selection, self._path.device)
            combined = self.route.requester.combine(replies, self._outputs)
            self._combined = combined if self.route.learns_weights else None

    def take_outputs(self) -> Sequence[torch.Tensor]:
        """The outputs, once: autograd will point from them to this object."""
        outputs, self._outputs = self._outputs, None
        if outputs is None:
            raise UsageError("this lookup has no outputs to take")
        return outputs.tensors

    def backward(
        self, given: Sequence[torch.Tensor | None], tables: np.ndarray
    ) -> tuple[Contribution, torch.Tensor | None]:
        """Send the outputs' gradients to the owners. Also gives the gradient of the selected ids' weights."""
        route, path, gradients = self.route, self._path, self._gradient_vectors(given)
        weights = None
        if self._layout.direct:
            receive = _kept(gradients)
            if self._rows is not None and gradients is not None:
                weights = path.owner.weight_gradients(route.request, self._rows, gradients, True)
        else:
            ticket = path.ticket("step", f"gradients of {route.name}").fill(lambda: self._message(gradients))
            receive = functools.partial(_arrived, route.inbox, ticket, path.wire_dtype)
        contribution = Contribution(route.request, receive, tables, 1 / self._layout.world_size)
        if not self._layout.direct:
            replies = None
            if self._rows is not None:
                partial = path.owner.weight_gradients(route.request, self._rows, *contribution.received[:2])
                replies = path.swap("weights", route.inbox.weight_gradient_message(partial))
            if self._combined is not None and gradients is not None:
                weights = route.requester.weight_gradients(self._combined[0], gradients, replies)
        return contribution, weights

    def _gradient_vectors(self, given: Sequence[torch.Tensor | None]) -> Vectors | None:
        if all(gradient is None for gradient in given):
            return None
        shapes, zeros = output_shapes(self._layout, self.route.selection), self._path.owner.kernels.zeros
        return vectors_of(
            self._layout, [zeros(s) if g is None else g for g, s in zip(given, shapes, strict=True)]
        )

    def _message(self, gradients: Vectors | None) -> Message:
        if gradients is None:
            return Message(self._path.owner.kernels.empty((0,), torch.uint8), [0] * self._layout.world_size)
        return wire.narrowed(self.route.requester.gradient_message(gradients), self._path.wire_dtype)


def _arrived(inbox: Inbox, ticket: Ticket, dtype: torch.dtype) -> tuple[Vectors, np.ndarray | bool, bool]:
    return inbox.open_gradients(wire.widened(ticket.result(), dtype))


def _kept(gradients: Vectors | None) -> Callable[[], tuple[Vectors, np.ndarray | bool, bool]]:
    """Gradients that stay in this process are not copied, so they must stay as they are."""
    vectors = gradients or Vectors(np.zeros(1, np.int64), 0, [])
    versions = [tensor._version for tensor in vectors.tensors]

    def receive() -> tuple[Vectors, np.ndarray | bool, bool]:
        if versions != [tensor._version for tensor in vectors.tensors]:
            raise UsageError(
                "the gradient of a collection's output was changed in place between backward() and step(); "
                "pass backward() a copy"
            )
        return vectors, gradients is not None, gradients is not None

    return receive


def look_up(route: Route) -> Lookup:
    lookup = Lookup(route)
    lookup.answer()
    lookup.combine()
    return lookup


def look_up_now(path: DataPath, features: KeyedJaggedTensor) -> Lookup:
    """The synchronous way."""
    route = Route(path)
    with path.rows_lock:
        found = (direct := path.direct()) and direct.with_bags(features)
    if not found:
        route.send(lambda: features)
        route.receive()
        return look_up(route)
    route.selection, route.learns_weights = Selection(found[1], None, features.stride()), False
    route.receive()
    return Lookup(route, outputs=vectors_of(path.layout, found[:1]))
