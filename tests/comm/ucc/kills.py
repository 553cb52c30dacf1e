"""Forked ranks, of which one is killed amid collectives. The others say how their last one ended."""

import itertools
import os
import random
import signal
import sys
import tempfile
import threading

import torch
import torch.distributed as dist

from forerec.comm.ucc import NAME, team
from forerec.errors import CollectiveError
from tests.comm.exits import say
from tests.support.workers import join_group

ROUNDS = 24


def play(rank, ranks, seed):
    rng = random.Random(seed)
    size = rng.choice([4_000, 40_000, 400_000])
    if rank == 1:
        threading.Timer(rng.uniform(0.01, 0.03), os.kill, (os.getpid(), signal.SIGKILL)).start()
    for step in itertools.count(1):
        sent, received = torch.full((size,), step), torch.zeros(size, dtype=torch.int64)
        try:
            if seed % 2:
                dist.all_to_all_single(received, sent)
            else:
                dist.all_reduce(received.copy_(sent))
        except CollectiveError:
            return "an error"
        if not received.eq(step if seed % 2 else ranks * step).all():
            break
    return "wrong data"


def main(folder, rounds=ROUNDS, ranks=2):
    team._spin()  # Compile once, not in each child.
    for seed in range(rounds):
        meeting, children = tempfile.mkdtemp(dir=folder), []
        for rank in range(ranks):
            if not (child := os.fork()):
                try:
                    join_group(rank, ranks, meeting, backend=NAME)
                    say(play(rank, ranks, seed))
                finally:
                    os._exit(0)
            children.append(child)
        for child in children:
            os.waitpid(child, 0)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
