"""A run whose terminal closes."""

import os
import pty
import select
import signal
import subprocess
import sys

from forerec.training.stopping import handling_signals
from tests.support.logs import write_log

# The command takes the terminal as its own, and waits at its third step until the test has closed it.
SCRIPT = """
import fcntl, os, sys, termios
from forerec.cli import main
from forerec.training.display import Display
fcntl.ioctl(2, termios.TIOCSCTTY, 0)
advance = Display.advance
def pause(self, task, done, total=None):
    if (task, done) == ("training", 3):
        os.write(1, b"!")
        os.read(0, 1)
    advance(self, task, done, total)
Display.advance = pause
sys.exit(main(["train", "log.csv", "--out", "run"]))
"""


def test_a_closed_terminal_leaves_a_checkpoint(tmp_path):
    write_log(tmp_path / "log.csv", 600)  # An epoch ends, and is reported, before the next look for a signal.
    window, terminal = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT],
        cwd=tmp_path,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=terminal,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as command:
        os.close(terminal)
        while command.stdout not in select.select([window, command.stdout], [], [])[0]:
            os.read(window, 1 << 16)
        os.close(window)
        command.communicate(b"!")
    assert command.returncode == 128 + signal.SIGHUP
    assert (tmp_path / "run/work/checkpoint/checkpoint.json").exists()


def test_under_nohup_a_command_goes_on():
    seen, before = [], signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with handling_signals(seen.append):
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert seen == []
