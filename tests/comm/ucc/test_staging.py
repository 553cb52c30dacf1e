"""CUDA tensors on a real UCC group, against a stand-in for the GPU that runs its work as late as it may."""

import contextlib
import functools
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from forerec.comm import communicator
from forerec.errors import CollectiveError, InputError, UsageError
from tests.comm import standins
from tests.comm.standins import DEVICE, Stream, hold_stream, pretend_gpu, produce, read
from tests.comm.test_streams import hand_over
from tests.comm.ucc.groups import throwaway, twin
from tests.comm.ucc.test_against_gloo import every_collective, strided


def compare(group):
    cases = [(torch.float32, 0), (torch.float32, 70_001), (torch.bfloat16, 3), (torch.int64, 3)]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        for dtype, rows in cases:
            expected = every_collective(group, dtype, rows, torch.clone)
            for form in (produce, functools.partial(produce, form=strided)):
                with pretend_gpu():
                    found = tree_map_only(
                        torch.Tensor, read, every_collective(twin(group), dtype, rows, form)
                    )
                torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_every_collective_on_cuda_tensors_gives_what_gloo_gives_on_the_cpu(ucc_ranks):
    ucc_ranks.beside_gloo(3, compare)


def slow_producer(group):
    with pretend_gpu() as future_devices:
        early = dist.all_reduce(produce(torch.ones(2)), group=group, async_op=True)
        with standins.use_stream(Stream()):
            gate = hold_stream()
            slow = dist.all_reduce(tensor := produce(torch.ones(5)), group=group, async_op=True)
        behind = dist.all_reduce(torch.ones(7), group=group, async_op=True)
        assert read(early.result()[0]).tolist() == [2] * 2
        with pytest.raises(CollectiveError, match="not done after a wait"):
            behind.wait(timedelta(seconds=0.05 + 0.1 * group.rank()))
        assert not slow.is_completed()
        gate.set()
        assert behind.result()[0].tolist() == [2] * 7
        assert read(tensor).tolist() == [1] * 5  # A stream that has not called `wait` is not ordered.
        slow.wait()
        assert read(tensor).tolist() == [2] * 5 and tensor.data_ptr() in standins.current_stream().held
        assert slow.is_completed() and slow.get_future().wait()[0] is tensor
        return future_devices


def test_a_call_returns_before_its_stream_gets_there_and_wait_orders_the_consumers(ucc_ranks):
    assert ucc_ranks.run(2, slow_producer) == [[[DEVICE]]] * 2


def through_channels(group):
    with pretend_gpu():
        shared = communicator(group)
        copied = shared.channel("step").broadcast(
            "copy", produce(torch.full((3, 2), group.rank()), strided), 1
        )
        return read(copied.result()).unique().tolist(), hand_over(shared, group)


def test_channels_stage_cuda_payloads_in_stream_order(ucc_ranks):
    assert ucc_ranks.run(2, through_channels) == [([1], ([True] * 2, [True] * 2))] * 2


def stuck_producer(world):
    with throwaway(world, [0, 1]) as group, pretend_gpu():
        if group is None:
            return None
        if group.rank() == 0:
            group._queue._team.timeout = 0.2
            hold_stream()
        works = [group.allreduce([produce(torch.ones(4))]), group.barrier()]
        for work in works:
            with contextlib.suppress(CollectiveError):
                work.wait()
        return [str(work.exception()) for work in works]


def test_a_stream_that_never_gets_there_is_an_error_on_all_ranks(ucc_ranks):
    stuck, peer, *_ = ucc_ranks.beside_gloo(4, stuck_producer)
    assert "the stream that produces its tensors did not reach it in 0.2 s" in stuck[0]
    assert "given up" in stuck[1] and "rank 0 has died, failed or left" in peer[0]


def destroyed_with_work_pending(world):
    group = dist.new_group([0, 1], timedelta(seconds=60), "forerec_ucc")
    if world.rank() > 1:
        return None
    with pretend_gpu():
        looks = iter([False] * 30)
        standins.current_stream().work.append(lambda: next(looks, True))
        work = group.allreduce([produce(torch.ones(2))])
        dist.destroy_process_group(group)
        return read(work.result()[0]).tolist()


def test_destroying_the_group_finishes_work_that_still_awaits_its_stream(ucc_ranks):
    assert ucc_ranks.beside_gloo(4, destroyed_with_work_pending)[:2] == [[2, 2]] * 2


def refusals(group):
    with pretend_gpu():
        tensor = produce(torch.ones(2))
        with pytest.raises(InputError, match="one device, not on cpu and cuda:0"):
            dist.all_to_all_single(torch.ones(2), tensor, group=group)
        capturing = mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True)
        with capturing, pytest.raises(UsageError, match="a CUDA graph cannot capture it"):
            dist.all_reduce(tensor, group=group)
        dist.all_reduce(tensor, group=group)
        return read(tensor).tolist()


def test_tensors_on_two_devices_and_a_graph_capture_are_refused_and_leave_the_group_usable(ucc_ranks):
    assert ucc_ranks.run(2, refusals) == [[2, 2]] * 2
