"""Inputs for the kernel contract, and plain PyTorch and NumPy versions of what the kernels compute."""

import numpy as np
import pytest
import torch

from forerec.kernels import jobs as records
from forerec.kernels import kernels_for
from forerec.kernels.jobs import (
    FORMATS,
    GROUP,
    POOL,
    SETTINGS,
    UPDATE,
    Bags,
    Window,
    address,
    jobs_of,
    starts_of,
)
from forerec.lookup.vectors import vectors_at
from forerec.storage.formats import pack, unpack
from tests.support.peer import import_triton

BACK_ENDS = ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
LR, EPS, BETAS, FACTOR, NOISE = 0.1, 1e-3, (0.9, 0.99), 0.5, -(2**62) - 12345
SEED, STEPS = 2**61 + 5, 6


class Bench:
    """A back end, seeded inputs, and the tensors that jobs point into."""

    def __init__(self, name):
        if name == "cuda" and not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        self.device = torch.device("cuda" if name == "cuda" else "cpu")
        if name == "interpreter":
            import_triton()
            from forerec.kernels.cuda import Backend

            self.kernels = Backend("cpu")
        else:
            self.kernels = kernels_for(self.device)
        self.random, self._kept = np.random.default_rng(0), []

    def put(self, values):
        self._kept.append(torch.as_tensor(values).to(self.device, copy=True))
        return self._kept[-1]

    def at(self, values):
        return address(self.put(values))

    def bags(self, ids, lengths, weights=None):
        """`lengths` has a list for each segment."""
        first_bag = starts_of(np.array([len(own) for own in lengths], np.int64))
        offsets = starts_of(np.array([length for own in lengths for length in own], np.int64))
        weights = None if weights is None else self.put(weights)
        return Bags(
            self.put(ids), self.put(offsets), weights, self.put(first_bag), first_bag, offsets[first_bag]
        )

    def vectors(self, matrices):
        places = np.array([(address(each), 4 * each.stride(0)) for each in matrices], np.int64)
        return vectors_at(self.kernels, *places.T, matrices)

    def normal(self, *shape):
        return torch.from_numpy(self.random.standard_normal(shape, np.float32))

    def integers(self, limit, count):
        return torch.from_numpy(self.random.integers(limit, size=count))


def fault_on_misalignment(monkeypatch):
    """Make the interpreter refuse what a GPU would: a misaligned access, or a false hint of alignment."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def checked(access, mask_at):
        def run(builder, pointers, *arguments):
            size = pointers.get_element_ty().primitive_bitwidth // 8
            assert not (pointers.data % size * arguments[mask_at].data).any(), "a misaligned access"
            return access(builder, pointers, *arguments)

        return run

    def hint(handle, name, values):
        assert name == "tt.divisibility" and not (handle.data % values[0]).any(), "a false hint"

    for mask_at, name in enumerate(["create_masked_load", "create_masked_store"]):
        monkeypatch.setattr(InterpreterBuilder, name, checked(getattr(InterpreterBuilder, name), mask_at))
    monkeypatch.setattr(TensorHandle, "set_attr", hint)


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual.cpu().double(), expected.double(), rtol=tolerance, atol=tolerance)


def owners(lengths):
    """Each position's bag."""
    return torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths, dtype=torch.int64))


def check_pool(bench, cases, *, weighted=False, single=False):
    """Pool a segment for each (data type, width, lengths, mean), into outputs with a margin of 7s."""
    lengths = [case[2] for case in cases]
    ids = bench.integers(23, sum(map(sum, lengths)))
    weights = bench.normal(len(ids)) if weighted else torch.ones(len(ids))
    bags = bench.bags(ids, lengths, weights if weighted else None)
    bags.single, jobs, outs, expected = single, [], [], []
    for s, (data_type, width, own, mean) in enumerate(cases):
        stored, part = pack(bench.normal(23, width), data_type, "table"), slice(*bags.first_id[s : s + 2])
        expected.append(torch.full((len(own) + 1, width + 4), 7.0, dtype=torch.float64))
        outs.append(bench.put(expected[-1].float()))
        fields = {"format": FORMATS[data_type], "source": bench.at(stored), "source_stride": stored[0].nbytes}
        jobs.append(jobs_of(POOL, 1, segment=s, place=s, width=width, mean=mean, **fields))
        rows = unpack(stored, data_type, width).double()[ids[part]] * weights[part, None]
        sums = rows.new_zeros(len(own), width).index_add_(0, owners(own), rows)
        expected[-1][:-1, :width] = sums / (torch.tensor(own).clamp(min=1)[:, None] if mean else 1)
    bench.kernels.pooler(np.concatenate(jobs))(bags, bench.vectors(outs))
    for out, wanted in zip(outs, expected, strict=True):
        close(out, wanted)
    return outs


class Step:
    """A gradient for each bag, of `size` ids, in some tables. Row r is in slot ROWS - 1 - r."""

    ROWS = 90

    def __init__(self, bench, widths, ids, dtype=torch.float32, *, weighted=True, margin=0, size=1):
        self.bench, self.ids, count, kernels = bench, ids, len(widths), bench.kernels
        lengths = [[len(bag) for bag in each.split(size)] if len(each) else [] for each in ids]
        weights = bench.normal(sum(map(len, ids))) if weighted else torch.ones(sum(map(len, ids)))
        self.bags = bench.bags(torch.cat(ids), lengths, weights if weighted else None)
        self.shards = jobs_of(GROUP, count, first=range(count), last=range(1, count + 1), rows=self.ROWS)
        self.groups = kernels.grouper(self.shards)(self.bags, True, False)
        gradients = [
            bench.normal(len(own), width + margin) for own, width in zip(lengths, widths, strict=True)
        ]
        self.gradients, self.sums = bench.vectors([bench.put(each) for each in gradients]), []
        for t, width in enumerate(widths):
            means = (gradients[t][:, :width].double() / torch.tensor(lengths[t])[:, None])[owners(lengths[t])]
            means *= FACTOR * weights[slice(*self.bags.first_id[t : t + 2]), None]
            self.sums.append(means.new_zeros(self.ROWS, width).index_add_(0, ids[t], means))
        self.before = [
            [bench.normal(self.ROWS, w).to(dtype), *(bench.normal(self.ROWS, w).abs() for _ in range(2))]
            for w in widths
        ]
        self.after = [[bench.put(matrix) for matrix in table] for table in self.before]
        matrices = np.array([[address(m) for m in table] for table in self.after])
        self.jobs = jobs_of(
            UPDATE, count, first=range(count), last=range(1, count + 1), rows=self.ROWS, shard=range(count),
            mean=size > 1, width=widths, format=dtype == torch.bfloat16, weights=matrices[:, 0],
            weight_stride=np.array(widths) * dtype.itemsize, state0=matrices[:, 1], state1=matrices[:, 2],
            table=1, row_start=2**33, row_step=3, column=6, full_width=2 * np.array(widths),
        )  # fmt: skip
        self.unique = sum(len(each.unique()) for each in ids)
        self.window = Window(0, self.unique, self.ROWS - 1 - self.groups.rows[: self.unique], None)
        self.settings = jobs_of(SETTINGS, 2, seed=SEED, lr=[0, LR], eps=EPS, beta1=BETAS[0], beta2=BETAS[1])

    def run(self, action, window=None, squares=None, grouped=True):
        step = records.Step(self.bench.at(records.words_of(self.settings)), self.bench.at([0, STEPS - 2]), 2)
        kernel = self.bench.kernels.updater(action, self.jobs, self.shards)
        kernel(self.bags, self.groups if grouped else None, self.gradients, FACTOR, window, step, squares)

    def update(self, rule, row_squares=None):
        self.run(rule, self.window, row_squares)

    def squares(self):
        self.run("squares", squares=(result := self.bench.kernels.zeros((self.unique,))))
        return result

    def expected(self, rule, table, square_factor=1):
        """The weights and both state matrices. Row-wise state is the start of the first."""
        weights, first, second = (matrix.double() for matrix in self.before[table])
        rows = self.ids[table].unique()
        slots, step = self.ROWS - 1 - rows, self.sums[table][rows]
        if rule == "adagrad":
            first[slots] += step**2
            step = step / (first[slots].sqrt() + EPS)
        elif rule == "rowwise_adagrad":
            first.view(-1)[slots] += square_factor * (step**2).mean(1) / 2
            step = step / (first.view(-1)[slots, None].sqrt() + EPS)
        elif rule == "adam":
            first[slots] = BETAS[0] * first[slots] + (1 - BETAS[0]) * step
            second[slots] = BETAS[1] * second[slots] + (1 - BETAS[1]) * step**2
            step = first[slots] / (second[slots].sqrt() + EPS)
            step *= (1 - BETAS[1] ** (STEPS + 1)) ** 0.5 / (1 - BETAS[0] ** (STEPS + 1))
        weights[slots] -= LR * step
        return weights, first, second


def noise(seed, rows, columns):
    """uint32 [rows, columns]: SplitMix64 of the row, hashed with the column."""
    key = np.uint64(seed % 2**64) + np.asarray(rows, np.uint64)[:, None] * 0x9E3779B97F4A7C15
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        key = (key ^ key >> shift) * factor
    x = key.astype(np.uint32) + np.asarray(columns, np.uint32) * 0x9E3779B9
    x = (x ^ x >> 16) * 0x21F0AAAD ^ (key >> 32).astype(np.uint32)
    x = (x ^ x >> 15) * 0x735A2D97
    return x ^ x >> 15
