"""Checks with vector clocks that a pipeline orders the accesses that it really makes.

Lanes count as streams do: only a lane's own order and waits on events order anything. So a missing wait
is found even if the threads happened to run in the right order, and whatever the stages declare.
"""

import collections
import threading

from forerec.exchange import call
from forerec.exchange.owner import Owner
from forerec.exchange.updates import Updater
from forerec.pipeline import prefetcher
from forerec.pipeline.lanes import ThreadLanes

Event = collections.namedtuple("Event", "real clock")


class Checker:
    def __init__(self, monkeypatch):
        self.races, self.accesses = set(), collections.defaultdict(list)
        self.clocks = collections.defaultdict(collections.Counter)
        self._lock, self._local = threading.Lock(), threading.local()
        monkeypatch.setattr(prefetcher, "ThreadLanes", lambda: _Lanes(self))
        watched = {
            (call.Route, "receive"): lambda route: ([], [("route", route.request)]),
            (Owner, "reserve"): lambda _, request, *__: ([("route", request)], [("slots", request)]),
            (Owner, "pool"): lambda _, request, *__: (
                [("route", request), ("slots", request), ("tables", 0)],
                [],
            ),
            (call.Lookup, "combine"): lambda lookup: ([], [("outputs", lookup)]),
            (call.Lookup, "take_outputs"): lambda lookup: ([("outputs", lookup)], []),
            (Updater, "apply"): lambda *_: ([], [("tables", 0)]),
        }
        for (kind, name), touched in watched.items():
            monkeypatch.setattr(kind, name, self._watching(getattr(kind, name), name, touched))

    def _watching(self, original, name, touched):
        def method(*arguments):
            result = original(*arguments)
            for writes, resources in enumerate(touched(*arguments)):
                for resource in resources:
                    self._access(resource, name, writes)
            return result

        return method

    def _access(self, resource, name, writes):
        with self._lock:
            lane = getattr(self._local, "lane", "compute")
            clock = self.clocks[lane]
            clock[lane] += 1
            for other_lane, time, other, other_writes in self.accesses[resource]:
                if (writes or other_writes) and clock[other_lane] < time:
                    self.races.add((resource[0], *sorted((name, other))))
            self.accesses[resource].append((lane, clock[lane], name, writes))

    def current_lane(self):
        """The name of the lane that the executor is given as the user's."""
        return "compute"

    def run(self, lane, waits, work, clock):
        with self._lock:
            for event in waits:
                self.clocks[lane] |= event.clock
        before, self._local.lane = getattr(self._local, "lane", "compute"), lane
        work()
        self._local.lane = before
        with self._lock:
            clock.update(self.clocks[lane])


class _Lane:
    def __init__(self, checker, name, real):
        self.checker, self.name, self.real = checker, name, real

    def submit(self, waits, work, uses):
        clock, real = collections.Counter(), [event.real for event in waits]
        done = self.real.submit(real, lambda: self.checker.run(self.name, waits, work, clock), uses)
        return Event(done, clock)


class _Lanes(ThreadLanes):
    def __init__(self, checker):
        super().__init__()
        self.checker = checker

    def background(self, name):
        return _Lane(self.checker, name, super().background(name))

    def current(self):
        return _Lane(self.checker, self.checker.current_lane(), super().current())
