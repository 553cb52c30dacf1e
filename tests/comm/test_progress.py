import sys
import threading
import time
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
