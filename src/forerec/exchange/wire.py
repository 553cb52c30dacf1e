"""The bytes of the messages between a requester and an owner.

An id message is a header, then four sections for each piece: the shard's unique rows (int64), the bags'
lengths and each id's place among those rows (int32), and the ids' weights (float32). With the `rows`
exchange only the first is sent. The header is int64 [1 + pieces, 3]: flags, then for each piece the number
of unique rows, bags and ids.

A message of vectors has each piece's float32 [bags, width] matrix. A message of gradients has `LEAD`
bytes before those, so that it is empty only if the requester has no gradient.
"""

from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from forerec.comm import Message
from forerec.kernels.jobs import Ints, starts_of

HEADER_ROW = 24
LEAD = 64


def section_sizes(counts: Ints, pooled: Ints, weighted: bool) -> Ints:
    """[..., 4] bytes, from a header's [..., 3] counts."""
    unique, bags, ids = counts[..., 0], counts[..., 1] * pooled, counts[..., 2] * pooled
    return np.stack([8 * unique, 4 * bags, 4 * ids, 4 * ids * weighted], -1)


def lay_out(sizes: Ints, first: Ints, lead: Ints | int = 0, align: int = 64) -> tuple[Ints, Ints]:
    """Where each part starts, and each rank's bytes. Rank r has `lead`, then parts from first[r]."""
    starts = starts_of((sizes.ravel() + (align - 1)) & -align)
    leads = np.broadcast_to(lead, len(first) - 1)
    return starts[:-1] + leads.cumsum().repeat(np.diff(first)), np.diff(starts[first]) + leads


def narrowed(message: Message, dtype: torch.dtype) -> Message:
    """A message of float32 values, as it goes on the wire."""
    return _converted(message, torch.float32, dtype)


def widened(message: Message, dtype: torch.dtype) -> Message:
    return _converted(message, dtype, torch.float32)


def _converted(message: Message, old: torch.dtype, new: torch.dtype) -> Message:
    if old == new or not len(message.data):
        return message
    sizes = [size * new.itemsize // old.itemsize for size in message.sizes]
    return Message(message.data.view(old).to(new).view(torch.uint8), sizes)


class Loopback:
    """The channel of a single process, whose messages go to itself."""

    def exchange(self, tag: str, payload: Future[Message], allocate: Any = None) -> Future[Message]:
        return payload
