"""The CPU kernels as a device's: every address in a job must be on the device, and is recorded row by row."""

import collections
import ctypes
import dataclasses
import functools

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from forerec.kernels import cpu
from tests.gpu.stand_in.tensors import unwatched

_WAITING = {
    "scan",
    "select",
    "group",
    "split",
    "pin",
    "has_room",
    "claim",
    "take_dirty",
}  # They answer the host.
READ, WRITE = False, True


def _integers(address, count):
    return np.frombuffer(ctypes.string_at(int(address), 8 * int(count)), np.int64)


def _tensors(nest):
    for leaf in tree_leaves(nest):
        if dataclasses.is_dataclass(leaf):
            yield from _tensors(vars(leaf))
        elif isinstance(leaf, torch.Tensor):
            yield leaf


def _bags(job, weights, target, rows=True):
    if not job["bags"]:
        return
    first, last = 0, job["bags"] * job["length"]
    if job["offsets"]:
        first, last = _integers(job["offsets"], job["bags"] + 1)[[0, -1]]
    yield from ((job["offsets"], READ), (job["mean"], READ), (job["target"], target))
    if last > first:
        yield job["weights"] and job["weights"] + 4 * first, weights
        yield job["index"] and job["index"] + (8 if rows else 4) * first, READ
    if last > first and rows:
        index = _integers(job["index"] + 8 * first, last - first) if job["index"] else np.arange(first, last)
        yield job["source"] + index * job["source_stride"], READ


def _summed(job, groups, sources, *_):
    yield sources.numpy()[slice(*groups.starts.numpy()[[job["first"], job["last"]]])], READ


def _update(job, *rest):
    if count := job["last"] - job["first"]:
        slots = _integers(job["slots"], count)
        yield from _summed(job, *rest)
        yield from ((job["slots"], READ), (job["weights"] + slots * job["weight_stride"], WRITE))


def _move_rows(job):
    for side, writes in (("source", READ), ("target", WRITE)) if job["count"] else ():
        index = job[f"{side}_index"]
        yield index, READ
        yield job[side] + (_integers(index, job["count"]) * job[f"{side}_stride"] if index else 0), writes


def _fields(job, count, *reads, target=True):
    return [(job[name], name == "target") for name in (*reads, *["target"] * target) if job[count]]


# For each kernel, the addresses that one job touches. An array of them stands for rows.
_TOUCHED = {
    "pool": lambda job: _bags(job, READ, WRITE),
    "dots": lambda job: _bags(job, WRITE, READ),
    "spread": lambda job, *_: _bags(job, READ, READ, rows=False),
    "update": _update,
    "squares": _summed,
    "move_rows": _move_rows,
    "copy": lambda job: _fields(job, "bytes", "source"),
    "initialise": lambda job: _fields(job, "count", "rows"),
    "unpack": lambda job, _: _fields(job, "ids", "unique", "positions", "weights", target=False),
}


class _SlotIndex:
    """The CPU's. Every call writes the index's memory, and those that find slots write them."""

    def __init__(self, recorder, capacity):
        self._recorder, self._index, self.capacity = recorder, cpu.SlotIndex(capacity), capacity
        self._memory = torch.zeros(1, device="cuda")

    @property
    def pinned(self):
        self._recorder.waited("pinned")
        return self._index.pinned

    def __getattr__(self, name):
        def call(*arguments, **named):
            recorder = self._recorder
            with unwatched():
                if name in _WAITING:
                    recorder.waited(name)
                for place, tensor in enumerate([self._memory, *_tensors(arguments)]):
                    recorder.access(recorder.block_of(tensor), name, writes=place in (0, 2))
                result = getattr(self._index, name)(*arguments, **named)
                for tensor in _tensors(result):
                    recorder.allocated(tensor, name)
                return result

        return call


class PinnedMemory:
    """Kernels may use its addresses, as those of the device."""

    def __init__(self, recorder, size, device):
        with unwatched():
            tensor = torch.zeros(size, dtype=torch.uint8)
            recorder.allocated(tensor, "pinned")
            recorder.pinned.append(tensor)  # The real one is freed only after a wait for the device.
            self.array, self.address = tensor.numpy(), tensor.data_ptr()
            recorder.block_of(tensor).accesses.clear()

    def reach(self, end):
        assert end <= len(self.array)


class Backend:
    def __init__(self, recorder):
        self._recorder, self.SlotIndex = recorder, functools.partial(_SlotIndex, recorder)

    def __getattr__(self, name):
        def kernel(*arguments):
            with unwatched():
                self._record(name, arguments[name == "update" :])
                result = getattr(cpu, name)(*arguments)
                for tensor in _tensors(result):
                    self._recorder.allocated(tensor, name)
                return result

        return kernel

    def _record(self, name, arguments):
        recorder = self._recorder
        if name in _WAITING:
            recorder.waited(name)
        for tensor in _tensors(arguments):
            if (block := recorder.block_of(tensor)) is None:
                raise AssertionError(f"{name} was given a tensor that is not on the device")
            recorder.access(block, name, writes=name == "spread")
        for job in arguments[0] if name in _TOUCHED else ():
            for where, writes in _TOUCHED[name](job, *arguments[1:]):
                if isinstance(where, np.ndarray):
                    rows = collections.defaultdict(set)
                    for address in where.tolist():
                        rows[recorder.block_at(address)].add(address)
                    for block, own in rows.items():
                        recorder.access(block, name, writes, own)
                elif where:
                    recorder.access(recorder.block_at(where), name, writes)
