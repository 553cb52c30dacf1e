import gc
import threading
from concurrent.futures import Future

import numpy as np
import pytest
import torch
import torch.distributed as dist

from forerec.comm import Communicator, Message, communicator, gradient_hook
from forerec.comm.header import HeaderFormat
from forerec.errors import CollectiveError, InputError, UsageError

WORLD_SIZES = [1, 2, 3, 4]


def message_of(pieces):
    return Message(torch.cat(pieces), [len(piece) for piece in pieces])


def one_byte_each(group, value):
    return message_of([torch.tensor([value], dtype=torch.uint8)] * group.size())


def random_exchanges(group):
    rank, world_size = group.rank(), group.size()
    channel, rng, pending = communicator(group).channel("step"), np.random.default_rng(0), []
    capacity = HeaderFormat(world_size).capacity
    for choices in [[0], [0, 1, 7], [0, capacity], [0, 3, capacity + 1], [0, 5, 300_000]] * 4:
        sizes = rng.choice(choices, (world_size, world_size))
        pieces = [[torch.from_numpy(rng.integers(0, 256, n, dtype=np.uint8)) for n in row] for row in sizes]
        expected = message_of([row[rank] for row in pieces])
        pending.append((channel.exchange("ids", message_of(pieces[rank])), expected))
    gc.collect()  # Nothing but the channel holds the sent tensors now.
    for future, expected in pending:
        assert future.result().sizes == expected.sizes
        assert torch.equal(future.result().data, expected.data)


@pytest.mark.parametrize("world_size", WORLD_SIZES)
def test_exchanges_of_any_sizes_arrive_though_the_caller_dropped_them(ranks, world_size):
    ranks.run(world_size, random_exchanges)


def sums_and_broadcasts(group):
    rank, world_size = group.rank(), group.size()
    channel = communicator(group).channel("step")
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int64):
        for shape in ((), (0,), (1, 1), (3, 5), (100, 90)):
            generator = torch.Generator().manual_seed(1)
            parts = [torch.randint(0, 9, shape, generator=generator).to(dtype) for _ in range(world_size)]
            for view in (torch.clone, lambda part: part.clone().t()):
                mine = view(parts[rank])
                assert channel.all_reduce("sum", mine).result() is mine
                assert torch.equal(mine, view(sum(parts)))
                with torch.inference_mode():
                    mine = view(parts[rank])
                channel.broadcast("copy", mine, source=world_size - 1).result()
                assert torch.equal(mine, view(parts[-1]))
    for size in (2, 20_000):
        gathered = channel.all_gather_json("names", {"rank": rank, "text": "é" * size * rank}).result()
        assert gathered == [{"rank": r, "text": "é" * size * r} for r in range(world_size)]


@pytest.mark.parametrize("world_size", WORLD_SIZES)
def test_all_reduce_broadcast_and_gather_take_any_dtype_shape_and_strides(ranks, world_size):
    ranks.run(world_size, sums_and_broadcasts)


def receive_into_own_buffer(group):
    shared = communicator(group)
    shared.bytes_sent.clear()
    arena = torch.zeros(100_000, dtype=torch.uint8)
    for size in (3, 30_000):
        sent = message_of([torch.full((size,), group.rank() + 1, dtype=torch.uint8)] * 2)
        shared.channel("step").exchange(f"rows of {size}", sent, lambda n: arena[:n]).result()
        assert arena[: 2 * size + 1].tolist() == [1] * size + [2] * size + [0]
    return dict(shared.bytes_sent)


def test_allocate_gives_the_buffer_and_only_bytes_to_peers_are_counted(ranks):
    assert ranks.run(2, receive_into_own_buffer) == [{"rows": 30_003}] * 2


def late_payload(group):
    shared, payload = communicator(group), Future()
    first = shared.channel("ahead").exchange("first", payload)
    second = shared.channel("ahead").exchange("second", one_byte_each(group, 2))
    assert shared.channel("step").all_reduce("meanwhile", torch.ones(1)).result().item() == group.size()
    assert not first.done() and not second.done() and not second.cancel()
    threading.Thread(target=payload.set_result, args=[one_byte_each(group, 1)]).start()
    return first.result().data.tolist(), second.result().data.tolist()


def test_a_late_payload_keeps_its_place_and_holds_up_no_other_channel(ranks):
    assert ranks.run(3, late_payload) == [([1] * 3, [2] * 3)] * 3


def one_rank_fails(group):
    channel, own = communicator(group).channel("step"), KeyError("id 7 " + "long " * 9_000)
    failed, cancelled = Future(), Future()
    failed.set_exception(own)
    cancelled.cancel()
    cases = [
        (own, KeyError, "KeyError: 'id 7"),
        (failed, KeyError, "KeyError: 'id 7"),
        (cancelled, CollectiveError, "was cancelled"),
        (Message(torch.zeros(3), [1, 1, 1]), InputError, "contiguous uint8 tensor of 3 bytes"),
        (Message(torch.zeros(3, dtype=torch.uint8), [4, -1, 0]), InputError, "0 or more"),
        (Message(torch.zeros(3, dtype=torch.uint8, device="meta"), [1, 1, 1]), InputError, "on meta"),
    ]
    for payload, kind, text in cases:
        error = channel.exchange("ids", payload if group.rank() == 1 else one_byte_each(group, 0)).exception()
        if group.rank() == 1:
            assert isinstance(error, kind) and (kind is not KeyError or error is own)
        else:
            assert isinstance(error, CollectiveError) and "rank 1 raised" in str(error) and text in str(error)
    assert "only what JSON can hold" in str(channel.all_gather_json("x", group.rank() or {1}).exception())
    return channel.all_gather_json("still usable", group.rank()).result()


def test_an_error_on_one_rank_reaches_all_and_leaves_the_channel_usable(ranks):
    assert ranks.run(3, one_rank_fails) == [[0, 1, 2]] * 3


def on_a_subgroup(group):
    subgroup = dist.new_group([1, 3])
    if group.rank() not in (1, 3):
        with pytest.raises(UsageError, match="not a member"):
            Communicator(subgroup)
        return None
    own = Communicator(subgroup)
    pending = own.channel("dense").broadcast("rank", torch.full((9_000,), group.rank()), source=1)
    own.close()
    assert pending.done()
    assert isinstance(own.channel("step").all_gather_json("late").exception(), UsageError)
    return own.rank, own.world_size, pending.result().unique().item()


def test_a_subgroup_needs_only_its_members_and_closing_drains_it(ranks):
    assert ranks.run(4, on_a_subgroup) == [None, (0, 2, 3), None, (1, 2, 3)]


def dense_gradients(group):
    own, layer = Communicator(group), torch.nn.Linear(5_000, 1, bias=False)
    model = torch.nn.parallel.DistributedDataParallel(layer, process_group=group)
    model.register_comm_hook(own.channel("dense"), gradient_hook)
    model(torch.full((1, 5_000), float(group.rank()))).sum().backward()
    averaged = layer.weight.grad.unique().tolist()
    own.close()
    with pytest.raises(RuntimeError, match=r"dense bucket 0.*closed"):
        model(torch.ones(1, 5_000)).sum().backward()
    return averaged


def test_the_gradient_hook_averages_and_its_errors_reach_backward(ranks):
    assert ranks.run(2, dense_gradients) == [[0.5]] * 2


def test_a_missing_process_group_is_named():
    with pytest.raises(UsageError, match="init_process_group"):
        communicator()
