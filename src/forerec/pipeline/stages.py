"""What each stage does with a batch."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from forerec.comm import Communicator, Message
from forerec.errors import InputError
from forerec.exchange import Ticket
from forerec.kernels.streams import Tensors
from forerec.pipeline.batches import stamp, tensors_in, to_device
from forerec.pipeline.executor import Resource, Task
from forerec.pipeline.prepared import Prepared
from forerec.pipeline.schedule import Schedule, Stage
from forerec.tables import Collection

Work = Callable[[], None]


@dataclass(eq=False)
class Item:
    """One batch on its way through the stages."""

    number: int
    values: dict[str, Any] = field(default_factory=dict)
    resources: dict[str, Resource] = field(default_factory=lambda: collections.defaultdict(Resource))
    prepared: list[Prepared] = field(default_factory=list)
    tickets: list[Ticket] = field(default_factory=list)
    ended: bool = False  # There is no such batch.
    error: BaseException | None = None
    copied: list[torch.Tensor] = field(default_factory=list)  # The batch as it was before its copy.
    copied_stamp: Any = None

    def tensors(self, names: tuple[str, ...]) -> Tensors:
        """Those that these resources hold now. A cache looks after its own slots."""
        for name in names:
            yield from tensors_in(self.values.get(name))
            for each in self.prepared:
                yield from each.tensors(name)

    def changed(self) -> bool:
        if self.copied and stamp(*self.copied) != self.copied_stamp:
            return True
        return any(each.features_changed() for each in self.prepared)

    def abandon(self, error: Exception) -> None:
        """Tell the peers that this rank sends nothing more for this batch."""
        for ticket in (*self.tickets, *(ticket for each in self.prepared for ticket in each.tickets())):
            ticket.fail(error)

    def release(self) -> None:
        for each in self.prepared:
            each.release()


class Stages:
    """`book` takes the places of a stage's collectives, on the loop's thread. Its result runs on a lane."""

    def __init__(
        self,
        schedule: Schedule,
        tables: list[Collection],
        comm: Communicator | None,
        device: torch.device,
        batches: Iterator[Any],
        wait_in_forward: Callable[[Item], None],
    ) -> None:
        self._schedule, self._collections, self._comm, self._device = schedule, tables, comm, device
        self._batches, self._wait_in_forward = batches, wait_in_forward
        self._prefetches = any(stage.name == "prefetch" for stage in schedule.stages)
        self._exhausted = False
        self.unequal: str | None = None  # Why the ranks stopped before all had run out.

    def book(self, stage: Stage, item: Item, task: Task) -> tuple[Work, bool]:
        """The stage's work on the item, and whether other ranks wait for it."""
        shared = self._comm is not None
        match stage.name:
            case "load":
                if shared:
                    item.tickets.append(
                        Ticket(self._comm, "ahead", f"batch {item.number}", torch.device("cpu"))
                    )
                return lambda: self._load(item), shared
            case "copy":
                return lambda: self._copy(item), False
            case "route":
                staleness, trains = self._schedule.staleness, torch.is_grad_enabled()
                item.prepared = [
                    Prepared(each, item.number, staleness, lambda: self._wait_in_forward(item))
                    for each in self._collections
                ]
                return lambda: self._route(item, trains), shared
            case "prefetch":
                return lambda: _prefetch(item, task), False
            case "lookup":
                for each in item.prepared:
                    each.book_lookup()
                return lambda: _look_up(item), shared
        return lambda: _run_own(stage, item), False

    def _load(self, item: Item) -> None:
        if self._exhausted:
            item.ended = True
            return
        self._exhausted = True  # Also if the loader raises.
        try:
            item.values["batch"] = next(self._batches)
        except StopIteration:
            item.ended = True
        if self._comm is not None:
            ranks = self._comm.world_size
            ours = Message(torch.full((ranks,), item.ended, dtype=torch.uint8, device="cpu"), [1] * ranks)
            short = item.tickets[0].fill(lambda: ours).result().data.nonzero()[:, 0].tolist()
            if 0 < len(short) < ranks:
                self.unequal = (
                    f"ranks {short} ran out of batches after {item.number}, so all ranks stop there and the "
                    "others' remaining batches are left out. Give every rank equally many: they may be empty."
                )
            item.ended = bool(short)
        self._exhausted = item.ended

    def _copy(self, item: Item) -> None:
        batch = item.values["batch"]
        item.values["batch"] = to_device(batch, self._device)
        if item.values["batch"] is not batch:
            item.copied = [tensor for tensor in tensors_in(batch) if tensor.layout == torch.strided]
            item.copied_stamp = stamp(*item.copied)

    def _route(self, item: Item, trains: bool) -> None:
        for each in item.prepared:
            each.send(item.values["batch"])
        for each in item.prepared:
            each.receive(self._prefetches, trains)


def _prefetch(item: Item, task: Task) -> None:
    for each in item.prepared:
        each.reserve(lambda: task.urgent)


def _look_up(item: Item) -> None:
    for each in item.prepared:
        each.answer()
    for each in item.prepared:
        each.combine()


def _run_own(stage: Stage, item: Item) -> None:
    result = stage.run(*(item.values[name] for name in stage.reads))  # type: ignore[misc]
    results = (result,) if len(stage.writes) == 1 else result if stage.writes else ()
    if not isinstance(results, tuple) or len(results) != len(stage.writes) or any(r is None for r in results):
        raise InputError(
            f"stage {stage.name!r} must return a value for each of {stage.writes}, but gave {result!r:.80}"
        )
    item.values.update(zip(stage.writes, results, strict=True))
