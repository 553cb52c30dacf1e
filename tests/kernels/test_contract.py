"""What every back end's kernels must compute, on odd shapes."""

import itertools
from typing import get_args

import numpy as np
import pytest
import torch

from forerec.kernels.jobs import (
    COPY,
    INITIALISE,
    MOVE,
    SELECT,
    SPLIT,
    UNPACK,
    Bags,
    address,
    bag_jobs,
    jobs_of,
    starts_of,
)
from forerec.specs import DataType, Rule
from tests.kernels.contract import (
    BACK_ENDS,
    NOISE,
    Bench,
    Step,
    close,
    fault_on_misalignment,
    noise,
    owners,
    pool_case,
)

LENGTHS = [0, 1, 5, 0, 2, 3, 0]


@pytest.fixture(params=BACK_ENDS)
def bench(request, monkeypatch):
    bench = Bench(request.param)
    if request.param == "interpreter":
        fault_on_misalignment(monkeypatch)
    return bench


def check_pool(bench, cases, *other_jobs):
    bench.kernels.pool(np.concatenate([*(job for job, _, _ in cases), *other_jobs]))
    for _, out, expected in cases:
        close(out, expected)


@pytest.mark.parametrize("widths", [(1, 5, 7, 133), (8, 4, 24)], ids=["odd", "aligned"])
def test_pool_sums_bags_of_every_format_and_writes_nothing_else(bench, widths):
    cases = [
        pool_case(bench, data_type, width, LENGTHS, weighted=n % 2, mean=n // 2 % 2)
        for first, data_type in enumerate(DataType)
        for n, width in enumerate(widths, first)
    ]
    check_pool(
        bench, [*cases, pool_case(bench, DataType.FP32, 8, []), pool_case(bench, DataType.FP32, 8, [2] * 131)]
    )


@pytest.mark.parametrize("data_type", [DataType.FP32, DataType.INT4])
def test_pool_sums_long_bags_among_short_ones(bench, data_type):
    cases = [
        pool_case(bench, data_type, 7, [64, 1, 65, 127, 0, 128, 3, 700, 129], weighted=True, lead=61),
        pool_case(bench, data_type, 6, [2, 191, 64], mean=True),
    ]
    check_pool(bench, cases)


def test_pool_sums_random_mixtures_of_lengths(bench):
    lengths = bench.random.choice([0, 1, 2, 64, 65, 127, 128, 129, 300], (3, 8)).tolist()
    leads = bench.random.integers(200, size=3).tolist()
    check_pool(
        bench,
        [
            pool_case(bench, DataType.BF16, 8, own, lead=lead)
            for own, lead in zip(lengths, leads, strict=True)
        ],
    )


def test_pool_sums_a_bag_of_many_thousands(bench):
    check_pool(bench, [pool_case(bench, DataType.FP32, 3, [1, 16_600, 70], mean=True)])


def test_pool_sums_long_bags_among_thousands_of_jobs(bench):
    """So many jobs leave each few slots for partial sums."""
    cases = [pool_case(bench, DataType.FP32, 8, own, mean=True) for own in ([70, 4400, 2, 150], [200, 1])]
    idle = cases[0][0].repeat(9000)
    idle["bags"] = 0
    check_pool(bench, cases, idle)


def test_a_bags_sum_has_the_same_bits_wherever_it_lies(bench):
    rows, ids = bench.normal(50, 12), bench.integers(50, 333)
    out = bench.put(torch.zeros(2, 12))
    jobs = bag_jobs(
        2, bags=1, width=12, source=bench.at(rows), source_stride=48, target=address(out) + np.array([0, 48]),
        index=[bench.at(ids), bench.at(torch.cat([ids[:37], ids]))],
        offsets=[bench.at([0, 333]), bench.at([37, 370])],
    )  # fmt: skip
    bench.kernels.pool(jobs)
    close(out[0], rows.double()[ids].sum(0))
    assert torch.equal(out[0], out[1])


@pytest.mark.parametrize("data_type", DataType, ids=str)
def test_a_promise_of_single_ids_changes_no_bit(bench, data_type):
    job, out, expected = pool_case(bench, data_type, 12, [1] * 70, weighted=True, mean=True)
    bench.kernels.pool(job)
    summed = out.clone()
    out[:-1, :12], job["single"] = 0, True
    bench.kernels.pool(job)
    close(out, expected)
    assert torch.equal(out, summed)


@pytest.mark.parametrize("name", BACK_ENDS[1:])
@pytest.mark.parametrize("sequence", [False, True])
def test_select_promises_single_ids_just_if_every_bag_has_one(name, sequence):
    bench, promises = Bench(name), set()
    for lengths in itertools.product([1, 2], [0, 1], [1, 2], [1]):
        offsets = starts_of(np.array(lengths))
        given = bench.put(torch.arange(offsets[-1])), bench.put(offsets), offsets[::2], None, 2, sequence
        for padding in (-1, 0):
            jobs = jobs_of(SELECT, 2, key=[0, 1], rows=9, padding=padding, groups=1)
            bags = bench.kernels.select(jobs, *given)[0]
            assert bags.single == bool(bags.offsets.diff().eq(1).all())
            promises.add(bags.single)
    assert promises == {False, True}


def test_pool_takes_fixed_lengths_and_whole_addresses(bench):
    rows, out = bench.put(bench.normal(12, 5)), bench.put(torch.zeros(2, 4, 5))
    picked = torch.tensor([11, 0, 3, 3])
    jobs = bag_jobs(
        2, bags=4, width=5, source=[address(rows), 0], source_stride=[20, 1], length=[3, 1],
        index=[0, bench.at(address(rows) + 20 * picked)],
        target=[address(each) for each in out], target_stride=20,
    )  # fmt: skip
    bench.kernels.pool(jobs)
    close(out, torch.stack([rows.cpu().view(4, 3, 5).sum(1), rows.cpu()[picked]]))


def test_offsets_beyond_32_bits_reach_their_rows(bench):
    rows, far = bench.normal(3, 4), 2**33
    out, moved = bench.put(torch.zeros(3, 4)), bench.put(torch.zeros(3, 4))
    shared = {"source": bench.at(rows) - 16 * far, "source_stride": 16, "target_stride": 16}
    index = bench.at(far + torch.arange(3))
    bench.kernels.pool(bag_jobs(1, bags=3, width=4, index=index, target=address(out), **shared))
    bench.kernels.move_rows(
        jobs_of(MOVE, 1, count=3, bytes=16, source_index=index, target=address(moved), **shared)
    )
    assert torch.equal(out.cpu(), rows) and torch.equal(moved.cpu(), rows)


def test_spread_notes_each_ids_gradient_and_factor(bench):
    lengths = [*LENGTHS, 1500, 1]
    count, bags = sum(lengths), owners(lengths)
    place, weights = torch.from_numpy(bench.random.permutation(count)), bench.normal(count)
    offsets = bench.at(starts_of(np.array(lengths))) + np.array([0, 8 * 3])
    jobs = bag_jobs(
        2, bags=[3, 6], offsets=offsets, index=bench.at(place.int()), weights=[bench.at(weights), 0],
        mean=offsets * [0, 1], target=[2**40, 2**40 + 3 * 2**31], target_stride=2**31, scale=0.25,
    )  # fmt: skip
    sources, scales = bench.kernels.empty((count,), torch.int64), bench.kernels.empty((count,))
    bench.kernels.spread(jobs, sources, scales)
    assert torch.equal(sources.cpu()[place], 2**40 + 2**31 * bags)
    close(scales.cpu()[place], 0.25 * torch.where(bags < 3, weights, 1 / torch.tensor(lengths)[bags]), 1e-7)


@pytest.mark.parametrize("width", [3, 36])
def test_dots_are_the_gradients_of_the_weights(bench, width):
    lengths = [*LENGTHS, 200]
    rows, gradients, ids = (
        bench.normal(9, width),
        bench.normal(len(lengths), width),
        bench.integers(9, sum(lengths)),
    )
    out, offsets = bench.kernels.zeros((len(ids),)), bench.at(starts_of(np.array(lengths)))
    jobs = bag_jobs(
        1, bags=len(lengths), width=width, source=bench.at(rows), source_stride=4 * width,
        index=bench.at(ids), offsets=offsets, mean=offsets, weights=address(out), target=bench.at(gradients),
        target_stride=4 * width,
    )  # fmt: skip
    bench.kernels.dots(jobs)
    bags = owners(lengths)
    close(out, (rows[ids] * gradients[bags]).sum(1) / torch.tensor(lengths)[bags])


def hot_ids(bench):
    """For three tables: cold ids around two hot ones, none at all, and one hot id."""
    mixed = torch.cat([bench.integers(Step.ROWS, 120), torch.full((200,), 40), torch.full((70,), 41)])
    return [mixed[bench.random.permutation(len(mixed))], mixed[:0], torch.full((130,), 5)]


@pytest.mark.parametrize("rule", get_args(Rule))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("widths", [(5, 7, 35), (12, 16, 16)], ids=["odd", "aligned"])
def test_update_follows_each_rule_on_touched_rows_only(bench, rule, dtype, widths):
    step = Step(bench, widths, hot_ids(bench), dtype, weighted=widths[0] == 5)
    step.update(rule)
    for table, (weights, *state) in enumerate(step.after):
        expected = step.expected(rule, table)
        close(weights, expected[0], 1e-4 if dtype == torch.float32 else 2**-7)
        close(torch.stack(state), torch.stack(expected[1:]))


@pytest.mark.parametrize("name", [BACK_ENDS[0], BACK_ENDS[2]])
def test_a_large_update_of_hot_ids_is_right_and_repeats_bit_for_bit(name):
    results = []
    for bench in (Bench(name), Bench(name)):
        ids = [torch.from_numpy(bench.random.zipf(1.5, count) % Step.ROWS) for count in (100_001, 7, 30_000)]
        step = Step(bench, (128, 128, 100), ids)
        step.update("sgd")
        for table in range(3):
            close(step.after[table][0], step.expected("sgd", table)[0], 1e-3)
        results.append([matrices[0] for matrices in step.after])
    assert all(map(torch.equal, *results))


def test_update_reads_gradients_that_are_less_aligned_than_its_rows(bench):
    step = Step(bench, [8], [bench.integers(Step.ROWS, 30)], margin=1)
    step.update("sgd")
    close(step.after[0][0], step.expected("sgd", 0)[0])


def test_squares_measure_each_row_and_can_stand_in_for_a_shards_own(bench):
    step = Step(bench, (5, 7, 8), hot_ids(bench))
    squares = step.squares()
    close(
        squares,
        torch.cat([(sums[ids.unique()] ** 2).sum(1) for sums, ids in zip(step.sums, step.ids, strict=True)]),
    )
    step.update("rowwise_adagrad", 3 * squares)
    for table, matrices in enumerate(step.after):
        close(torch.stack(matrices), torch.stack(step.expected("rowwise_adagrad", table, square_factor=3)))


def test_bfloat16_is_rounded_by_the_noise_of_its_row_and_column(bench):
    step = Step(bench, [21], [torch.arange(Step.ROWS)], torch.bfloat16, weighted=False)
    step.jobs["lr"] = 2**-6  # The products are exact, so fused and separate operations agree.
    step.after[0][0][0, :2] = torch.tensor([torch.nan, torch.inf])
    step.update("sgd")
    exact = step.before[0][0].flip(0).float() - 2**-6 * step.sums[0].float()
    bits = noise(NOISE, 2**33 + 3 * np.arange(Step.ROWS), 6 + np.arange(21))
    expected = torch.from_numpy(
        ((exact.numpy().view(np.uint32) + (bits >> 16)) & 0xFFFF0000).view(np.float32)
    ).flip(0)
    expected[0, :2] = torch.tensor([torch.nan, torch.inf])
    torch.testing.assert_close(step.after[0][0].cpu().float(), expected, rtol=0, atol=0, equal_nan=True)


def test_first_values_have_the_same_bits_everywhere(bench):
    rows = np.array([5, 2**40, 0, 77])
    outs = [bench.put(torch.zeros(4, 133)), bench.put(torch.zeros(70, 3))]
    jobs = jobs_of(
        INITIALISE, 2, count=[4, 70], width=[133, 3], rows=[bench.at(rows), 0], row_start=9, row_step=2,
        column=11, seed=NOISE, target=[address(out) for out in outs], low=-0.3, high=0.41,
    )  # fmt: skip
    bench.kernels.initialise(jobs)
    for out, ids in zip(outs, (rows, np.arange(70)), strict=True):
        uniform = (noise(NOISE, 9 + 2 * ids, 11 + np.arange(out.shape[1])) >> 8).astype(np.float32) / 2**24
        assert np.array_equal(out.cpu().numpy(), uniform * np.float32(0.41 + 0.3) + np.float32(-0.3))


@pytest.mark.parametrize("unit", [1, 4, 16])
def test_copy_and_move_rows_move_exactly_their_bytes(bench, unit):
    source = bench.integers(256, (50, 90 * unit)).to(torch.uint8)
    start, flat, expected = (
        bench.at(source),
        bench.put(torch.zeros_like(source).view(-1)),
        torch.zeros_like(source),
    )
    spans = unit * np.array([(1, 0, 3), (0, 3, 0), (7, 5, 4001)])
    bench.kernels.copy(
        jobs_of(COPY, 3, source=start + spans[:, 0], target=address(flat) + spans[:, 1], bytes=spans[:, 2])
    )
    for origin, to, size in spans:
        expected.view(-1)[to : to + size] = source.view(-1)[origin : origin + size]
    assert torch.equal(flat.cpu(), expected.view(-1))

    index, out, expected = (
        bench.random.permutation(50)[:37],
        bench.put(torch.zeros_like(source)),
        expected.zero_(),
    )
    jobs = jobs_of(
        MOVE, 2, count=37, bytes=[71 * unit, 3 * unit], source=start, source_stride=90 * unit,
        source_index=[bench.at(index), 0], target=address(out) + np.array([0, 80 * unit]),
        target_stride=90 * unit, target_index=[0, bench.at(index)],
    )  # fmt: skip
    bench.kernels.move_rows(jobs)
    expected[:37, : 71 * unit], expected[index, 80 * unit : 83 * unit] = (
        source[index, : 71 * unit],
        source[:37, : 3 * unit],
    )
    assert torch.equal(out.cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_scan_gives_offsets_and_flags_bad_lengths(bench, dtype):
    def scan(lengths, keys, stride):
        offsets, edges = bench.kernels.scan(bench.put(torch.tensor(lengths, dtype=dtype)), keys, stride)
        return offsets.tolist(), edges.tolist()

    assert scan([2, 0, 1, 0, 2**31 - 1, 4], 2, 3) == (
        [0, 2, 2, 3, 3, 2**31 + 2, 2**31 + 6],
        [0, 3, 2**31 + 6],
    )
    assert scan([], 2, 0) == ([0], [0, 0, 0])
    assert scan([2, -1, 1, 0], 2, 2)[1][-1] == -1
    if dtype == torch.int64:
        assert scan([2**62] * 4, 1, 4)[1][-1] == -1


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize(("padding", "weighted"), [(-1, False), (-1, True), (2, True), (0, False)])
def test_select_copies_renumbers_and_drops_padding(bench, sequence, padding, weighted):
    lengths = np.array([[3, 0, 600], [0, 0, 0], [1, 2, 4]])
    values, weights, offsets = bench.integers(5, 610), bench.normal(610), starts_of(lengths.ravel())
    jobs = jobs_of(
        SELECT,
        4,
        key=[2, 1, 0, 2],
        rows=[5, 5, 7, 5],
        padding=[-1, padding, padding, -1],
        groups=[1, 1, 3, 2],
    )
    bags, origin, faults = bench.kernels.select(
        jobs,
        bench.put(values),
        bench.put(offsets),
        offsets[::3],
        bench.put(weights) if weighted else None,
        3,
        sequence,
    )
    ids, kept, ends, first_bag, first_id = [], [], [0], [0], [0]
    for key, rows, pad, groups, _ in jobs.tolist():
        cuts = (
            range(offsets[3 * key], offsets[3 * key + 3] + 1) if sequence else offsets[3 * key : 3 * key + 4]
        )
        for low, high in itertools.pairwise(cuts):
            own = [j for j in range(low, high) if values[j] != pad]
            ids += [value % groups * -(-rows // groups) + value // groups for value in values[own].tolist()]
            kept += own
            ends.append(len(ids))
        first_bag.append(len(ends) - 1)
        first_id.append(len(ids))
    assert (bags.ids.tolist(), bags.offsets.tolist()) == (ids, ends)
    assert (bags.first_bag.tolist(), bags.first_id.tolist(), faults.any()) == (first_bag, first_id, False)
    if weighted:
        assert origin.tolist() == kept and torch.equal(bags.weights.cpu(), weights[kept])


def test_select_names_the_jobs_with_an_id_out_of_range(bench):
    values, edges = bench.put([0, 4, 5, 1, -1, 2, 2**32, 0]), np.arange(0, 9, 2)
    jobs = jobs_of(SELECT, 4, key=range(4), rows=5, padding=-1, groups=2)
    assert bench.kernels.select(jobs, values, bench.put(edges), edges, None, 1, False)[2].tolist() == [
        0,
        1,
        1,
        1,
    ]


@pytest.mark.parametrize("limit", [30, 2**40, 2**62])
@pytest.mark.parametrize("sizes", [(0, 300, 0, 1, 41, 0), (0, 0), (1,)], ids=str)
def test_group_sorts_each_table_stably(bench, limit, sizes):
    edges = starts_of(np.array(sizes))
    ids = limit - 1 - bench.integers(3, edges[-1]) * (limit // 3 - 1)
    groups = bench.kernels.group(bench.put(ids), edges, np.full(len(sizes), limit), True)
    keys = list(zip(owners(sizes).tolist(), ids.tolist(), strict=True))
    order, unique = sorted(range(len(keys)), key=keys.__getitem__), sorted(set(keys))
    assert groups.rows.tolist() == [row for _, row in unique]
    assert groups.starts.tolist() == [*(sum(key < each for key in keys) for each in unique), len(keys)]
    assert groups.place.dtype == torch.int32 and groups.place.cpu()[order].tolist() == list(range(len(keys)))
    assert groups.inverse.tolist() == [unique.index(key) for key in keys]
    assert groups.bounds.tolist() == [sum(t < table for t, _ in unique) for table in range(len(sizes) + 1)]


@pytest.mark.parametrize("weighted", [False, True])
def test_split_cuts_bags_by_row_group(bench, weighted):
    lengths, edges = [4, 0, 600, 3, 2, 5, 0], np.array([0, 4, 4, 10, 13])
    offsets, weights = starts_of(np.array(lengths)), bench.normal(614)
    inverse = torch.cat([bench.integers(10, 607), 10 + bench.integers(3, 7)])
    jobs = jobs_of(
        SPLIT, 2, first_bag=[0, 4], bags=3, groups=[3, 1], edge=[0, 3], cell=[0, 4]
    )  # Bag 3 is of neither.
    first_bag = np.array([0, 3, 4, 7])
    bags = Bags(
        bench.put(inverse),
        bench.put(offsets),
        bench.put(weights) if weighted else None,
        first_bag,
        offsets[first_bag],
    )
    counts, positions, moved, origin, first_ids, sizes = bench.kernels.split(jobs, bags, bags.ids, edges, 5)
    assert sizes[3] == 0
    for first, _, groups, edge, cell, start in jobs.tolist():
        for group in range(groups):
            low, high = edges[edge + group : edge + group + 2]
            parts = [
                [j for j in range(*offsets[b : b + 2]) if low <= inverse[j] < high]
                for b in range(first, first + 3)
            ]
            own = list(itertools.chain(*parts))
            span = slice(first_ids[cell + group], first_ids[cell + group] + sizes[cell + group])
            assert counts[start + 3 * group :][:3].tolist() == [len(part) for part in parts]
            assert positions[span].tolist() == (inverse[own] - low).tolist()
            if weighted:
                assert origin[span].tolist() == own and torch.equal(moved[span].cpu(), weights[own])
    assert counts.dtype == positions.dtype == torch.int32
    assert bench.kernels.split(jobs[:0], bags, bags.ids, edges, 5)[5].tolist() == [0] * 5


@pytest.mark.parametrize("weighted", [False, True])
def test_unpack_rebuilds_bags(bench, weighted):
    unique, positions, weights = 2**35 + 3 * torch.arange(6), bench.integers(6, 601), bench.normal(601)
    jobs = jobs_of(
        UNPACK, 3, bags=[3, 0, 6], ids=[601, 0, 6], unique=bench.at(unique), base=[2**35, 0, 1],
        positions=[bench.at(positions.int()), 0, 0], lengths=bench.at(np.int32([600, 0, 1])),
        weights=[bench.at(weights) * weighted, 0, 0],
    )  # fmt: skip
    bags = bench.kernels.unpack(jobs, weighted)
    assert bags.ids.tolist() == (3 * positions).tolist() + (unique - 1).tolist()
    assert bags.offsets.tolist() == [0, 600, 600, *range(601, 608)]
    assert (bags.first_bag.tolist(), bags.first_id.tolist()) == ([0, 3, 3, 9], [0, 601, 601, 607])
    assert bags.weights.tolist() == weights.tolist() + [1] * 6 if weighted else bags.weights is None


@pytest.fixture(params=["ieee", "tf32"])
def precision(request):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, request.param
    yield
    matmul.fp32_precision = before


@pytest.mark.parametrize("with_dense", [False, True])
@pytest.mark.parametrize("shape", [(37, 5, 24), (2, 1, 3), (0, 2, 4)], ids=str)
def test_the_interaction_keeps_float32_under_autocast_and_tf32(bench, precision, with_dense, shape):
    vectors = bench.normal(shape[0], shape[1] + with_dense, shape[2]).double().requires_grad_()
    pairs = [
        (vectors[:, i] * vectors[:, j]).sum(1, True)
        for i, j in itertools.combinations(range(vectors.shape[1]), 2)
    ]
    expected = torch.cat([vectors[:, 0, : shape[2] * with_dense], *pairs], 1)
    gradient = bench.normal(*expected.shape)
    expected.backward(gradient.double())
    given = vectors.detach().float()
    inputs = (
        bench.put(given[:, 0].contiguous()) if with_dense else None,
        bench.put(given[:, int(with_dense) :].contiguous()),
    )
    with torch.autocast(bench.device.type, torch.bfloat16):
        close(bench.kernels.interact(*inputs), expected.detach(), 1e-5)
        to_dense, to_sparse = bench.kernels.interact_backward(*inputs, bench.put(gradient))
    close(torch.cat([to_dense[:, None], to_sparse], 1) if with_dense else to_sparse, vectors.grad, 1e-5)


@pytest.mark.gpu
def test_a_steps_kernels_do_not_wait_for_the_device():
    bench = Bench("cuda")
    step, (job, out, expected) = (
        Step(bench, (5, 7, 8), hot_ids(bench)),
        pool_case(bench, DataType.FP32, 8, [3, 200]),
    )
    sparse = bench.put(bench.normal(3, 4, 5))
    torch.cuda.set_sync_debug_mode("error")
    try:
        bench.kernels.pool(job)
        step.update("rowwise_adagrad", step.squares())
        bench.kernels.move_rows(
            jobs_of(MOVE, 1, count=1, bytes=4, source=address(sparse), target=address(sparse) + 4)
        )
        bench.kernels.interact_backward(None, sparse, bench.kernels.interact(None, sparse))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    close(out, expected)
