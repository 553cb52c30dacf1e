"""The messages between a requester and an owner: their bytes, and their turns.

An id message is a header, then four sections for each piece: the shard's unique rows (int64), the bags'
lengths and each id's place among those rows (int32), and the ids' weights (float32). With the `rows`
exchange only the first is sent. The header is int64 [1 + pieces, 3]: flags, then for each piece the number
of unique rows, bags and ids.

A message of vectors has each piece's float32 [bags, width] matrix. A message of gradients has `LEAD`
bytes before those, so that it is empty only if the requester has no gradient.
"""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError

import numpy as np
import torch

from forerec.comm import Communicator, Message
from forerec.kernels import kernels_for, streams_for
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


def converted(message: Message, old: torch.dtype, new: torch.dtype) -> Message:
    """A message of floats, on its way to or from the wire's type."""
    if old == new or not len(message.data):
        return message
    sizes = [size * new.itemsize // old.itemsize for size in message.sizes]
    return Message(message.data.view(old).to(new).view(torch.uint8), sizes)


class Turn:
    """A place in a channel's order, taken now in program order, and filled later on any thread.

    In a single process there is no channel, and a message comes back as it was sent.
    """

    def __init__(self, comm: Communicator | None, channel: str, tag: str, device: torch.device) -> None:
        self._payload: Future[Message] = Future()
        self._reply, self._streams, empty = self._payload, streams_for(device), kernels_for(device).empty
        if comm is not None:
            self._reply = comm.channel(channel).exchange(
                tag, self._payload, lambda n: empty((n,), torch.uint8)
            )

    def fill(self, build: Callable[[], Message]) -> "Turn":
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
