"""How many threads a kernel may use, and torch's own pool of them."""

import ctypes
import functools
import threading
from pathlib import Path
from typing import Any

import torch


class _Local(threading.local):
    serial = False


_local = _Local()


def thread_count() -> int:
    return 1 if _local.serial else torch.get_num_threads()


def run_serially() -> None:
    """Keep this thread's kernels and torch operations on this thread, so that it leaves the cores alone."""
    _local.serial = True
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
