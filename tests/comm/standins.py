"""Recording stand-ins for CUDA streams and NCCL. The data moves over Gloo."""

import contextlib
import threading
import types
from unittest import mock

import torch
import torch.distributed as dist


class OnDevice(torch.Tensor):
    """Host memory that claims to be on a GPU."""

    is_cuda = True

    def record_stream(self, stream):
        stream.held.add(self.data_ptr())


class Stream:
    """`seen` is everything that happens before the stream's next work. An event is a copy of it."""

    def __init__(self, device=None):
        self.device, self.seen, self.held = device, set(), set()

    def record_event(self):
        return frozenset(self.seen)

    def wait_event(self, event):
        self.seen |= event


class Cuda(threading.local):
    def __init__(self):
        self.current, self.device = Stream(), None

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def produce(self, values):
        tensor = values.as_subclass(OnDevice)
        self.current.seen.add(("written", tensor.data_ptr()))
        return tensor


@contextlib.contextmanager
def pretend_nccl():
    """Gives the streams, and the launches as (communicator, whether it was safe to read the payload)."""
    cuda, launches, made = Cuda(), [], []

    class Nccl:
        Options = types.SimpleNamespace

        def __init__(self, store, rank, size, options):
            self.gloo, self.number = dist.ProcessGroupGloo(store, rank, size, options._timeout), len(made)
            self.shutdown = self.abort = self.gloo.shutdown
            made.append(self)

        def alltoall_base(self, received, sent, *rest):
            return self.launch(sent, received, lambda: self.gloo.alltoall_base(received, sent, *rest))

        def allreduce(self, tensors, options):
            return self.launch(tensors[0], tensors[0], lambda: self.gloo.allreduce(tensors, options))

        def launch(self, sent, received, post):
            stream, address = cuda.current, sent.data_ptr()
            safe = ("written", address) in stream.seen and address in stream.held and cuda.device is not None
            launches.append((self.number, safe))
            post().wait()  # As on a device, ranks that launch in different orders block each other.
            return types.SimpleNamespace(
                wait=lambda: cuda.current.seen.add(("received", received.data_ptr()))
            )

    with (
        mock.patch.multiple(
            torch.cuda,
            Stream=Stream,
            stream=cuda.stream,
            current_stream=lambda device: cuda.current,
            set_device=lambda device: setattr(cuda, "device", device),
        ),
        mock.patch.object(dist, "ProcessGroupNCCL", Nccl, create=True),
        mock.patch.object(dist, "get_backend_config", lambda group: "cuda:nccl"),
    ):
        yield cuda, launches
