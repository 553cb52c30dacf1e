"""Defines kernels that can be both compiled and interpreted, and launches them over a table of jobs.

Every kernel is `body(table, jobs, stride, *constants)`. A row of the table is a job's first task, its number
of tasks, and its fields, each a 64-bit word. A program does one task.
"""

import collections
import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.jit import JITFunction

from forerec.kernels.jobs import Ints, Jobs

_interpreting = threading.Lock()  # The interpreter patches Triton's modules while it runs.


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


def record(names: str) -> Any:
    """A constant whose attributes are the places of these fields in a job."""
    fields = ["first_task", "tasks", *names.split()]
    places: Any = collections.namedtuple("Places", fields)(*range(len(fields)))
    constant = tl.constexpr(places)
    vars(constant).update(places._asdict())  # The compiler looks inside a constant; the interpreter does not.
    return constant


def fields_of(jobs: Jobs) -> dict[str, Any]:
    return {name: jobs[name] for name in jobs.dtype.names or ()}


def blocks(count: Any, size: Any) -> Any:
    return -(-count // int(size))


class Launcher:
    def __init__(self, device: torch.device) -> None:
        self._compiled = device.type == "cuda"
        if self._compiled and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.device = device
        self._programs = (
            8 * torch.cuda.get_device_properties(device).multi_processor_count if self._compiled else 2
        )

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def upload(self, array: Ints) -> torch.Tensor:
        """Does not wait: torch keeps the pinned copy from reuse until the stream has read it."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self._compiled else tensor

    def shares(self, bags: Ints, size: Any) -> Ints:
        """Tasks for jobs whose number of ids only the device knows. Even a few bags may hold many."""
        return np.maximum(blocks(bags, size), self._programs // max(len(bags), 1)) * (bags > 0)

    def run(self, function: Any, places: Any, tasks: Ints, fields: dict[str, Any], **constants: Any) -> None:
        """Launch once. `fields` has a value, or one for each job, for every field of the record `places`."""
        ends, names = tasks.cumsum(), places.value._fields
        if not len(ends) or not ends[-1]:
            return
        table = np.empty((len(tasks), len(names)), np.int64)
        table[:, 0], table[:, 1] = ends - tasks, tasks
        for column, name in enumerate(names[2:], 2):
            value = np.asarray(fields[name])
            table[:, column] = value.view(np.int64) if value.dtype == np.float64 else value
        self.launch(function, int(ends[-1]), self.upload(table), constants)

    def launch(self, function: Any, programs: int, table: torch.Tensor, constants: dict[str, Any]) -> None:
        if self._compiled:
            with torch.cuda.device(self.device):
                function[(programs,)](table, *table.shape, **constants)
        else:
            with _interpreting, np.errstate(all="ignore"):
                function.interpreted[(programs,)](table, *table.shape, **constants)
