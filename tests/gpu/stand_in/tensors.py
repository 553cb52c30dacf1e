"""CPU tensors that say they are on cuda:0, and refuse or record what would be wrong or slow there."""

import contextlib
import functools
import threading

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from forerec.handles import Handle

DEVICE = torch.device("cuda", 0)
_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "unique_consecutive", "_unique2"}
_HOST_INDICES = {"index", "index_put_", "_index_put_impl_"}  # Allowed by torch, through a blocking copy.
_NO_KERNEL = {"_unsafe_view"}
_local = threading.local()


def tensors_in(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


@contextlib.contextmanager
def unwatched():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@contextlib.contextmanager
def _results(on_device):
    _local.on_device = on_device
    try:
        yield
    finally:
        _local.on_device = None


def _again(func, args, kwargs, result):
    with torch.no_grad():
        new = func(*args, **kwargs)
        for target, source in zip(*map(tensors_in, (result, new)), strict=True):
            target.data.copy_(source)


class Accesses(TorchDispatchMode):
    """Records torch's own operations, those of backward too. Results lie where their inputs do."""

    def __init__(self, recorder):
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            name, recorder, kwargs = func.overloadpacket.__name__, self.recorder, kwargs or {}
            given = tensors_in((args, kwargs))
            blocks = [block for block in map(recorder.block_of, given) if block]
            if blocks and any(each.dim() and not recorder.block_of(each) for each in given):
                if name != "copy_" and name not in _HOST_INDICES:
                    raise AssertionError(f"{name} was given tensors on both the host and the device")
                recorder.waited(name)
            if blocks and name in _WAITS:
                recorder.waited(name)
            asked = getattr(_local, "on_device", None)
            on_device = bool(blocks) if asked is None else asked
            works = on_device and not func.is_view and "empty" not in name and name not in _NO_KERNEL
            captured = works and recorder.capture is not None
            if captured and func._schema.is_mutable:
                result = args[0] if func._schema.returns else None
            else:
                result = func(*args, **kwargs)
            if captured:
                recorder.capture.append(functools.partial(_again, func, args, kwargs, result))
            elif works:
                (recorder.launches if blocks or name != "_to_copy" else recorder.uploads).append(name)
            targets = tensors_in(kwargs.get("out", args[:1])) if func._schema.is_mutable else []
            written = list(map(recorder.block_of, targets))
            for block in () if func.is_view else blocks:
                recorder.access(block, name, block in written)
            if on_device and not func._schema.is_mutable:
                for tensor in tensors_in(result):
                    recorder.allocated(tensor, name)
            return result


class Devices(TorchFunctionMode):
    """Answers for the calls that name a device."""

    def __init__(self, recorder):
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        block = args and isinstance(args[0], torch.Tensor) and self.recorder.block_of(args[0])
        block = block or (args and isinstance(args[0], Handle) and args[0].source.stands_for_cuda)
        if block and name in ("device", "is_cuda", "is_cpu"):
            return {"device": DEVICE, "is_cuda": True, "is_cpu": False}[name]
        if block and name in ("numpy", "__array__", "pin_memory"):
            raise AssertionError(f"{name}() was called on a tensor that is on the device")
        if block and name == "tolist":
            self.recorder.waited(name)
        if name == "is_pinned":
            return hasattr(args[0].untyped_storage(), "stands_for_pinned")
        if name == "pin_memory" or kwargs.pop("pin_memory", False):
            pinned = args[0].clone() if name == "pin_memory" else func(*args, **kwargs)
            pinned.untyped_storage().stands_for_pinned = True
            return pinned
        if name in ("to", "cpu", "cuda"):
            return self._to(args[0], *(args[1:] if name == "to" else [name]), **kwargs)
        if name == "backward":  # Torch leaves a mode while the mode runs, but backward needs it.
            roots, seeds = tensors_in(args[0]), tensors_in(kwargs.get("gradient", kwargs.get("grad_tensors")))
            start = tuple(roots), tuple(seeds or map(torch.ones_like, roots))
            with self:
                return torch.autograd.graph._engine_run_backward(
                    *start, False, False, (), allow_unreachable=True, accumulate_grad=True
                )
        if (device := kwargs.get("device")) is None or torch.device(device).type == "meta":
            return func(*args, **kwargs)
        on_device = torch.device(device).type == "cuda"
        if on_device and name in ("tensor", "as_tensor"):
            self.recorder.waited(name)
        with _results(on_device):
            return func(*args, **{**kwargs, "device": "cpu"})

    def _to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = DEVICE if self.recorder.block_of(args[0]) else args[0].device, args[0].dtype
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        here = self.recorder.block_of(tensor) is not None
        there = here if device is None else device.type == "cuda"
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        if here != there and not (non_blocking and hasattr(tensor.untyped_storage(), "stands_for_pinned")):
            self.recorder.waited("to")
        with _results(there):
            return tensor.to(dtype=dtype or tensor.dtype, copy=copy or here != there)
