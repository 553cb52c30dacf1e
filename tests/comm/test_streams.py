"""The ordering of CUDA payloads, against stand-ins for streams and NCCL."""

import contextlib
import random
import threading
import time
from concurrent.futures import Future
from unittest import mock

import pytest
import torch

from forerec.comm import Communicator, Message, gradient_hook
from forerec.comm.communicator import CHANNELS
from tests.comm.standins import OnDevice, Stream, pretend_nccl


@contextlib.contextmanager
def on_nccl(group):
    with pretend_nccl() as (cuda, launches):
        own = Communicator(group, timeout=20)
        yield own, cuda, launches
        own.close()


def message(cuda, group):
    return Message(
        cuda.produce(torch.full((group.size(),), group.rank(), dtype=torch.uint8)), [1] * group.size()
    )


def hand_overs(group, without):
    broken = mock.patch.object(*without, lambda *_: None) if without else contextlib.nullcontext()
    with on_nccl(group) as (own, cuda, launches), broken:
        payload = Future()
        late = own.channel("ahead").exchange("ids", payload)
        summed = own.channel("step").all_reduce("loss", cuda.produce(torch.ones(3))).result()
        lane = threading.Thread(
            target=lambda: payload.set_result(message(cuda, group))
        )  # With its own stream.
        lane.start()
        lane.join()
        late.exception()
        with cuda.stream(consumer := Stream()):
            data = late.result().data
        assert data.tolist() == [0, 1] and summed.tolist() == [2] * 3
        safe = [safe for _, safe in launches]
        for tensor, stream in ((summed, cuda.current), (data, consumer)):
            safe.append(("received", tensor.data_ptr()) in stream.seen and tensor.data_ptr() in stream.held)
        return safe


@pytest.mark.parametrize("without", [None, (Stream, "wait_event"), (OnDevice, "record_stream")])
def test_payloads_and_results_are_awaited_and_held_by_each_stream_that_uses_them(ranks, without):
    assert ranks.run(2, hand_overs, without) == [[without is None] * 4] * 2


def racing_channels(group):
    rng = random.Random(group.rank())
    with on_nccl(group) as (own, cuda, launches):
        for _ in range(15):
            payloads = [Future() for _ in CHANNELS]
            replies = [
                own.channel(name).exchange("ids", p) for name, p in zip(CHANNELS, payloads, strict=True)
            ]
            for payload in rng.sample(payloads, len(payloads)):
                time.sleep(rng.choice([0, 0, 0.002]))
                payload.set_result(message(cuda, group))
            assert [reply.result().data.tolist() for reply in replies] == [[0, 1, 2]] * len(CHANNELS)
        return launches


def test_all_ranks_launch_in_one_order_whenever_their_payloads_come(ranks):
    first, *others = ranks.run(3, racing_channels)
    assert len(first) == 45 and others == [first] * 2


def host_traffic(group):
    with on_nccl(group) as (own, cuda, launches):
        step, layer = own.channel("step"), torch.nn.Linear(5_000, 1, bias=False)
        mixed = step.all_reduce("mixed", cuda.produce(torch.ones(1)) if group.rank() else torch.ones(1))
        assert "ranks [1] gave CUDA tensors" in str(mixed.exception())
        assert own.ddp_group is not group
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Sequential(layer), process_group=own.ddp_group, find_unused_parameters=True
        )
        model.register_comm_hook(own.channel("dense"), gradient_hook)
        model(torch.full((1, 5_000), float(group.rank()))).sum().backward()
        return (
            layer.weight.grad.unique().tolist(),
            step.all_gather_json("rank", group.rank()).result(),
            launches,
        )


def test_cpu_payloads_and_ddps_own_collectives_stay_off_nccl(ranks):
    assert ranks.run(2, host_traffic) == [([0.5], [0, 1], [])] * 2
