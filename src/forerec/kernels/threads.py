"""How many threads a kernel may use."""

import threading

import torch

_local = threading.local()


def run_serially() -> None:
    """Keep the calling thread's kernels on that thread, so that background work leaves the cores alone."""
    _local.serial = True


def thread_count() -> int:
    return 1 if getattr(_local, "serial", False) else torch.get_num_threads()
