"""How many threads a kernel may use, and torch's own pool of them."""

import ctypes
import functools
import threading
from pathlib import Path
from typing import Any

import torch

PARALLEL_WORK = 2048  # The ids or rows from which more threads are worth waking.


class _Local(threading.local):
    count: Any = torch.get_num_threads


threads_here = _Local()  # Its `count()` is how many threads a kernel that this thread calls may use.


def run_serially() -> None:
    """Keep this thread's kernels and torch operations on this thread, so that it leaves the cores alone."""
    threads_here.count = lambda: 1
    torch.get_num_threads()  # Torch sets a thread's count on first use, which would undo the next line.
    if limit := _openmp("omp_set_num_threads"):
        limit(1)


@functools.cache
def openmp_team() -> Any:
    """The entry to torch's OpenMP pool, or None in a build of torch that has none."""
    if team := _openmp("GOMP_parallel"):
        team.argtypes, team.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return team


def _openmp(name: str) -> Any:
    libraries = (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*")
    return next((getattr(ctypes.CDLL(str(library)), name, None) for library in libraries), None)
