"""One batch's way through a program whose requester and owner are one: nothing is packed, sent or combined.

A schedule may run the phases on different threads. Constructors take places in the order of collectives,
so they run on the user's thread.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from forerec.errors import UsageError
from forerec.kernels.jobs import Selection, Vectors
from forerec.kernels.streams import Tensors
from forerec.lookup.gradients import Received
from forerec.lookup.owner import Owner, Request, Snapshot
from forerec.lookup.selection import Selecting
from forerec.lookup.vectors import Outputs
from forerec.lookup.wire import Turn
from forerec.sparse import KeyedJaggedTensor

_VERSION = operator.attrgetter("_version")


@dataclass
class Phases:
    """The parts of a program that its tickets use."""

    select: Selecting
    owner: Owner
    outputs: Outputs
    rows_lock: Any  # Keeps a lookup on a lane apart from a change.


class Ticket:
    """A batch's ids: checked and delivered to their owners. It depends on no row's value.

    `trains` tells whether gradients are expected, so that their groups are worth making on the way.
    """

    selection: Selection
    request: Request
    turn: Turn | None = None  # The collective that other ranks wait on.
    learns_weights = False
    fill_error: Exception | None = None  # Of a cache fill ahead. The lookup raises it, so all ranks hear.

    def __init__(self, phases: Any, trains: bool, label: str = "") -> None:
        """A `label` names a batch that is routed ahead of its call."""
        self.phases: Phases = phases
        self.trains, self._borrows = trains, not (trains or label)
        self._unchecked: KeyedJaggedTensor | None = None

    def send(self, features: KeyedJaggedTensor) -> None:
        """It does not wait for the device."""
        self.selection, self._unchecked = self.phases.select(features, self.trains, self._borrows), features
        if self.phases.owner.layout.weighted:
            self.learns_weights = features.weights().requires_grad and not self._borrows

    def receive(self) -> None:
        """Wait for the ids, and raise if any is bad."""
        if self._unchecked is not None:
            if not self.selection.check():
                raise self.phases.select.fault(self._unchecked)
            self.request, self._unchecked = Request(self.selection.bags, self.learns_weights), None

    def lookup(self) -> "Lookup":
        return Lookup(self)

    def tensors(self) -> Tensors:
        """All that later phases read."""
        bags = self.selection.bags
        return *bags.tensors(), *(bags.groups.tensors() if bags.groups else ()), self.selection.origin


class Lookup:
    """A ticket's rows as they are now, pooled; and the way back for their gradients."""

    turn: Turn | None = None
    outputs: Vectors | None = None
    _rows: Snapshot | None = None

    def __init__(self, ticket: Ticket) -> None:
        self.ticket = ticket

    def tensors(self) -> Tensors:
        """All that forward and backward read."""
        return *(self.outputs.tensors if self.outputs else ()), self._rows and self._rows.data

    def answer(self) -> None:
        """Pool what this rank was asked for."""
        ticket = self.ticket
        self.outputs = ticket.phases.outputs.new(ticket.selection.bags)
        self._pool(ticket.phases.owner, ticket.request, self.outputs)

    def _pool(self, owner: Owner, request: Request, vectors: Vectors) -> None:
        if self.ticket.fill_error is not None:
            raise self.ticket.fill_error
        with self.ticket.phases.rows_lock:
            self._rows = owner.pool(request, vectors, self.ticket.trains)

    def combine(self) -> None:
        """Wait for the outputs."""

    def take_outputs(self) -> Sequence[torch.Tensor]:
        """The outputs, once: autograd will point from them to this object."""
        outputs, self.outputs = self.outputs, None
        if outputs is None:
            raise UsageError("this lookup has no outputs to take")
        return outputs.tensors

    def backward(self, gradients: Vectors | None) -> tuple[Callable[[], Received], torch.Tensor | None]:
        """Send the gradients to the owners. Gives their `receive`, and the gradient of the ids' weights."""
        if gradients is None:
            return lambda: None, None
        versions, weights = list(map(_VERSION, gradients.tensors)), None

        def receive() -> Received:  # The gradients are not copied, so they must stay as they are.
            if versions != list(map(_VERSION, gradients.tensors)):
                raise UsageError(
                    "the gradient of a collection's output was changed in place between backward() and "
                    "step(); pass backward() a copy"
                )
            return gradients, None

        if self._rows is not None:
            weights = self.ticket.phases.owner.weight_gradients(
                self.ticket.request.bags, self._rows, receive()
            )
        return receive, weights
