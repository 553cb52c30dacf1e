"""Groups equal ids with one stable sort for all tables."""

import numpy as np
import torch

from forerec.kernels.cuda.launch import Launcher
from forerec.kernels.jobs import Groups, Ints, starts_of


def sort_keys(keys: torch.Tensor, limit: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A stable sort of keys below `limit`. A radix sort of 32 bits takes half the passes."""
    return (keys.int() if limit < 2**31 else keys).sort(stable=True)


def group(launcher: Launcher, ids: torch.Tensor, edges: Ints, limits: Ints, with_inverse: bool) -> Groups:
    count, limit = len(ids), sum(limits.tolist())
    ends, bases = launcher.upload(np.stack([edges, starts_of(limits)]))
    positions = torch.arange(count + 1, device=ids.device)
    tables = torch.bucketize(
        positions[:count], ends[1:], right=True
    )  # Sorting keeps an id among its table's.
    if limit < 2**63:
        keys, order = sort_keys(ids + bases[tables], limit)
        changes = keys[1:] != keys[:-1]
    else:  # The tables' rows, laid end to end, would overflow a key.
        order = ids.argsort(stable=True)
        order = order[tables[order].argsort(stable=True)]
        changes = (ids[order].diff() != 0) | (tables.diff() != 0)

    # Each sorted id's place among the unique ones, and after them the number of those.
    numbers = launcher.zeros((count + 1,), torch.int64)
    if count:
        numbers[1:count] = changes
        numbers[count:].fill_(1)
        numbers.cumsum_(0)
    place = launcher.empty((count,), torch.int32).scatter_(0, order, positions[:count].int())
    inverse = numbers.index_select(0, place) if with_inverse else None
    bounds = numbers[ends].cpu().numpy()
    starts = torch.searchsorted(numbers, positions[: bounds[-1] + 1])
    return Groups(ids[order[starts[:-1]]], starts, place, inverse, bounds)
