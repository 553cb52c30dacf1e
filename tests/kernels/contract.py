"""Inputs for the kernel contract, and plain PyTorch and NumPy versions of what the kernels compute."""

import numpy as np
import pytest
import torch

from forerec.kernels import kernels_for
from forerec.kernels.jobs import FORMATS, UPDATE, address, bag_jobs, jobs_of, starts_of
from forerec.storage.formats import pack, unpack
from tests.support.peer import import_triton

BACK_ENDS = ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
LR, EPS, BETAS, FACTOR, NOISE = 0.1, 1e-3, (0.9, 0.99), 0.5, -(2**62) - 12345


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


def pool_case(bench, data_type, width, lengths, *, weighted=False, mean=False, lead=3):
    """A job whose positions start at `lead`; its output, with a margin of 7s; and what that should become."""
    stored = pack(bench.normal(23, width), data_type, "table")
    ids, weights = bench.integers(23, lead + sum(lengths)), bench.normal(lead + sum(lengths))
    offsets = bench.at(lead + starts_of(np.array(lengths, np.int64)))
    expected = torch.full((len(lengths) + 1, width + 4), 7.0, dtype=torch.float64)
    out = bench.put(expected.float())
    job = bag_jobs(
        1, bags=len(lengths), width=width, source=bench.at(stored), source_stride=stored[0].nbytes,
        format=FORMATS[data_type], index=bench.at(ids), offsets=offsets, weights=bench.at(weights) * weighted,
        mean=offsets * mean, target=address(out), target_stride=out[0].nbytes,
    )  # fmt: skip
    rows = unpack(stored, data_type, width).double()[ids] * (weights[:, None] if weighted else 1)
    sums = rows.new_zeros(len(lengths), width).index_add_(0, owners(lengths), rows[lead:])
    expected[:-1, :width] = sums / (torch.tensor(lengths).clamp(min=1)[:, None] if mean else 1)
    return job, out, expected


class Step:
    """A gradient for each id of some tables, grouped and spread. Row r is in slot ROWS - 1 - r."""

    ROWS = 90

    def __init__(self, bench, widths, ids, dtype=torch.float32, *, weighted=True, margin=0):
        self.bench, self.ids, count = bench, ids, len(widths)
        edges = starts_of(np.array([len(each) for each in ids]))
        self.groups = bench.kernels.group(bench.put(torch.cat(ids)), edges, np.full(count, self.ROWS), False)
        gradients = [bench.normal(len(each), width + margin) for each, width in zip(ids, widths, strict=True)]
        weights = bench.normal(edges[-1]) if weighted else torch.ones(edges[-1])
        self.sources = bench.kernels.empty((int(edges[-1]),), torch.int64)
        self.scales = bench.kernels.empty((int(edges[-1]),)) if weighted else None
        spread = bag_jobs(
            count, bags=np.diff(edges), offsets=bench.at(np.arange(edges[-1] + 1)) + 8 * edges[:-1],
            index=address(self.groups.place), weights=bench.at(weights),
            target=[bench.at(each) for each in gradients], target_stride=4 * (np.array(widths) + margin),
        )  # fmt: skip
        bench.kernels.spread(spread, self.sources, self.scales)
        self.sums = [
            torch.zeros(self.ROWS, width, dtype=torch.float64).index_add_(
                0, ids[t], FACTOR * gradients[t][:, :width].double() * weights[edges[t] : edges[t + 1], None]
            )
            for t, width in enumerate(widths)
        ]
        self.before = [
            [
                bench.normal(self.ROWS, w).to(dtype),
                bench.normal(self.ROWS, w).abs(),
                bench.normal(self.ROWS, w).abs(),
            ]
            for w in widths
        ]
        self.after = [[bench.put(matrix) for matrix in table] for table in self.before]
        matrices, bounds = np.array([[address(m) for m in table] for table in self.after]), self.groups.bounds
        self.jobs = jobs_of(
            UPDATE, count, first=bounds[:-1], last=bounds[1:], width=widths, format=dtype == torch.bfloat16,
            slots=bench.at(self.ROWS - 1 - self.groups.rows) + 8 * bounds[:-1], weights=matrices[:, 0],
            weight_stride=np.array(widths) * dtype.itemsize, state0=matrices[:, 1], state1=matrices[:, 2],
            row_start=2**33, row_step=3, column=6, full_width=2 * np.array(widths), noise=NOISE,
            lr=LR, eps=EPS, beta1=BETAS[0], beta2=BETAS[1],
        )  # fmt: skip

    def update(self, rule, row_squares=None):
        self.bench.kernels.update(
            rule, self.jobs, self.groups, self.sources, self.scales, FACTOR, row_squares
        )

    def squares(self):
        return self.bench.kernels.squares(self.jobs, self.groups, self.sources, self.scales, FACTOR)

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
