"""A recording stand-in for a GPU, under which forerec's own CUDA code runs unchanged, kernels apart."""

import contextlib
import functools
import threading
from types import SimpleNamespace
from unittest import mock

import torch

from forerec.handles import Handle
from forerec.kernels import _backends
from forerec.storage import backing, cached
from tests.gpu.stand_in.clocks import Recorder, Stream
from tests.gpu.stand_in.kernels import Backend, PinnedMemory, interpreted
from tests.gpu.stand_in.tensors import DEVICE, Accesses, Devices, unwatched


@contextlib.contextmanager
def stand_in(triton=False):
    """With `triton`, the kernels are the GPU's own, interpreted: slow, but they are counted and captured."""
    recorder = Recorder()

    class Graph(list):
        def replay(self):
            with unwatched():
                for work in self:
                    work()

    @contextlib.contextmanager
    def capture(graph, *_, **__):
        caller, side = recorder.thread.stream, Stream(recorder)  # Torch's captures on a stream of its own.
        side.wait_stream(caller)
        recorder.capture, side.graph = graph, graph
        try:
            with use(side):
                yield
        finally:
            recorder.capture = side.graph = None
            caller.wait_stream(side)

    @contextlib.contextmanager
    def use(stream):
        before, recorder.thread.stream = recorder.thread.stream, stream
        try:
            yield
        finally:
            recorder.thread.stream = before

    def start(thread, start=threading.Thread.start):  # Modes belong to a thread.
        def run(run=thread.run):
            with Devices(recorder), Accesses(recorder):
                run()

        thread.run = run
        start(thread)

    def read(pinned, *arguments):
        recorder.read_on_host(pinned.address)
        return backing.HostBacking.read(pinned, *arguments)

    def by_device(*arguments, real=torch.optim.Optimizer._group_tensors_by_device_and_dtype, **named):
        groups = real(*arguments, **named).items()
        return {(tensors[0][0][0].device, dtype): tensors for (_, dtype), tensors in groups}

    def handle(source, shape, dtype, device, make=Handle.of):
        made = make(source, shape, dtype, torch.device("cpu") if device.type == "cuda" else device)
        source.stands_for_cuda = device.type == "cuda" or getattr(source, "stands_for_cuda", False)
        return made

    cuda = {
        "Stream": lambda *_, **__: Stream(recorder),
        "stream": use,
        "set_stream": lambda stream: setattr(recorder.thread, "stream", stream),
        "current_stream": lambda *_: recorder.thread.stream,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "is_available": lambda: True,
        "is_current_stream_capturing": lambda: recorder.capture is not None,
        "CUDAGraph": Graph,
        "graph": capture,
        "graph_pool_handle": object,
        "get_device_properties": lambda _: SimpleNamespace(multi_processor_count=0),
    }
    torch.optim.SGD([torch.zeros(1)])  # Loads the parts of torch that look at the real torch.cuda.
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(
            torch.optim.Optimizer, "_group_tensors_by_device_and_dtype", staticmethod(by_device)
        ),
        mock.patch.object(threading.Thread, "start", start),
        mock.patch.object(Handle, "of", handle),
        mock.patch.dict(_backends, {DEVICE: Backend(recorder)}),
        interpreted(recorder) if triton else contextlib.nullcontext(),
        mock.patch.object(torch.Tensor, "record_stream", lambda t, s: recorder.block_of(t).safe_on.add(s)),
        mock.patch.object(cached, "reaches_host_memory", lambda device: device.type == "cuda"),
        mock.patch.object(backing, "PinnedMemory", functools.partial(PinnedMemory, recorder)),
        mock.patch.object(backing.PinnedBacking, "read", read),
        Devices(recorder),
        Accesses(recorder),
    ):
        yield recorder
