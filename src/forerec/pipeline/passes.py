"""One pass over the batches: submits the schedule's stages step by step, around the user's loop."""

import functools
import time
import warnings
from collections.abc import Generator, Iterator
from typing import Any

import torch

from forerec.comm import Communicator
from forerec.errors import UsageError
from forerec.exchange import DataPath
from forerec.pipeline.executor import Executor, Resource, Task
from forerec.pipeline.lanes import Lanes, Uses
from forerec.pipeline.schedule import COMPUTE, TABLES, Schedule, Stage
from forerec.pipeline.stages import Item, Stages, Work
from forerec.pipeline.timeline import Timeline
from forerec.tables import Collection


class Pass:
    """The loop takes part as tasks on its own lane: the hand-over of a batch, forward, and each update."""

    def __init__(
        self,
        schedule: Schedule,
        collections: list[Collection],
        comm: Communicator | None,
        device: torch.device,
        batches: Iterator[Any],
        lanes: Lanes,
        timeline: Timeline,
    ) -> None:
        self._schedule, self._collections, self._lanes, self._timeline = (
            schedule,
            collections,
            lanes,
            timeline,
        )
        self._paths = [collection.data_path() for collection in collections]
        self._stages = Stages(schedule, collections, comm, device, batches, self._forward)
        self._executor = Executor(lanes, timeline)
        self._tables = Resource()
        self._items: dict[int, Item] = {}
        self._tasks: dict[int, list[Task]] = {}
        self._step = -schedule.depth
        self._to_step: set[DataPath] | None = None  # Whose update the stages after the loop still wait for.
        self._closed = False

    def run(self) -> Generator[Any, None, None]:
        for path in self._paths:
            path.watchers.append(self)
        try:
            # Whatever the caller has done to the tables so far.
            self._loop_task("update", writes=[self._tables])
            while True:
                self._submit(self._schedule.before)
                self._to_step = {c.data_path() for c in self._collections if c.optimizer is not None}
                if item := self._items.get(self._step):
                    if not self._hand_over(item):
                        break
                    began = time.perf_counter()
                    yield item.values["batch"]
                    self._timeline.busy("loop", COMPUTE, item.number, began)
                self._after_update()
                if item:
                    self._retire(item)
                self._step += 1
            if self._stages.unequal:
                warnings.warn(self._stages.unequal, RuntimeWarning, stacklevel=3)
        finally:
            self._close()

    def _submit(self, stages: tuple[Stage, ...]) -> None:
        for stage in stages:
            if (number := self._step + stage.ahead) >= 0:
                item, task = (
                    self._items.setdefault(number, Item(number)),
                    Task(stage.name, number, stage.lane),
                )
                self._tasks.setdefault(number, []).append(task)
                work, collective = self._stages.book(stage, item, task)
                reads, writes = self._resources(item, stage.reads), self._resources(item, stage.writes)
                # Every stage waits to hear that the batch exists, and the batch's end waits for every stage.
                (writes if stage.name == "load" else reads).append(item.resources[""])
                # A torch optimizer changes weights unannounced, on the loop's lane.
                if TABLES in stage.reads:
                    reads.append(so_far := Resource())
                    self._loop_task("so far", writes=[so_far])
                uses = functools.partial(item.tensors, stage.reads)
                self._executor.submit(task, reads, writes, self._guarded(work, item, task), collective, uses)

    def _resources(self, item: Item, names: tuple[str, ...]) -> list[Resource]:
        return [self._tables if name == TABLES else item.resources[name] for name in names]

    def _guarded(self, work: Work, item: Item, task: Task) -> Work:
        def run() -> None:
            try:
                if not (item.ended or item.error or self._closed):
                    work()
            except BaseException as error:
                error.add_note(f"Raised in the prefetch stage {task.name!r}, on batch {item.number}.")
                item.error = item.error or error
                if task.lane == COMPUTE and not isinstance(error, Exception):
                    raise
            if item.ended or item.error:
                item.abandon(
                    item.error if isinstance(item.error, Exception) else UsageError("there is no such batch")
                )
            if self._closed:
                item.release()

        return run

    def _loop_task(self, name: str, reads: Any = (), writes: Any = (), uses: Uses = tuple) -> None:
        self._executor.submit(Task(name, self._step, COMPUTE), reads, writes, uses=uses)

    def _hand_over(self, item: Item) -> bool:
        self._loop_task("hand over", writes=[item.resources["batch"]], uses=lambda: item.tensors(("batch",)))
        if item.error is not None:
            raise item.error
        if not item.ended and item.changed():
            raise UsageError(
                f"batch {item.number} was changed in place while it waited for its turn: with "
                "look-ahead, a loader must make new tensors for every batch"
            )
        for each in () if item.ended else item.prepared:
            if each.features is not None:
                each.features._prepared[each.path] = each
        return not item.ended

    def _forward(self, item: Item) -> None:
        reads = self._schedule.loop.reads
        self._loop_task("forward", reads=self._resources(item, reads), uses=lambda: item.tensors(reads))
        if item.error is not None:
            raise item.error

    def before_change(self, path: DataPath) -> None:
        self._loop_task("update", writes=[self._tables])

    def after_change(self, path: DataPath, stepped: bool) -> None:
        self._loop_task("update", writes=[self._tables])  # Later lookups wait for this, the change's end.
        if stepped and self._to_step:
            self._to_step.discard(path)
            if not self._to_step:
                self._after_update()

    def _after_update(self) -> None:
        if self._to_step is not None:
            self._to_step = None
            if item := self._items.get(self._step):
                self._loop_task("release", writes=[item.resources["slots"]])
                item.release()
            self._submit(self._schedule.after)

    def _retire(self, item: Item) -> None:
        self._loop_task("retire", writes=[item.resources[""]])
        if item.error is not None:
            raise item.error
        self._forget(item)
        del self._items[item.number], self._tasks[item.number]

    def _forget(self, item: Item) -> None:
        item.release()
        for each in item.prepared:
            if each.features is not None and each.features._prepared.get(each.path) is each:
                del each.features._prepared[each.path]
        item.prepared = []  # They refer back to the item; its buffers must not wait for the collector.

    def _close(self) -> None:
        self._closed = True
        for path in self._paths:
            path.watchers.remove(self)
        for number, item in self._items.items():
            item.abandon(UsageError("it left the prefetch loop"))
            for task in self._tasks[number]:
                task.urgent = True
        self._lanes.close()
        for number, item in self._items.items():
            item.release()
            if all(task.done for task in self._tasks[number]):
                self._forget(item)
