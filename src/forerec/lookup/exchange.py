"""A batch's way when tables have several shards: its ids go to their owners, and vectors come back.

Between ranks, messages travel in collectives. Within one process they are copied between its devices.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from forerec.comm import Communicator, Message
from forerec.kernels.interface import Grouper
from forerec.kernels.jobs import Jobs, Vectors
from forerec.kernels.streams import Tensors
from forerec.lookup.gradients import Received
from forerec.lookup.inbox import Inbox
from forerec.lookup.owner import Owner, grouped
from forerec.lookup.requester import Requester
from forerec.lookup.tickets import Lookup, Phases, Ticket
from forerec.lookup.wire import Turn, converted
from forerec.sparse import KeyedJaggedTensor


@dataclass
class Exchange(Phases):
    """`owners` are those that this process answers for: its rank's own, or one for each of its devices."""

    owners: list[Owner]
    grouper: Grouper  # By table.
    comm: Communicator | None
    wire_dtype: torch.dtype
    name: str

    def turn(self, what: str, label: str = "", channel: str = "step") -> Turn:
        return Turn(self.comm, channel, f"{what} of {self.name}{label}", self.owner.device)

    def swap(self, what: str, message: Message) -> Message:
        return self.turn(what).fill(lambda: message).result()


class ExchangedTicket(Ticket):
    phases: Exchange
    requester: Requester
    inboxes: list[Inbox]

    def __init__(self, phases: Exchange, trains: bool, label: str = "") -> None:
        super().__init__(phases, trains, label)
        self.label, self.turn = label, phases.turn("ids", label, "ahead" if label else "step")

    def send(self, features: KeyedJaggedTensor) -> None:
        if self.turn is not None:
            self.turn.fill(lambda: self._id_message(features))

    def _id_message(self, features: KeyedJaggedTensor) -> Message:
        super().send(features)
        super().receive()
        owner, bags = self.phases.owner, self.selection.bags
        groups = grouped(bags, self.phases.grouper, self.trains and not owner.layout.pooled.all(), True)
        self.requester = Requester(owner.layout, bags, groups, owner.device)
        return self.requester.id_message(self.learns_weights)

    def receive(self) -> None:
        if self.turn is None:
            return
        owners, messages = self.phases.owners, [self.turn.result()]
        if len(owners) > 1:
            parts = zip(owners, messages[0].data.split(messages[0].sizes), strict=True)
            messages = [Message(data.to(owner.device), [len(data)]) for owner, data in parts]
        self.inboxes = list(map(Inbox, owners, messages))
        self.request, self.turn = self.inboxes[owners.index(self.phases.owner)].request, None

    def lookup(self) -> "ExchangedLookup":
        return ExchangedLookup(self)

    def tensors(self) -> Tensors:
        bags = self.request.bags
        groups = bags.groups.tensors() if bags.groups else ()
        return *super().tensors(), *self.requester.tensors(), *bags.tensors(), *groups


class ExchangedLookup(Lookup):
    ticket: ExchangedTicket
    _combined: tuple[Jobs, list[torch.Tensor]] | None = None

    def __init__(self, ticket: ExchangedTicket) -> None:
        super().__init__(ticket)
        self._phases, self.turn = ticket.phases, ticket.phases.turn("rows", ticket.label)

    def tensors(self) -> Tensors:
        return *super().tensors(), *(self._combined[1] if self._combined else ())

    def answer(self) -> None:
        if self.turn is not None:
            self.turn.fill(self._replies)

    def _replies(self) -> Message:
        replies = []
        for inbox in self.ticket.inboxes:
            reply, vectors = inbox.new_replies()
            self._pool(inbox.owner, inbox.request, vectors)
            replies.append(reply)
        if len(replies) > 1:
            parts = [each.data.to(self._phases.owner.device) for each in replies]
            reply = Message(torch.cat(parts), [len(part) for part in parts])
        return converted(reply, torch.float32, self._phases.wire_dtype)

    def combine(self) -> None:
        if self.turn is not None:
            ticket = self.ticket
            replies, self.turn = converted(self.turn.result(), self._phases.wire_dtype, torch.float32), None
            self.outputs = self._phases.outputs.new(ticket.selection.bags)
            combined = ticket.requester.combine(replies, self.outputs)
            self._combined = combined if ticket.learns_weights else None

    def backward(self, gradients: Vectors | None) -> tuple[Callable[[], Received], torch.Tensor | None]:
        phases, (inbox,), requester = self._phases, self.ticket.inboxes, self.ticket.requester
        turn = phases.turn("gradients", self.ticket.label).fill(lambda: self._message(gradients))
        receive = functools.cache(
            lambda: inbox.open_gradients(converted(turn.result(), phases.wire_dtype, torch.float32))
        )
        replies = weights = None
        if self._rows is not None:
            partial = phases.owner.weight_gradients(inbox.request.bags, self._rows, receive())
            replies = phases.swap("weights", inbox.weight_gradient_message(partial))
        if self._combined is not None and gradients is not None:
            weights = requester.weight_gradients(self._combined[0], gradients, replies)
        return receive, weights

    def _message(self, gradients: Vectors | None) -> Message:
        phases, layout = self._phases, self._phases.owner.layout
        if gradients is None:
            return Message(phases.owner.kernels.empty((0,), torch.uint8), [0] * layout.world_size)
        groups = grouped(self.ticket.selection.bags, phases.grouper, not layout.pooled.all(), True)
        return converted(
            self.ticket.requester.gradient_message(gradients, groups), torch.float32, phases.wire_dtype
        )
