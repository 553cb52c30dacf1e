"""The launcher's watch over real processes, which run small scripts in place of the command."""

import signal
import subprocess
import sys

import pytest

from forerec.cli import supervising
from forerec.training.stopping import Stopped

WAITS = "print(flush=True); time.sleep(1000)"
DEAF = f"signal.signal(signal.SIGTERM, signal.SIG_IGN); {WAITS}"  # As a rank that waits in native code.
SAVES = f"signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.6), sys.exit(143))); {WAITS}"


@pytest.fixture
def launch(monkeypatch):
    """Runs scripts as ranks, with these signals sent as the first one starts. None may be left."""
    started = []
    monkeypatch.setattr(supervising, "GRACE_SECONDS", 0.2)

    def run(scripts, signals=()):
        def start(_, environment):
            command = [sys.executable, "-c", f"import signal, sys, time; {environment['script']}"]
            started.append(rank := subprocess.Popen(command, stdout=subprocess.PIPE))
            with rank.stdout:
                rank.stdout.readline()
            for number in signals if len(started) == 1 else ():
                signal.raise_signal(number)
            return rank

        monkeypatch.setattr(supervising, "start_rank", start)
        return supervising.supervise([], [{"script": script} for script in scripts])

    yield run
    assert all(rank.returncode is not None for rank in started)


def test_ranks_that_finish_are_no_failure(launch):
    assert launch(["pass", "time.sleep(0.3)"]) == (0, {})


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_between_two_starts_stops_both_though_one_waits_for_the_other(launch, number):
    assert launch([WAITS, DEAF], [number]) == (number, {0: -signal.SIGTERM})


def test_ranks_get_the_time_to_write_a_checkpoint(launch):
    assert launch([SAVES], [signal.SIGINT]) == (signal.SIGINT, {0: 143})


def test_only_the_rank_that_failed_first_is_named(launch):
    assert launch([WAITS, DEAF, "sys.exit(3)"]) == (0, {2: 3})


def test_a_rank_that_never_stops_is_killed_in_the_end(launch, monkeypatch):
    monkeypatch.setattr(supervising, "SHUTDOWN_SECONDS", 0.1)
    assert launch([DEAF], [signal.SIGTERM]) == (signal.SIGTERM, {0: -signal.SIGKILL})


def test_a_second_ctrl_c_does_not_wait(launch, monkeypatch):
    monkeypatch.setattr(supervising.time, "sleep", lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Stopped):
        launch([DEAF, DEAF], [signal.SIGINT])
