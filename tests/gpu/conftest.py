import threading
import warnings

import pytest
import torch

from tests.gpu.stand_in import stand_in
from tests.gpu.support import ON_GPU


@pytest.fixture
def recorder():
    with stand_in() as recorder:
        yield recorder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def device(request):
    """On the CPU too, so that these tests' own code runs where there is no GPU."""
    return request.param


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=ON_GPU)])
def gpu(request):
    """A real GPU, or the stand-in, which must then have found nothing wrong."""
    if request.param == "cuda":
        yield request.param
        return
    with stand_in() as recorder:
        yield request.param
    assert recorder.races == set()
    assert recorder.early_reuses() == set()


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=ON_GPU)])
def host_waits(request):
    """A list that grows whenever the loop, as opposed to a lane, waits for the device."""
    if request.param == "stand-in":
        yield request.getfixturevalue("recorder").host_waits
        return
    waits = []

    def note(message, *_):
        if "synchronizing" in str(message) and not threading.current_thread().name.startswith("forerec-"):
            waits.append(str(message))

    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note
        yield waits
    torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=ON_GPU)])
def graphs(request):
    """A real GPU, or the stand-in with Triton's own kernels, on which graphs can be captured."""
    if request.param == "cuda":
        yield None
        return
    with stand_in(triton=True) as recorder:
        yield recorder
