"""Turn SIGTERM and Ctrl-C into a request that the training loop answers with a checkpoint."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any


class Stopped(KeyboardInterrupt):
    """A signal ended the command."""

    def __init__(self, number: int, message: str = "stopped") -> None:
        super().__init__(message)
        self.number = number


@contextlib.contextmanager
def handling_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Off the main thread, where Python allows no handlers, this does nothing."""
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda received, _: handler(received)) for number in numbers}
    report = sys.unraisablehook

    def send_again(lost: Any) -> None:
        """Python drops an exception that is raised while a finalizer runs."""
        if isinstance(lost.exc_value, Stopped):
            threading.Timer(0.01, os.kill, (os.getpid(), lost.exc_value.number)).start()
        else:
            report(lost)

    sys.unraisablehook = send_again if numbers else report
    try:
        yield
    finally:
        sys.unraisablehook = report
        for number, before in previous.items():
            signal.signal(number, before)


def stop_now(number: int) -> None:
    raise Stopped(number)


class StopRequest:
    """A handler that notes the signal. A second Ctrl-C does not wait."""

    number = 0

    def __call__(self, number: int) -> None:
        if self.number and number == signal.SIGINT:
            stop_now(number)
        self.number = number
