"""Host memory that kernels reach."""

import contextlib
import gc
import os
from unittest import mock

import numpy as np
import pytest
import torch

from forerec.kernels import kernels_for, pinning
from forerec.kernels.jobs import COPY, jobs_of
from tests.gpu.support import ON_GPU

DEVICE, MIB = torch.device("cuda", 0), 1 << 20
pytestmark = pytest.mark.skipif(os.uname().sysname != "Linux", reason="CUDA's Triton needs Linux")


@pytest.fixture
def driver(monkeypatch):
    driver = mock.Mock(**{"cuMemHostRegister_v2.return_value": 0})
    monkeypatch.setattr(pinning, "_driver", lambda: driver)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", driver.synchronize)
    return driver


def test_memory_is_pinned_as_it_is_needed_and_unpinned_once_the_device_is_done(driver):
    memory = pinning.PinnedMemory(100 * MIB + 1, DEVICE)
    for needed in (0, 1, 2, 40 * MIB, 100 * MIB + 1):
        memory.reach(needed)
        spans = [call.args[:2] for call in driver.cuMemHostRegister_v2.mock_calls]
        ends = memory.address + np.cumsum([0, *(size for _, size in spans)])
        assert [start for start, _ in spans] == ends[:-1].tolist()
        assert needed <= ends[-1] - memory.address <= min(needed * 9 // 8 + 4 * MIB, 101 * MIB)
    driver.reset_mock()
    del memory
    assert driver.mock_calls == [
        mock.call.synchronize(),
        *(mock.call.cuMemHostUnregister(s) for s, _ in spans),
    ]


def test_a_refusal_to_pin_is_named(driver):
    driver.cuMemHostRegister_v2.return_value = 2
    with pytest.raises(OSError, match=r"could not pin 4,096 bytes of host memory \(error 2\)"):
        pinning.PinnedMemory(4096, DEVICE).reach(1)


@pytest.mark.parametrize("forks", [pytest.param(each, marks=ON_GPU) for each in (False, True)])
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_kernel_writes_across_pinned_stretches_also_after_a_fork(forks):
    if not pinning.reaches_host_memory(DEVICE):
        pytest.skip("this system gives pinned memory other addresses on the device")
    source = torch.randint(256, (20 * MIB,), dtype=torch.uint8, device=DEVICE)
    memory = pinning.PinnedMemory(len(source), DEVICE)
    for end in (1, 9 * MIB, 20 * MIB):
        memory.reach(end)
    if forks and not (child := os.fork()):
        del memory
        gc.collect()
        os._exit(0)
    memory.array[:] = 1
    kernels_for(DEVICE).copy(
        jobs_of(COPY, 1, source=source.data_ptr(), target=memory.address, bytes=20 * MIB)
    )
    assert np.array_equal(source.cpu().numpy(), memory.array)
    assert not forks or os.waitpid(child, 0)[1] == 0
