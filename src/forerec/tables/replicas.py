"""The module that `shard` returns on several ranks: dense layers under DDP, around the sharded tables."""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree

from forerec.comm import Communicator, gradient_hook
from forerec.tables.collection import Collection


class ShardedModel(nn.Module):
    """Call it as the model. Other methods and attributes are on `module`, as with DDP."""

    def __init__(self, module: nn.Module, comm: Communicator) -> None:
        super().__init__()
        self.module, self.comm = module, comm
        self._collections = [each for each in module.modules() if isinstance(each, Collection)]
        handles = {id(table.weight) for collection in self._collections for table in collection.tables}
        replicated: nn.Module = module
        if trained := [p for p in module.parameters() if p.requires_grad and id(p) not in handles]:
            inner = _WithSpare(module, trained[0])
            ignored = [name for name, p in inner.named_parameters(remove_duplicate=False) if id(p) in handles]
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(inner, ignored)
            replicated = DistributedDataParallel(
                inner, process_group=comm.ddp_group, find_unused_parameters=True, init_sync=False
            )
            replicated.register_comm_hook(comm.channel("dense"), gradient_hook)
        vars(self)["_replicated"] = replicated  # Not as a submodule: its parameters are `module`'s.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        calls: list[torch.Tensor] = []
        for collection in self._collections:
            collection.calls = calls
        try:
            result = self._replicated(*args, **kwargs)  # type: ignore[operator]
        finally:
            for collection in self._collections:
                collection.calls = None
        return _tied(result, calls) if calls else result

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Within it, dense gradients accumulate on each rank without being averaged, as with DDP."""
        return getattr(self._replicated, "no_sync", contextlib.nullcontext)()


class _WithSpare(nn.Module):
    """DDP's search for unused parameters lets models branch. If it finds none, it prints advice to stop."""

    def __init__(self, module: nn.Module, like: torch.Tensor) -> None:
        super().__init__()
        self.module, self.spare = module, nn.Parameter(like.new_zeros(1))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def _tied(result: Any, calls: list[torch.Tensor]) -> Any:
    """Make backward reach every lookup, used or not: the other ranks wait for this one's gradients."""
    leaves, structure = pytree.tree_flatten(result)
    places = [
        at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
    ]
    if not places:
        return result
    for at, leaf in zip(places, _Tie.apply(len(places), *(leaves[at] for at in places), *calls), strict=True):
        leaves[at] = leaf
    return pytree.tree_unflatten(leaves, structure)


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.calls = len(tensors) - count
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        return None, *gradients, *[None] * ctx.calls
