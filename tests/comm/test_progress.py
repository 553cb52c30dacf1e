import sys
import threading
import time
import types
from concurrent.futures import Future

from forerec.comm import progress
from forerec.comm.progress import Wait


def start(wait):
    resumed = Future()

    def job():
        resumed.set_result((yield wait))

    progress.submit(job())
    return resumed


def test_a_waiting_job_blocks_no_other_and_is_not_polled():
    gate, looks = threading.Event(), []
    waiting = start(Wait(lambda: looks.append(1) or gate.is_set()))
    assert start(Wait(lambda: True)).result(30)
    time.sleep(0.2)
    assert not waiting.done() and len(looks) < 10
    gate.set()
    progress.wake()
    assert waiting.result(30)


def test_a_polled_job_needs_no_wake_and_a_deadline_resumes_with_false():
    polls = []
    assert start(Wait(lambda: len(polls) > 100, poll=lambda *_: polls.append(1))).result(30) is True
    assert start(Wait(lambda: False, time.monotonic() + 0.05)).result(30) is False


def test_a_job_can_submit_a_job_and_await_it():
    finished = Future()

    def outer():
        inner = start(Wait(progress.on_progress_thread))
        inner.add_done_callback(progress.wake)
        yield Wait(inner.done)
        finished.set_result(inner.result())

    progress.submit(outer())
    assert finished.result(30) is True


def test_a_broken_job_is_reported_and_the_thread_goes_on(monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "excepthook", lambda kind, *_: reported.append(kind))
    start(Wait(lambda: 1 / 0))
    assert start(Wait(lambda: True)).result(30)
    assert reported == [ZeroDivisionError]


def test_a_deadline_that_passes_as_the_thread_falls_asleep_still_wakes_it(monkeypatch):
    """It takes an interrupt at that instant, so there are many tries, each just before its deadline."""
    finished, looks = threading.Event(), [0]

    def clock():
        looks[0] += 1
        return 1 - 1e-9 if looks[0] <= 4 else 2

    def job():
        for _ in range(20_000):
            looks[0] = 0
            progress.wake()
            yield Wait(lambda: False, 1)
        finished.set()

    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=clock))
    progress.submit(job())
    try:
        assert finished.wait(30)
    finally:
        looks[0] = 4
        progress.wake()
