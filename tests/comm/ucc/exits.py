"""The ways to end of tests.comm.exits on a UCC group, and two for the group's own collectives."""

import os
import signal
import time

import torch
import torch.distributed as dist

from forerec.comm.ucc import NAME, team
from forerec.errors import CollectiveError
from tests.comm.exits import crashed, killed, main, say


def unawaited(rank, shared):
    time.sleep(0.5 * rank)  # Rank 0 reaches its exit before rank 1 has posted anything.
    work = dist.all_reduce(torch.full((500_000,), rank + 1.0), async_op=True)
    if rank == 1:
        say(f"unawaited: rank 1 sum {work.result()[0].unique().item():g}")


def killed_in_flight(rank, shared):
    time.sleep(1.5 * (1 - rank))  # Rank 0 is then told to fetch memory that is gone.
    work = dist.all_to_all_single(torch.ones(500_000), torch.ones(500_000), async_op=True)
    if rank == 1:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        work.wait()
    except CollectiveError:
        say("killed_in_flight: rank 0 CollectiveError")


if __name__ == "__main__":
    team._spin()  # Compile once, not in each child.
    main([unawaited, killed_in_flight, killed, crashed], NAME)
