"""An owner's view of the messages: one segment of bags for each piece of each requester."""

import numpy as np
import torch

from forerec.comm import Message
from forerec.exchange import wire
from forerec.exchange.layout import Layout
from forerec.exchange.owner import Request
from forerec.exchange.vectors import Vectors
from forerec.kernels import kernels_for, streams_for
from forerec.kernels.jobs import UNPACK, Ints, address, jobs_of, starts_of


class Inbox:
    """Messages go requester by requester. The request goes shard by shard, to group their ids."""

    def __init__(self, layout: Layout, message: Message, device: torch.device, first_sender: int = 0) -> None:
        self._kernels, requesters = kernels_for(device), len(message.sizes)
        own = layout.pieces.part(slice(*layout.first_piece[layout.rank : layout.rank + 2]))
        count = len(own.shard)
        self._first = count * np.arange(requesters + 1)
        self._order = np.argsort(np.tile(own.shard, requesters), kind="stable")
        self._sender, piece = np.divmod(self._order, max(count, 1))

        header_size = wire.HEADER_ROW * (count + 1)
        words = starts_of(np.array(message.sizes))[:-1, None] // 8 + np.arange(header_size // 8)
        headers = streams_for(device).download(message.data.view(torch.int64), words)
        headers = headers.reshape(requesters, count + 1, 3)
        counts = headers[:, 1:]
        sections = wire.section_sizes(counts, own.pooled, layout.weighted)
        starts = wire.lay_out(sections, 4 * self._first, header_size, align=8)[0].reshape(-1, 4)
        starts += address(message.data)
        self._pooled, self._width = own.pooled[piece], own.width[piece]
        jobs = jobs_of(
            UNPACK,
            len(piece),
            bags=counts[self._sender, piece, 1],
            ids=counts[self._sender, piece, 2],
            unique=starts[self._sender * count + own.carrier[piece], 0],
            base=own.base[piece],
            lengths=starts[self._order, 1],
            positions=starts[self._order, 2] * self._pooled,
            weights=starts[self._order, 3] * self._pooled * layout.weighted,
        )
        bags = self._kernels.unpack(jobs, layout.weighted)
        # Requesters that pool weights they learn need the owners' help with those weights' gradients.
        self.learns_weights = bool(headers[:, 0, 0].any() and layout.pooled.any())
        # A replica hears every rank's ids, to apply their gradients, but answers only its own.
        answered = (own.replicated[piece] == 0) | (first_sender + self._sender == layout.rank)
        self.request = Request(bags, own.shard[piece], False, answered)

    def _lay_out(self, sizes: Ints, lead: Ints | int = 0, align: int = 64) -> tuple[Ints, Ints]:
        in_message_order = np.empty_like(sizes)
        in_message_order[self._order] = sizes
        starts, totals = wire.lay_out(in_message_order, self._first, lead, align)
        return starts[self._order], totals

    def new_replies(self) -> tuple[Message, Vectors]:
        starts, totals = self._lay_out(4 * self.request.bags.counts * self._width * self.request.answered)
        data = self._kernels.empty((int(totals.sum()),), torch.uint8)
        return Message(data, totals.tolist()), Vectors(address(data) + starts, 4 * self._width, [data])

    def open_gradients(self, message: Message) -> tuple[Vectors, np.ndarray, bool]:
        """Each segment's gradients, whether its requester sent any, and whether any requester did."""
        sent = np.array(message.sizes) > 0
        present = sent[self._sender]
        starts, _ = self._lay_out(4 * self.request.bags.counts * self._width * present, wire.LEAD * sent)
        return (
            Vectors(address(message.data) + starts, 4 * self._width, [message.data]),
            present,
            bool(sent.any()),
        )

    def weight_gradient_message(self, gradients: torch.Tensor) -> Message:
        """For each requester, the values that belong to the ids of its pooled pieces."""
        first_id = self.request.bags.first_id
        sizes = np.diff(first_id) * self._pooled
        parts = [gradients[first_id[s] : first_id[s] + sizes[s]] for s in np.argsort(self._order)]
        data = torch.cat([gradients[:0], *parts])
        return Message(data.view(torch.uint8), self._lay_out(4 * sizes, align=1)[1].tolist())
