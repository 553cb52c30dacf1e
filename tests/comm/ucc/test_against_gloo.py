import gc
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from forerec.errors import InputError
from tests.comm.ucc.groups import throwaway, twin

DTYPES = [getattr(torch, name) for name in ("float32", "float64", "float16", "bfloat16", "int64", "int32")]
DTYPES += [torch.int8, torch.uint8, torch.bool, torch.complex64]


def strided(tensor):
    """The same values, in memory that does not hold them in order."""
    return torch.stack([tensor, tensor], -1)[..., 0]


def all_to_all(outputs, inputs, group):
    """Torch 2.11's Gloo lacks the form for lists, so there the same pieces go as one tensor."""
    if dist.get_backend(group) != "gloo":
        dist.all_to_all(outputs, inputs, group)
        return
    dist.all_to_all_single(received := torch.stack(outputs), torch.stack(inputs), group=group)
    outputs[:] = received.unbind()


def every_collective(group, dtype, rows, form):
    rank, size = group.rank(), group.size()
    generator, last = torch.Generator().manual_seed(rank), size - 1

    def new(count=rows):
        return form(torch.randint(0, 3, (count, 2), generator=generator).to(dtype))

    def several():
        return [new() for _ in range(size)]

    found = {}
    ops = [ReduceOp.SUM] if dtype.is_complex else [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MAX, ReduceOp.MIN]
    if not (dtype.is_floating_point or dtype.is_complex):
        ops += [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
    for op in ops:
        dist.all_reduce(found.setdefault(op.name, new()), op, group)
    dist.broadcast(found.setdefault("broadcast", new()), last, group)
    dist.all_gather(found.setdefault("all_gather", several()), new(), group)
    dist.all_gather_into_tensor(found.setdefault("all_gather_tensor", new(size * rows)), new(), group)
    all_to_all(found.setdefault("all_to_all", several()), several(), group)
    dist.all_to_all_single(found.setdefault("even", new(size * rows)), new(size * rows), group=group)
    splits = torch.randint(0, 3, (size, size), generator=torch.Generator().manual_seed(rows)) * rows
    sent, expected = splits[rank].tolist(), splits[:, rank].tolist()
    dist.all_to_all_single(
        found.setdefault("uneven", new(sum(expected))), new(sum(sent)), expected, sent, group
    )
    if not dtype.is_complex:  # Gloo has none of these.
        dist.gather(new(), found.setdefault("gather", several() if rank == last else None), last, group)
        dist.scatter(found.setdefault("scatter", new()), several() if rank == last else None, last, group)
        dist.reduce_scatter(found.setdefault("reduce_scatter", new()), several(), ReduceOp.MAX, group)
        dist.reduce_scatter_tensor(
            found.setdefault("reduce_scatter_tensor", new()), new(size * rows), group=group
        )
        dist.reduce(reduced := new(), last, group=group)
        found["reduce"] = reduced if rank == last else None
    dist.barrier(group)
    return found


def compare(group):
    cases = [*itertools.product(DTYPES, [3]), *itertools.product([torch.float32, torch.float16], [0, 70_001])]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        for dtype, rows in cases:
            expected = every_collective(group, dtype, rows, torch.clone)
            for form in (torch.clone, strided):
                found = every_collective(twin(group), dtype, rows, form)
                label = f"{dtype}, {rows} rows, {form.__name__}"
                torch.testing.assert_close({label: found}, {label: expected}, rtol=0, atol=0)


@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
def test_every_collective_gives_what_gloo_gives(ucc_ranks, world_size):
    ucc_ranks.beside_gloo(world_size, compare)


def random_means(group):
    torch.manual_seed(group.rank())
    given = [torch.randn(count) for count in (100, 900, 100_003)]
    means = [tensor.clone().requires_grad_() for tensor in given]
    for tensor in means:
        dist.all_reduce(tensor, ReduceOp.AVG, group)
    return torch.cat(given), torch.cat(means).detach()


@pytest.mark.parametrize("world_size", [3, 4])
def test_all_ranks_get_the_same_bits_from_a_float_reduction(ucc_ranks, world_size):
    given, means = zip(*ucc_ranks.run(world_size, random_means), strict=True)
    torch.testing.assert_close(means[0], torch.stack(given).mean(0))
    assert all(torch.equal(mean, means[0]) for mean in means)


def many_in_flight(group):
    works = [dist.all_reduce(torch.full((n * 997,), n), group=group, async_op=True) for n in range(1, 60)]
    futures = [work.get_future() for work in works[::2]]
    gc.collect()  # Only the group holds the tensors now.
    dist.barrier(group)
    assert all(work.is_completed() and work.is_success() for work in works)
    return [future.wait()[0].unique().item() for future in [*futures, works[1].get_future()]]


def test_many_collectives_in_flight_finish_in_order_though_their_tensors_were_dropped(ucc_ranks):
    assert ucc_ranks.run(3, many_in_flight) == [[*range(3, 180, 6), 6]] * 3


def objects_on_a_subgroup(world):
    with throwaway(world, [1, 3]) as group:
        if group is None:
            return None
        gathered, told = [None, None], [{"from": world.rank()}]
        dist.all_gather_object(gathered, "x" * world.rank(), group)
        dist.broadcast_object_list(told, 3, group)
        dist.all_to_all_single(both := torch.arange(2) + 10 * world.rank(), both, group=group)
        dist.all_to_all(list(both.split(1))[::-1], list(both.split(1)), group)
        return dist.get_backend(group), gathered, told, both.tolist()


def test_a_subgroup_carries_objects_and_an_exchange_in_place(ucc_ranks):
    for _ in range(2):  # The second group takes over the first one's context.
        common = "forerec_ucc", ["x", "xxx"], [{"from": 3}]
        expected = [None, (*common, [11, 10]), None, (*common, [31, 30])]
        assert ucc_ranks.beside_gloo(4, objects_on_a_subgroup) == expected


def train_with_ddp(group, compressed):
    torch.manual_seed(group.rank())
    layers = torch.nn.Sequential(torch.nn.Linear(30, 40), torch.nn.BatchNorm1d(40), torch.nn.Linear(40, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers, process_group=group)
    if compressed:  # This hook waits for one collective inside the callback of another.
        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        model(torch.randn(8, 30)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return layers.state_dict()


def ddp_on_both(group, compressed):
    torch.testing.assert_close(train_with_ddp(twin(group), compressed), train_with_ddp(group, compressed))


@pytest.mark.parametrize("compressed", [False, True])
def test_ddp_trains_as_on_gloo(ucc_ranks, compressed):
    ucc_ranks.beside_gloo(3, ddp_on_both, compressed)


def refusals(group):
    ones, peer = torch.ones(4), 1 - group.rank()
    for text, call in {
        "no send": lambda: dist.send(ones, peer, group),
        "no recv": lambda: dist.recv(ones, peer, group),
        "coalesced": lambda: group.allreduce_coalesced([ones]),
        "on meta": lambda: dist.all_reduce(ones.to("meta"), group=group),
        "sparse_coo": lambda: dist.all_reduce(ones.to_sparse(), group=group),
        "BAND of torch.float32": lambda: dist.all_reduce(ones, ReduceOp.BAND, group),
        "AVG of torch.int64": lambda: dist.all_reduce(ones.long(), ReduceOp.AVG, group),
        "SUM of torch.float8": lambda: dist.all_reduce(ones.to(torch.float8_e5m2), group=group),
        "3 rows evenly": lambda: dist.all_to_all_single(ones[:3], torch.ones(3), group=group),
        r"as \[5, -1\]": lambda: dist.all_to_all_single(ones, torch.ones(4), [5, -1], group=group),
        "one dtype": lambda: group.all_to_all_single(ones, ones.int(), [], []),
        "each of 2 ranks, not 1": lambda: dist.all_gather([ones], ones, group),
        "2 × 4 elements": lambda: group.all_gather_single(torch.ones(7), ones),
    }.items():
        with pytest.raises(InputError, match=text):
            call()
    dist.all_reduce(ones, group=group)
    return ones.tolist()


def test_anything_else_is_refused_by_name_and_leaves_the_group_usable(ucc_ranks):
    assert ucc_ranks.run(2, refusals) == [[2.0] * 4] * 2
