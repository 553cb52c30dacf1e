"""Defines kernels that can be both compiled and interpreted, and launches them over a table of jobs.

Every kernel is `body(table, jobs, stride, *constants)`. A row of the table is a job's first task, its number
of tasks, and its fields, each a 64-bit word. A program does one task. What the host must learn from a kernel
is written into its table, which spares a buffer and the launch that would clear it.
"""

import collections
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from triton.runtime.jit import JITFunction

from forerec.kernels import streams_for
from forerec.kernels.jobs import Ints, Jobs, job_record

_interpreting = threading.Lock()  # The interpreter patches Triton's modules while it runs.
_SMALL_COPY = 64 << 10  # CUDA queues a copy of up to this many bytes from ordinary memory without waiting.


class Function(JITFunction):
    """A Triton function. With `triton.jit`, the environment would fix one mode for the whole process.

    It may call others of its kind and Triton's built-ins, but not Triton's library, such as `tl.sum`.
    """

    @functools.cached_property
    def interpreted(self) -> Any:
        from triton.runtime.interpreter import InterpretedFunction

        return InterpretedFunction(self.fn)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.interpreted.rewrite()(*arguments, **named)


def inline(body: Callable[..., Any]) -> Any:
    """A function that only kernels call."""
    return Function(body)


def kernel(body: Callable[..., None]) -> Any:
    return Function(body, do_not_specialize=["jobs", "stride"])


def record(integers: str, floats: str = "") -> Any:
    """A constant whose attributes are the places of these fields in a job."""
    dtype = job_record(f"first_task tasks {integers}", floats)
    names = dtype.names or ()
    places: Any = collections.namedtuple("Places", names)(*range(len(names)))
    constant = tl.constexpr(places)
    # The compiler looks inside a constant; the interpreter does not.
    vars(constant).update(places._asdict(), dtype=dtype)
    return constant


def fields_of(jobs: Jobs) -> dict[str, Any]:
    return {name: jobs[name] for name in jobs.dtype.names or ()}


def blocks(count: Any, size: Any) -> Any:
    return (count + (size - 1)) // size


class Table(NamedTuple):
    """Jobs on the device."""

    words: torch.Tensor
    dtype: np.dtype[Any]
    tasks: int

    def read(self) -> Jobs:
        """The jobs, with what kernels have written into them. It waits for the stream."""
        return self.words.cpu().numpy().view(self.dtype)[:, 0]


class Launcher:
    def __init__(self, device: torch.device) -> None:
        self._compiled = device.type == "cuda"
        if self._compiled and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.device, self.streams = device, streams_for(device)
        self._programs = (
            32 * torch.cuda.get_device_properties(device).multi_processor_count if self._compiled else 2
        )
        self._loaded: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def upload(self, array: Ints) -> torch.Tensor:
        """Does not wait for the device."""
        if array.nbytes > _SMALL_COPY:
            return self.streams.upload(array)
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def shares(self, bags: Ints, size: int) -> Ints:
        """Tasks for jobs whose number of ids only the device knows. Even a few bags may hold many."""
        return np.maximum(blocks(bags, size), self._programs // max(len(bags), 1)) * (bags > 0)

    def table(self, places: Any, tasks: Ints, fields: dict[str, Any]) -> Table:
        """`fields` has a value, or one for each job, for fields of the record `places`. The others are 0."""
        jobs, ends = np.zeros(len(tasks), places.dtype), tasks.cumsum()
        jobs["first_task"], jobs["tasks"] = ends - tasks, tasks
        for name in fields.keys() & places.dtype.fields:
            jobs[name] = fields[name]
        words = self.upload(np.ndarray((len(tasks), len(places.dtype)), np.int64, jobs))
        return Table(words, places.dtype, int(ends[-1]) if len(ends) else 0)

    def run(self, function: Any, places: Any, tasks: Ints, fields: dict[str, Any], **constants: Any) -> Table:
        table = self.table(places, tasks, fields)
        self.launch(function, table.tasks, table.words, constants)
        return table

    def launch(self, function: Any, programs: int, table: torch.Tensor, constants: dict[str, Any]) -> None:
        if not programs:
            return
        if not self._compiled:
            with _interpreting, np.errstate(all="ignore"):
                function.interpreted[(programs,)](table, *table.shape, **constants)
        elif torch.cuda.current_device() != self.device.index:
            with torch.cuda.device(self.device):
                self.launch(function, programs, table, constants)
        elif loaded := self._loaded.get(key := (function.fn, *constants.items())):
            # Finding the compiled kernel anew takes Triton several times as long as its launch.
            loaded[0][programs, 1, 1](table.data_ptr(), *table.shape, *loaded[1])
        else:
            compiled = function[(programs,)](table, *table.shape, **constants)
            self._loaded[key] = compiled, [constants[name] for name in function.arg_names[3:]]
