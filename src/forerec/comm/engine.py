"""A private process group with the ranks and backend of the user's group."""

import ctypes
import time
from collections.abc import Generator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from forerec.comm.progress import Wait, wake
from forerec.errors import InputError

GRACE = 2.0  # Seconds for the backend to report its own timeout, before the work is abandoned.

Transfer = Generator[Wait, bool, None]


def group_timeout(group: dist.ProcessGroup) -> float:
    """The timeout that the user gave the group, where its backend tells, or else torch's default."""
    if _backends(group).get("cpu") == "gloo":
        backend: Any = group._get_backend(torch.device("cpu"))
        return backend.options._timeout.total_seconds()
    return dist.default_pg_timeout.total_seconds()


def _backends(group: dist.ProcessGroup) -> dict[str, str]:
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


class Engine:
    """Posts one transfer at a time. Building it is collective over the group's own ranks only."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        backends = _backends(group)
        name = backends.get("cpu", "")
        plugin = dist.Backend._plugins.get(name.upper())
        if name != "gloo" and (plugin is None or plugin.extended_api):
            raise InputError(
                f"forerec cannot send CPU tensors over the backend {dist.get_backend_config(group)!r}: "
                "use a process group with the backend 'gloo'"
            )
        self.device_types = {device for device, backend in backends.items() if backend == name}
        self._timeout = timeout
        self._busy = False
        # `dist.new_group` needs every process of the job, or names the group after how many groups each
        # process has seen. A count in the group's own store is the same on all members.
        store = dist.distributed_c10d._get_process_group_store(group)
        number = store.add(f"forerec/engines/{group.rank()}", 1)
        create: Any = dist.ProcessGroupGloo if plugin is None else plugin.creator_fn
        store = dist.PrefixStore(f"forerec/engine/{number}", store)
        self._backend = create(store, group.rank(), group.size(), timedelta(seconds=timeout))

    def all_to_all(
        self, received: torch.Tensor, sent: torch.Tensor, received_sizes: list[int], sent_sizes: list[int]
    ) -> Transfer:
        options = dist.AllToAllOptions()
        return self._complete(
            self._backend.alltoall_base(received, sent, received_sizes, sent_sizes, options), received, sent
        )

    def all_reduce(self, tensor: torch.Tensor) -> Transfer:
        return self._complete(self._backend.allreduce([tensor], dist.AllreduceOptions()), tensor)

    def broadcast(self, tensor: torch.Tensor, source: int) -> Transfer:
        options = dist.BroadcastOptions()
        options.rootRank = source
        return self._complete(self._backend.broadcast([tensor], options), tensor)

    def _complete(self, work: dist.Work, *buffers: torch.Tensor) -> Transfer:
        self._busy = True
        future = work.get_future()
        future.add_done_callback(wake)
        if not (yield Wait(future.done, time.monotonic() + self._timeout + GRACE)):
            _keep_forever((work, buffers))  # A late peer may still write to them.
            raise TimeoutError(f"timed out after {self._timeout:g} s")
        self._busy = False
        future.wait()

    def close(self) -> None:
        """Join the backend's threads and disconnect, which peers that still wait on this rank notice."""
        backend, self._backend = self._backend, None
        if self._busy:
            _keep_forever(backend)  # Its destructor would wait for the transfer.
        elif backend is not None:
            backend.shutdown()


def _keep_forever(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
