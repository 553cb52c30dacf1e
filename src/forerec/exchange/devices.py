"""The data path within one process, with copies between devices in place of collectives. Inference only."""

from collections.abc import Sequence

import torch

from forerec.comm import Message
from forerec.exchange.inbox import Inbox
from forerec.exchange.owner import Request
from forerec.exchange.path import DataPath
from forerec.exchange.requester import Requester
from forerec.exchange.selection import select
from forerec.exchange.vectors import new_outputs
from forerec.sparse import KeyedJaggedTensor


def look_up_across(path: DataPath, features: KeyedJaggedTensor) -> Sequence[torch.Tensor]:
    """Ask each of `path.peers` in turn. Nothing is kept between calls, so threads may call at once."""
    layout, selection = path.layout, select(path.layout, features, path.device)
    outputs = new_outputs(layout, selection, path.device)
    if layout.direct:
        path.owner.pool(Request(selection.bags, layout.table, layout.mean), outputs, False)
        return outputs.tensors
    requester = Requester(layout, selection.bags, path.device)
    ids, replies = requester.id_message(False), []
    for peer, data in zip(path.peers, ids.data.split(ids.sizes), strict=True):
        inbox = Inbox(peer.layout, Message(data.to(peer.device), [len(data)]), peer.device, layout.rank)
        reply, vectors = inbox.new_replies()
        peer.owner.pool(inbox.request, vectors, False)
        replies.append(reply.data)
    data = torch.cat([reply.to(path.device) for reply in replies])
    requester.combine(Message(data, [len(reply) for reply in replies]), outputs)
    return outputs.tensors
