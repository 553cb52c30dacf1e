"""What carries a channel's transfers: a private process group with the ranks and backend of the user's."""

import time
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from forerec.comm import ucc
from forerec.comm.progress import Transfer, Wait, keep_forever, wake
from forerec.errors import InputError

GRACE = 2.0  # Seconds for the backend to report its own timeout, before the work is abandoned.


class Engine(Protocol):
    """Posts one transfer at a time, on the progress thread. The ranks have agreed on its sizes."""

    def all_to_all(
        self, received: torch.Tensor, sent: torch.Tensor, received_sizes: list[int], sent_sizes: list[int]
    ) -> Transfer: ...

    def all_reduce(self, tensor: torch.Tensor) -> Transfer: ...

    def broadcast(self, tensor: torch.Tensor, source: int) -> Transfer: ...

    def close(self) -> None:
        """Disconnect, which peers that still wait on this rank notice."""


def backends_of(group: dist.ProcessGroup) -> dict[str, str]:
    """The backend's name by device type."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def group_timeout(group: dist.ProcessGroup) -> float:
    """The timeout that the user gave the group, where its backend tells, or else torch's default."""
    for device_type, name in backends_of(group).items():
        if name == ucc.NAME:
            return group.timeout  # type: ignore[attr-defined]
        if name in ("gloo", "nccl"):
            backend: Any = group._get_backend(torch.device(device_type))
            return backend.options._timeout.total_seconds()
    return dist.default_pg_timeout.total_seconds()


def private_store(group: dist.ProcessGroup) -> dist.Store:
    # `dist.new_group` needs every process of the job, or names the group after how many groups each
    # process has seen. A count in the group's own store is the same on all members.
    store = dist.distributed_c10d._get_process_group_store(group)
    return dist.PrefixStore(f"forerec/engine/{store.add(f'forerec/engines/{group.rank()}', 1)}", store)


def host_engine(group: dist.ProcessGroup, timeout: float) -> Engine:
    """For headers and CPU payloads; beside NCCL alone, on Gloo. The group's own ranks build it together."""
    backends = backends_of(group)
    name = backends.get("cpu", "gloo" if backends.get("cuda") == "nccl" else "")
    if name == ucc.NAME:
        from forerec.comm.ucc.engine import UccEngine

        return UccEngine(private_store(group), group.rank(), group.size(), timeout)
    plugin = dist.Backend._plugins.get(name.upper())
    if name != "gloo" and (plugin is None or plugin.extended_api):
        raise InputError(
            f"forerec cannot send CPU tensors over the backend {dist.get_backend_config(group)!r}: "
            f"use a process group with the backend 'gloo', 'nccl' or {ucc.NAME!r}"
        )
    create: Any = dist.ProcessGroupGloo if plugin is None else plugin.creator_fn
    backend = create(private_store(group), group.rank(), group.size(), timedelta(seconds=timeout))
    return TorchEngine(backend, timeout)


class TorchEngine:
    """An engine on one of torch's backends."""

    def __init__(self, backend: Any, timeout: float) -> None:
        self._backend, self._timeout, self._busy = backend, timeout, False

    def all_to_all(
        self, received: torch.Tensor, sent: torch.Tensor, received_sizes: list[int], sent_sizes: list[int]
    ) -> Transfer:
        return self._run("alltoall_base", received, sent, received_sizes, sent_sizes, dist.AllToAllOptions())

    def all_reduce(self, tensor: torch.Tensor) -> Transfer:
        return self._run("allreduce", [tensor], dist.AllreduceOptions())

    def broadcast(self, tensor: torch.Tensor, source: int) -> Transfer:
        options = dist.BroadcastOptions()
        options.rootRank = source
        return self._run("broadcast", [tensor], options)

    def _run(self, method: str, *arguments: Any) -> Transfer:
        work = getattr(self._backend, method)(*arguments)
        self._busy = True
        future = work.get_future()
        future.add_done_callback(wake)
        if not (yield Wait(future.done, time.monotonic() + self._timeout + GRACE)):
            keep_forever((work, arguments))  # A late peer may still write to them.
            raise TimeoutError(f"timed out after {self._timeout:g} s")
        self._busy = False
        future.wait()

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if self._busy:
            keep_forever(backend)  # Its destructor would wait for the transfer.
        elif backend is not None:
            backend.shutdown()
