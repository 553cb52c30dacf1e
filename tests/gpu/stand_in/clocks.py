"""Streams, events and an allocator that only record, and a happens-before check of what they recorded.

Only a stream's own order, its waits and `Stream.synchronize` order anything. So a missing wait is found
even if the threads happened to run in the right order.
"""

import bisect
import collections
import dataclasses
import threading

import torch

Access = collections.namedtuple("Access", "stream time name writes rows")


class Event(collections.Counter):
    def synchronize(self):
        """The host waits for no work that was launched since, so the device does not run dry."""
        self.recorder.refuse_in_capture("an event's synchronize")
        self.recorder.event_waits.append(len(self.recorder.launches) - self.launches)
        self.recorder.thread.known |= self


class Stream:
    device = torch.device("cuda", 0)
    graph = None  # That it captures into.

    def __init__(self, recorder):
        self.recorder, self.clock = recorder, collections.Counter()

    def record_event(self):
        with self.recorder.lock:
            event = Event(self.clock)
            event.recorder, event.launches, event.graph = (
                self.recorder,
                len(self.recorder.launches),
                self.graph,
            )
            return event

    def wait_event(self, event):
        if getattr(event, "graph", None) is not self.graph:
            raise RuntimeError("CUDA error: a wait across the edge of a capture is not permitted")
        with self.recorder.lock:
            self.clock |= event

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.recorder.waited("synchronize")
        self.recorder.thread.known |= self.record_event()
        for block in self.recorder.blocks():
            if not block.freed:
                block.safe_on.add(self)


@dataclasses.dataclass(eq=False)
class Block:
    """An allocation. It is never given back, so an address names it for good."""

    storage: torch.UntypedStorage
    maker: str
    safe_on: set  # Its own stream, those that `record_stream` named, and those that ended before it.
    accesses: list = dataclasses.field(default_factory=list)

    @property
    def freed(self):
        return torch._C._storage_Use_Count(self.storage._cdata) == 1


class _Thread(threading.local):
    def __init__(self, stream):
        self.stream, self.known = stream, collections.Counter()


class Recorder:
    def __init__(self):
        self.lock, self.thread = threading.RLock(), _Thread(Stream(self))
        self.races = set()  # Pairs of kernels or operations.
        self.host_waits = []  # Those of the main thread.
        self.event_waits = []  # For each, how many launches came after the event.
        self.launches, self.uploads, self.pinned = [], [], []
        self.capture = None  # While a graph is captured, what its replay will call.
        self._blocks, self._by_address = {}, []

    def refuse_in_capture(self, name):
        if self.capture is not None:
            raise RuntimeError(f"CUDA error: {name} is not permitted when stream is capturing")

    def waited(self, name):
        self.refuse_in_capture(name)
        if threading.current_thread() is threading.main_thread():
            self.host_waits.append(name)

    def blocks(self):
        with self.lock:
            return [block for _, block in self._by_address]

    def block_of(self, tensor):
        """None for a tensor in host memory."""
        return self._blocks.get(_storage(tensor)._cdata)

    def block_at(self, address):
        with self.lock:
            start, block = self._by_address[bisect.bisect(self._by_address, address, key=_start) - 1]
        if not start <= address < start + block.storage.nbytes():
            raise AssertionError("a kernel was given an address that is not on the device")
        return block

    def allocated(self, tensor, name):
        with self.lock:
            if (storage := _storage(tensor))._cdata not in self._blocks:
                block = self._blocks[storage._cdata] = Block(storage, name, {self.thread.stream})
                if storage.nbytes():
                    bisect.insort(self._by_address, (storage.data_ptr(), block), key=_start)
                self.access(block, name, writes=True)

    def access(self, block, name, writes, rows=None):
        """`rows` is the set of the rows' addresses, or None for the whole block."""
        with self.lock:
            stream = self.thread.stream
            stream.clock |= self.thread.known
            stream.clock[stream] += 1
            for other in block.accesses if block.storage.nbytes() else ():
                unordered = (writes or other.writes) and stream.clock[other.stream] < other.time
                if unordered and (rows is None or other.rows is None or rows & other.rows):
                    self.races.add(tuple(sorted((name, other.name))))
            block.accesses.append(Access(stream, stream.clock[stream], name, writes, rows))

    def read_on_host(self, address):
        """Of pinned memory, which kernels may have written."""
        for other in self.block_at(address).accesses:
            if other.writes and self.thread.known[other.stream] < other.time:
                self.races.add(("host", other.name))

    def early_reuses(self):
        """(maker, user) of each freed block that the allocator could have given out under another stream."""
        return {
            (block.maker, access.name)
            for block in self.blocks()
            if block.freed
            for access in block.accesses
            if access.stream not in block.safe_on
        }


def _start(entry):
    return entry[0]


def _storage(tensor):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if tensor.layout != torch.strided:
            tensor = tensor._values() if tensor.is_sparse else tensor.values()
        return torch.Tensor.untyped_storage(tensor)  # A handle's own method would ask for its values.
