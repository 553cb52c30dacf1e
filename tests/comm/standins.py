"""A stand-in for a GPU that runs work as late as it may, and for NCCL on it. The data moves over Gloo.

A stream's work runs only when somebody asks for an event behind it. So a missing wait shows as wrong values,
however the threads are timed. Nothing here can synchronise a stream or an event.
"""

import contextlib
import threading
import time
import types
from unittest import mock

import torch
import torch.distributed as dist

DEVICE = torch.device("cuda", 0)
UNWRITTEN = 0x55  # The bytes of memory that nothing has written yet.

_running = threading.RLock()
_real_empty, _RealGloo = torch.empty, dist.ProcessGroupGloo


class Stream:
    """`work` is a list of functions. One that gives False is not finished, and holds up those behind it."""

    device = DEVICE

    def __init__(self, device=None):
        self.work, self.finished, self.held = [], 0, set()

    def record_event(self):
        count = len(self.work)
        return types.SimpleNamespace(query=lambda: self._run(count))

    def wait_event(self, event):
        self.work.append(event.query)

    def _run(self, count):
        with _running:
            while self.finished < count:
                if self.work[self.finished]() is False:
                    return False
                self.finished += 1
            return True


class _Thread(threading.local):
    def __init__(self):
        self.stream = Stream()


_thread = _Thread()


def current_stream(device=None):
    return _thread.stream


@contextlib.contextmanager
def use_stream(stream):
    before, _thread.stream = _thread.stream, stream
    try:
        yield
    finally:
        _thread.stream = before


class OnDevice(torch.Tensor):
    """Host memory that claims to be on a GPU. Copies from it and to it are work on the current stream."""

    is_cuda, is_cpu, device = True, False, DEVICE

    def record_stream(self, stream):
        stream.held.add(self.data_ptr())

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_:
            for tensor in args:
                if not tensor.is_cuda:
                    assert hasattr(tensor, "pinned") and kwargs["non_blocking"], "this copy blocks the host"
            current_stream().work.append(lambda: _copy(*args))
            return args[0]
        if function in (torch.Tensor.reshape, torch.Tensor.contiguous) and not args[0].is_contiguous():
            args = _unwritten(args[0].shape, args[0].dtype).as_subclass(cls).copy_(args[0]), *args[1:]
        return super().__torch_function__(function, types, args, kwargs)


def _plain(tensor):
    return tensor.as_subclass(torch.Tensor)


def _copy(target, source):
    with torch.inference_mode():
        _plain(target).copy_(_plain(source))


def _unwritten(shape, dtype):
    tensor = _real_empty(shape, dtype=dtype)
    tensor.untyped_storage().fill_(UNWRITTEN)
    return tensor


def produce(values, form=lambda tensor: tensor):
    """A tensor on the device that the current stream will fill. `form` may give it other strides."""
    tensor = form(_unwritten(values.shape, values.dtype)).as_subclass(OnDevice)
    current_stream().work.append(lambda: _copy(tensor, values))
    return tensor


def hold_stream():
    """Keep the current stream busy until the returned event is set."""
    gate = threading.Event()
    current_stream().work.append(gate.is_set)
    return gate


def read(tensor):
    """The values that a kernel on the current stream would see."""
    event, deadline = current_stream().record_event(), time.monotonic() + 20
    while not event.query():
        assert time.monotonic() < deadline, "the stream is stuck"
        time.sleep(0.001)
    return _plain(tensor).clone()


@contextlib.contextmanager
def pretend_gpu():
    """Gives the list of the `devices` that torch's futures were made with."""
    future_devices = []

    def empty(*arguments, pin_memory=False, **options):
        if not pin_memory:
            return _real_empty(*arguments, **options)
        tensor = _unwritten(*arguments, options["dtype"])
        tensor.pinned = True
        return tensor

    def make_future(future, devices=None, make=torch.futures.Future.__init__):
        future_devices.append(devices)
        make(future)

    with (
        mock.patch.multiple(
            torch.cuda,
            Stream=Stream,
            stream=use_stream,
            current_stream=current_stream,
            set_device=lambda device: None,
            get_device_capability=lambda device: (9, 0),
            is_current_stream_capturing=lambda: False,
        ),
        mock.patch.object(torch, "empty", empty),
        mock.patch.object(torch.futures.Future, "__init__", make_future),
        # Otherwise torch would run its collectives with `OnDevice.__torch_function__` switched off.
        mock.patch.object(dist.distributed_c10d, "has_torch_function", lambda _: False, create=True),
        use_stream(Stream()),
    ):
        yield future_devices


class DeviceBackend:
    """A backend of torch's as it treats CUDA tensors: a transfer is work on the backend's own stream.

    Only `wait` makes the current stream wait for it. The future orders no stream, as Gloo's does not.
    """

    def __init__(self, store, rank, size, timeout):
        self._host = _RealGloo(dist.PrefixStore("host", store), rank, size, timeout)
        self._device = _RealGloo(dist.PrefixStore("device", store), rank, size, timeout)
        self.stream, self.launches, self.ending = Stream(), [], None

    def alltoall_base(self, received, sent, *rest):
        return self._launch(sent, lambda gloo: gloo.alltoall_base(_plain(received), _plain(sent), *rest))

    def allreduce(self, tensors, options):
        return self._launch(tensors[0], lambda gloo: gloo.allreduce([_plain(tensors[0])], options))

    def _launch(self, sent, post):
        if not sent.is_cuda:
            return post(self._host)
        posted = []

        def transfer():
            if not posted:
                posted.append(post(self._device))
            return posted[0].is_completed()

        self.launches.append({"bytes": sent.nbytes, "held": sent.data_ptr() in current_stream().held})
        self.stream.wait_event(current_stream().record_event())
        self.stream.work.append(transfer)
        end, future = self.stream.record_event(), torch.futures.Future()
        future.set_result(None)
        return types.SimpleNamespace(
            wait=lambda: current_stream().wait_event(end), is_completed=end.query, get_future=lambda: future
        )

    def shutdown(self):
        self.ending = "shutdown"

    def abort(self):
        self.ending = "abort" if self.stream.finished == len(self.stream.work) else "abort amid a transfer"


@contextlib.contextmanager
def pretend_backend(config):
    """Make groups report that backend, on the stand-in. Gives the list of the `DeviceBackend`s made."""
    made = []

    def make(store, rank, size, timeout):
        made.append(DeviceBackend(store, rank, size, getattr(timeout, "_timeout", timeout)))
        return made[-1]

    make.Options = types.SimpleNamespace
    name = "ProcessGroupGloo" if "cuda:gloo" in config else "ProcessGroupNCCL"
    with (
        pretend_gpu(),
        mock.patch.object(dist, name, make, create=True),
        mock.patch.multiple(dist, get_backend_config=lambda group: config, is_nccl_available=lambda: True),
    ):
        yield made
