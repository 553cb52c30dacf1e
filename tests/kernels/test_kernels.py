import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import forerec as fr
from forerec.kernels import cpu
from forerec.kernels.cpu import launch
from forerec.kernels.jobs import GROUP, jobs_of
from tests.kernels.contract import Bench
from tests.support.tables import OPTIMIZERS, one_table, random_features, threads, train, weights_of


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("seed", range(12))
def test_grouping_is_a_stable_sort_of_each_tables_ids(seed, count):
    rng = np.random.default_rng(seed)
    limits = rng.choice([1, 2, 1000, 2**22, 2**32, 2**32 + 1, 2**56], size=rng.integers(1, 4))
    parts = [rng.choice(rng.integers(limit, size=300), rng.choice([0, 1, 40, 5000])) for limit in limits]
    edges = np.cumsum([0, *map(len, parts)])
    with threads(count):
        bags = Bench("cpu").bags(np.concatenate(parts), [[1] * len(ids) for ids in parts])
        jobs = jobs_of(GROUP, len(parts), first=range(len(parts)), last=range(1, len(parts) + 1), rows=limits)
        groups = cpu.grouper(jobs)(bags, True, True)
    assert groups.starts[groups.bounds[-1]] == edges[-1]
    for table, ids in enumerate(parts):
        (low, high), own = groups.bounds[table : table + 2].tolist(), slice(*edges[table : table + 2])
        unique, inverse, sizes = np.unique(ids, return_inverse=True, return_counts=True)
        assert groups.rows[low:high].tolist() == unique.tolist()
        assert groups.starts[low : high + 1].diff().tolist() == sizes.tolist()
        assert (groups.inverse[own] - low).tolist() == inverse.tolist()
        assert groups.members[own].tolist() == ((table << 32) + ids.argsort(kind="stable")).tolist()


def trained(rule, data_type):
    model = one_table(3000, 85, data_type=data_type, pooling=fr.PoolingType.MEAN)
    optimizer = OPTIMIZERS[rule](model, lr=0.1)
    norms = []
    for seed in range(2):
        output = model(random_features(seed, {"x": 3000}, samples=1500, longest=8)).values()
        output.backward(output.detach() - 1)
        norms.append(fr.clip_grad_norm_(model, 1.0))
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model), norms


@pytest.mark.parametrize(
    ("rule", "data_type"), [*((rule, fr.DataType.FP32) for rule in OPTIMIZERS), ("adam", fr.DataType.BF16)]
)
def test_the_thread_count_changes_no_bit(rule, data_type):
    with threads(1):
        expected = trained(rule, data_type)
    for count in (2, 5):
        with threads(count):
            torch.testing.assert_close(trained(rule, data_type), expected, rtol=0, atol=0)


def test_a_torch_without_openmp_gives_the_same_result(monkeypatch):
    with threads(3):
        expected = trained("sgd", fr.DataType.FP32)
        monkeypatch.setattr(launch, "openmp_team", lambda: None)
        torch.testing.assert_close(trained("sgd", fr.DataType.FP32), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("with_dense", "count", "width"), [*itertools.product((True, False), (1, 2, 7), (1, 21, 150))]
)
def test_the_dot_interaction_equals_a_batched_product_in_value_and_gradient(with_dense, count, width):
    torch.manual_seed(count * width)
    dense, sparse = (
        torch.randn(70, width, requires_grad=True),
        torch.randn(70, count, width, requires_grad=True),
    )
    vectors = torch.cat([dense[:, None], sparse], 1) if with_dense else sparse
    rows, columns = torch.triu_indices(vectors.shape[1], vectors.shape[1], 1)
    pairs = (vectors @ vectors.mT)[:, rows, columns]
    expected = torch.cat([dense, pairs], 1) if with_dense else pairs
    found = fr.dot_interaction(dense if with_dense else None, sparse)
    inputs, gradient = [sparse, dense][: 1 + with_dense], torch.randn_like(expected)
    torch.testing.assert_close(
        (found, torch.autograd.grad(found, inputs, gradient)),
        (expected, torch.autograd.grad(expected, inputs, gradient)),
        rtol=1e-4,
        atol=1e-4,
    )


def test_first_values_are_uniform_uncorrelated_and_the_same_in_every_release():
    table = one_table(20_000, 21, weight_init_min=-1.0, weight_init_max=3.0).tables[0]
    table.reset(7)
    values = table.weight.detach()
    assert values.min() >= -1 and values.max() < 3
    assert (values.histc(8, -1, 3) / values.numel() - 1 / 8).abs().max() < 0.003
    assert (torch.corrcoef(torch.cat([values[1:], values[:-1]], 1).T) - torch.eye(42)).abs().max() < 0.04

    def plain(row, column):
        x = (7 + row * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            x = (x ^ x >> shift) * factor % 2**64
        y = (x + column * 0x9E3779B9) % 2**32
        y = (y ^ y >> 16) * 0x21F0AAAD % 2**32 ^ x >> 32
        y = (y ^ y >> 15) * 0x735A2D97 % 2**32
        return ((y ^ y >> 15) >> 8) / 2**24 * 4 - 1

    assert values[12_345].tolist() == [plain(12_345, column) for column in range(21)]


def test_a_second_start_compiles_nothing():
    model = one_table()
    train(model, fr.optim.SGD(model), [random_features(0, {"x": 10})])
    program = (
        "import sys, forerec as fr; from tests.support.tables import *; model = one_table();"
        "train(model, fr.optim.SGD(model), [random_features(0, {'x': 10})]);"
        "assert 'torch._dynamo' not in sys.modules"
    )
    environment = {**os.environ, "NUMBA_DEBUG_CACHE": "1"}
    log = subprocess.run(
        [sys.executable, "-c", program], env=environment, check=True, stdout=subprocess.PIPE
    ).stdout
    assert b"data loaded" in log
    assert b"data saved" not in log


def test_a_buffer_serves_again_only_after_its_last_view_is_gone():
    first = cpu.empty((300_000,))
    address, view = first.data_ptr(), first[10:].detach()
    del first
    second = cpu.empty((300_000,))
    assert second.data_ptr() != address
    del view
    assert cpu.empty((299_000,)).data_ptr() == address


def test_with_no_writable_cache_kernels_still_compile_and_say_so():
    script = """
from numba.core import caching
def refuse(self):
    raise PermissionError
caching._CacheLocator.ensure_cache_path = refuse
import torch, forerec.data
from forerec.kernels import cpu
from forerec.kernels.jobs import COPY, jobs_of
source, target = torch.tensor([0, 2, 5]), torch.zeros(3, dtype=torch.int64)
cpu.copy(jobs_of(COPY, 1, source=source.data_ptr(), target=target.data_ptr(), bytes=24))
print(target.tolist())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr.count("Set NUMBA_CACHE_DIR")) == ("[0, 2, 5]\n", 1), done.stderr
