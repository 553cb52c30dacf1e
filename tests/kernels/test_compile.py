"""What the Triton back end asks of a GPU, checked without one: its launches, and their compiled code."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from forerec.kernels.jobs import COPY, FORMATS, GROUP, INITIALISE, MOVE, POOL, SELECT, SPLIT, UNPACK, jobs_of
from forerec.specs import DataType
from tests.kernels.contract import Bench, Step
from tests.support.peer import import_triton

triton = import_triton()

from triton.backends.compiler import GPUTarget  # noqa: E402

from forerec.kernels.cuda.launch import Launcher  # noqa: E402

PUT = Launcher.put


@pytest.fixture
def launches(monkeypatch):
    """Launches are noted here, and not run."""
    noted = []
    monkeypatch.setattr(
        Launcher,
        "launch",
        lambda self, function, _, numbers, constants: noted.append((function, numbers, constants)),
    )
    monkeypatch.setattr(Launcher, "put", lambda self, words, into=None: torch.from_numpy(words))
    return noted


def route(bench, tables):
    ids, every, kernels = torch.zeros(tables, dtype=torch.int64), np.arange(tables), bench.kernels
    shards, bags = (
        jobs_of(GROUP, tables, first=every, last=every + 1, rows=1),
        bench.bags(ids, [[1]] * tables),
    )
    jobs = jobs_of(SELECT, tables, key=every, rows=1, groups=1, table=every)
    for sequence in (False, True):
        kernels.selector(jobs, tables, sequence, shards, ids)(ids, ids, None, None, 1, True, False, None)
    kernels.grouper(shards)(bags, True, True)
    jobs = jobs_of(SPLIT, tables, first_bag=every, bags=1, groups=1, cell=every)
    kernels.split(jobs, bags, ids, bags.first_id, tables)
    kernels.unpack(jobs_of(UNPACK, tables, bags=1, ids=1), True)


def move(bench, tables):
    bench.kernels.initialise(jobs_of(INITIALISE, tables, count=1, width=20))
    PUT(Launcher(torch.device("cpu")), np.arange(3))
    bench.kernels.copy(jobs_of(COPY, tables, bytes=3))
    bench.kernels.move_rows(jobs_of(MOVE, tables, count=1, bytes=512))


def index(bench, tables):
    keys = bench.kernels.shift(torch.arange(tables), np.arange(tables + 1), np.zeros(tables, np.int64))
    slots, found = bench.kernels.SlotIndex(1), torch.full((1,), -1)
    slots.announce(keys, 1)
    slots.pin(keys, True)
    for _ in range(3):
        slots.insert(*slots.claim(keys[:1], found, 1, 0)[::-3])
    slots.adjust(found, unpin=True, dirty=True)


def look_up(data_type, width, single=False):
    def work(bench, tables):
        bags, out = bench.bags(torch.arange(1), [[1]]), bench.vectors([torch.zeros(1, width)])
        bags.single, jobs = single, jobs_of(POOL, tables, width=width, format=FORMATS[data_type])
        bench.kernels.pooler(jobs)(bags, out)

    return work


def weigh(bench, tables):
    bags, out = bench.bags(torch.arange(1), [[1]]), torch.zeros(1, 128)
    bench.kernels.dots(jobs_of(POOL, tables, width=128), bags, bench.vectors([out]), out)


def train(rule, dtype, width):
    def work(bench, tables):
        step = Step(bench, [width] * tables, [torch.arange(2)] * tables, dtype, weighted=width == 5)
        step.update(rule)

    return work


# Every kernel, format and rule, and both alignments, at least once.
WORK = {
    "route": route,
    "move": move,
    "index": index,
    "single": look_up(DataType.FP32, 128, single=True),
    "dots": weigh,
    "fp32": look_up(DataType.FP32, 128),
    "bf16": look_up(DataType.BF16, 128),
    "fp16": look_up(DataType.FP16, 5),
    "int8": look_up(DataType.INT8, 128),
    "int4": look_up(DataType.INT4, 5),
    "sgd": train("sgd", torch.bfloat16, 5),
    "adagrad": train("adagrad", torch.float32, 5),
    "rowwise_adagrad": train("rowwise_adagrad", torch.float32, 5),
    "adam": train("adam", torch.float32, 128),
    "squares": train("squares", torch.float32, 5),
    "sums": train("sums", torch.float32, 5),
}


@pytest.mark.parametrize("name", WORK)
def test_more_tables_of_one_width_take_no_more_launches(launches, name):
    WORK[name](Bench("interpreter"), 1)
    few = len(launches)
    WORK[name](Bench("interpreter"), 40)
    assert 0 < few == len(launches) - few


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", WORK)
def test_kernels_compile(launches, monkeypatch, name, capability):
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    WORK[name](Bench("interpreter"), 1)
    assert launches
    for function, numbers, constants in launches:
        code = function.warmup(*numbers, grid=(1,), **constants).asm
        assert code["cubin"] and f".target sm_{capability}" in code["ptx"]
        atomics = re.findall(r"\b(?:atom|red)\.\S*", code["ptx"])
        assert not any(re.search(r"\.b?f\d", each) for each in atomics), "their order varies"
        if constants.get("aligned") and not constants.get("form"):
            assert "ld.global.v4" in code["ptx"]
        if function.__name__ == "_initialise":
            assert "mul.rn.f32" in code["ptx"] and "fma." not in code["ptx"]
