"""Derives every wait from what tasks read and write. Nothing else in the pipeline waits for a lane."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from forerec.pipeline.lanes import Lanes, Uses
from forerec.pipeline.schedule import COMPUTE
from forerec.pipeline.timeline import Task, Timeline


@dataclass(eq=False)
class Resource:
    writer: Task | None = None
    readers: dict[str, Task] = field(default_factory=dict)  # Since that write; a lane's last covers the rest.


class Executor:
    """One thread submits tasks, in the schedule's order. They wait only for earlier ones: no deadlock."""

    def __init__(self, lanes: Lanes, timeline: Timeline) -> None:
        self._lanes, self._timeline = lanes, timeline
        self._last: dict[str, Task] = {}

    def submit(
        self,
        task: Task,
        reads: Iterable[Resource],
        writes: Iterable[Resource],
        work: Callable[[], None] | None = None,
        collective: bool = False,
        uses: Uses = tuple,
    ) -> None:
        reads, writes = list(reads), list(writes)
        conflicts = [resource.writer for resource in reads + writes]
        conflicts += [reader for resource in writes for reader in resource.readers.values()]
        waits = [other for other in dict.fromkeys(conflicts) if other is not None]
        task.needs = [other for other in (*waits, self._last.get(task.lane)) if other and not other.done]
        self._last[task.lane] = task
        for resource in reads:
            resource.readers[task.lane] = task
        for resource in writes:
            resource.writer, resource.readers = task, {}
        self._timeline.queued(task)
        inline = task.lane == COMPUTE
        awaited = _hurry(task.needs) if inline or collective else []
        lane, start = (
            self._lanes.current() if inline else self._lanes.background(task.lane),
            time.perf_counter(),
        )
        task.event = lane.submit(self._events(task, waits), lambda: self._run(task, work), uses)
        if inline:
            self._timeline.stalled([*awaited, task] if work else awaited, start, task.ended)

    def _events(self, task: Task, waits: list[Task]) -> list[Any]:
        return [other.event for other in waits]

    def _run(self, task: Task, work: Callable[[], None] | None) -> None:
        task.began = time.perf_counter()
        try:
            if work is not None:
                with self._timeline.span(task):
                    work()
        finally:
            task.ended, task.done, task.needs = time.perf_counter(), True, []


def _hurry(tasks: list[Task]) -> list[Task]:
    """Mark these tasks, and all that they need, as urgent. Gives those that are not done."""
    found: dict[Task, None] = {}
    stack = list(tasks)
    while stack:
        if not (task := stack.pop()).done and task not in found:
            task.urgent, found[task] = True, None
            stack += task.needs
    return list(found)
