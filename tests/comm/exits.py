"""A program whose forked ranks end in several ways, each through the interpreter's real exit."""

import os
import signal
import sys
import tempfile
import time
from concurrent.futures import Future

import torch
import torch.distributed as dist

from forerec.comm import communicator
from tests.support.workers import join_group


def say(text):
    os.write(1, f"{text}\n".encode())


def report(case, rank, future):
    error = future.exception()
    outcome = f"{type(error).__name__} {error}" if error else f"sum {future.result().unique().item():g}"
    say(f"{case}: rank {rank} {outcome.partition(' on channel')[0]}")


def pending(rank, shared):
    time.sleep(0.5 * rank)  # Rank 0 reaches its exit before rank 1 has posted anything.
    summed = shared.channel("step").all_reduce("gradient", torch.full((500_000,), rank + 1.0))
    for future in (summed, shared.channel("ahead").exchange("never", Future())):
        future.add_done_callback(lambda done: report("pending", rank, done))
    dist.destroy_process_group()


def killed(rank, shared):
    shared.channel("step").all_gather_json("alive").result()
    if rank == 1:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    shared.channel("ahead").all_gather_json("left in flight")
    report("killed", rank, shared.channel("step").all_reduce("loss", torch.ones(1)))


def crashed(rank, shared):
    if rank == 1:
        shared.channel("ahead").all_gather_json("rank 0 never posts this")
        raise RuntimeError("a bug in the user's loop")
    report("crashed", rank, shared.channel("step").all_gather_json("waits"))


def main(cases, backend):
    children = {}
    for case in cases:
        folder = tempfile.mkdtemp(dir=sys.argv[1])
        for rank in range(2):
            if (child := os.fork()) == 0:
                join_group(rank, 2, folder, backend=backend)
                return case(rank, communicator())
            children.setdefault(case.__name__, []).append(child)
    for name, pair in children.items():
        say(f"{name}: exit codes {[os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in pair]}")
    return None


if __name__ == "__main__":
    main([pending, killed, crashed], "gloo")
