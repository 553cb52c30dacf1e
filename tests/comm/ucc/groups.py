"""UCC groups on the shared workers, beside their Gloo ones."""

import contextlib
import functools
from datetime import timedelta

import torch.distributed as dist

from forerec.comm.ucc import NAME
from tests.support.workers import SIZE


@functools.cache
def make_twins(world):
    return {
        size: dist.new_group(list(range(size)), timedelta(seconds=60), NAME) for size in range(1, SIZE + 1)
    }


def twin(group):
    """The UCC group of the same ranks."""
    return make_twins(dist.group.WORLD)[group.size()]


def prepare(world):
    make_twins(world)


def on_twin(group, function, *args):
    return function(twin(group), *args)


class UccRanks:
    """As the fixture `ranks`, but functions get a UCC group."""

    def __init__(self, ranks):
        self._ranks = ranks

    def run(self, world_size, function, *args):
        return self.beside_gloo(world_size, on_twin, function, *args)

    def beside_gloo(self, world_size, function, *args):
        self._ranks.run(SIZE, prepare)  # Every process of the job takes part in making a group.
        return self._ranks.run(world_size, function, *args)


@contextlib.contextmanager
def throwaway(world, members, timeout=60):
    """A group to break. All workers call this, and those outside `members` get None."""
    dist.barrier(world)
    group = dist.new_group(list(members), timedelta(seconds=timeout), NAME)
    member = world.rank() in members
    yield group if member else None
    dist.barrier(world)
    if member:
        dist.destroy_process_group(group)
