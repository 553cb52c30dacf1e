"""An owner's view of the messages: one segment of bags for each piece of each requester."""

import numpy as np
import torch

from forerec.comm import Message
from forerec.kernels.jobs import UNPACK, Ints, Vectors, address, jobs_of, starts_of
from forerec.lookup import wire
from forerec.lookup.owner import Owner, RowRequest
from forerec.lookup.vectors import vectors_at


class Inbox:
    """Messages go requester by requester. The request goes shard by shard, to group their ids."""

    def __init__(self, owner: Owner, message: Message) -> None:
        self.owner, layout, senders = owner, owner.layout, len(message.sizes)
        own, (self._order, self._sender, piece) = layout.own_pieces, owner.segments
        count = len(own.shard)
        self._first = count * np.arange(senders + 1)
        header_size = wire.HEADER_ROW * (count + 1)
        words = starts_of(np.array(message.sizes))[:-1, None] // 8 + np.arange(header_size // 8)
        headers = owner.streams.download(message.data.view(torch.int64), words).reshape(senders, count + 1, 3)
        counts = headers[:, 1:]
        sections = wire.section_sizes(counts, own.pooled, layout.weighted)
        starts = wire.lay_out(sections, 4 * self._first, header_size, align=8)[0].reshape(-1, 4)
        starts += address(message.data)
        self._pooled, self._stride = own.pooled[piece], 4 * own.width[piece]
        jobs = jobs_of(
            UNPACK, len(piece), bags=counts[self._sender, piece, 1], ids=counts[self._sender, piece, 2],
            unique=starts[self._sender * count + own.carrier[piece], 0], base=own.base[piece],
            lengths=starts[self._order, 1], positions=starts[self._order, 2] * self._pooled,
            weights=starts[self._order, 3] * self._pooled * layout.weighted,
        )  # fmt: skip
        # Requesters that pool weights they learn need the owners' help with those weights' gradients.
        learns_weights = bool(headers[:, 0, 0].any() and layout.pooled.any())
        self.request = RowRequest(owner.kernels.unpack(jobs, layout.weighted), learns_weights)

    def _lay_out(self, sizes: Ints, lead: Ints | int = 0, align: int = 64) -> tuple[Ints, Ints]:
        in_message_order = np.empty_like(sizes)
        in_message_order[self._order] = sizes
        starts, totals = wire.lay_out(in_message_order, self._first, lead, align)
        return starts[self._order], totals

    def new_replies(self) -> tuple[Message, Vectors]:
        starts, totals = self._lay_out(self.request.bags.counts * self._stride * self.owner.answered)
        data = self.owner.kernels.empty((int(totals.sum()),), torch.uint8)
        vectors = vectors_at(self.owner.kernels, address(data) + starts, self._stride, [data])
        return Message(data, totals.tolist()), vectors

    def open_gradients(self, message: Message) -> tuple[Vectors, np.ndarray | None] | None:
        """Each segment's gradients, and which are there unless all are. None if no requester sent any."""
        if not (sent := np.array(message.sizes) > 0).any():
            return None
        present = sent[self._sender]
        starts, _ = self._lay_out(self.request.bags.counts * self._stride * present, wire.LEAD * sent)
        vectors = vectors_at(self.owner.kernels, address(message.data) + starts, self._stride, [message.data])
        return vectors, None if sent.all() else present

    def weight_gradient_message(self, gradients: torch.Tensor) -> Message:
        """For each requester, the values that belong to the ids of its pooled pieces."""
        first_id = self.request.bags.first_id
        sizes = np.diff(first_id) * self._pooled
        parts = [gradients[first_id[s] : first_id[s] + sizes[s]] for s in np.argsort(self._order)]
        data = torch.cat([gradients[:0], *parts])
        return Message(data.view(torch.uint8), self._lay_out(4 * sizes, align=1)[1].tolist())
