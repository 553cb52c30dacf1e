"""A signal may come between any two lines of anyone's code. Each test sends one at a bad place."""

import contextlib
import gc
import importlib
import signal
import sys
import time

import llvmlite.binding as llvm
import pytest

from forerec.training.stopping import Stopped, StopRequest, handling_signals, stop_now


def terminate():
    signal.raise_signal(signal.SIGTERM)


def check_stops(work, handler=stop_now, number=signal.SIGTERM):
    """`work` must end in a `Stopped`, with nothing printed by a finalizer and no signal still to come."""
    printed, late = [], []
    with pytest.MonkeyPatch.context() as patch, handling_signals(late.append):
        patch.setattr(sys, "unraisablehook", lambda lost: printed.append(repr(lost.exc_value)))
        with pytest.raises(Stopped) as caught, handling_signals(handler):
            work()
        assert caught.value.number == number
        del caught
        gc.collect()
        time.sleep(0.05)
    assert (printed, late) == ([], [])


def in_a_finalizer():
    class Unlucky:
        def __del__(self):
            terminate()

    Unlucky()


def where_it_is_swallowed():
    with contextlib.suppress(BaseException):
        terminate()


def where_it_becomes_another_error():
    try:
        terminate()
    except BaseException as error:
        raise ImportError("initialisation failed") from error


def in_a_half_built_object():
    class Handle:
        def __init__(self):
            terminate()
            self.close = lambda: None

        def __del__(self):
            self.close()

    Handle()


@pytest.mark.parametrize(
    "signalled",
    [in_a_finalizer, where_it_is_swallowed, where_it_becomes_another_error, in_a_half_built_object],
)
@pytest.mark.parametrize("seconds_of_work_left", [0, 30])
def test_a_signal_stops_the_work_quietly(signalled, seconds_of_work_left):
    def work():
        signalled()
        time.sleep(seconds_of_work_left)
        finished.append(True)

    finished = []
    check_stops(work)
    assert not (finished and seconds_of_work_left)


@pytest.mark.parametrize("second_ctrl_c", [False, True])
def test_a_stop_waits_until_llvm_is_left(second_ctrl_c, monkeypatch):
    number = signal.SIGINT if second_ctrl_c else signal.SIGTERM
    build, modules = llvm.ffi.ObjectRef.__init__, []

    def interrupted(self, pointer):
        for _ in range(1 + second_ctrl_c):
            signal.raise_signal(number)
        build(self, pointer)

    def work():
        modules.append(llvm.parse_assembly("@answer = global i32 42"))
        time.sleep(30)
        modules.clear()

    monkeypatch.setattr(llvm.ffi.ObjectRef, "__init__", interrupted)
    check_stops(work, StopRequest() if second_ctrl_c else stop_now, number)
    assert "answer" in str(*modules)


def test_a_stop_waits_for_an_import_unless_the_work_runs_inside_it(tmp_path, monkeypatch):
    (tmp_path / "library.py").write_text("import signal\nsignal.raise_signal(signal.SIGTERM)\nwhole = True")
    (tmp_path / "script.py").write_text(
        f"import time\nfrom {__name__} import check_stops\n"
        "def work():\n    global library\n    import library\n    time.sleep(30)\n    del library\n"
        "check_stops(work)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert importlib.import_module("script").library.whole
    finally:
        for name in ("library", "script"):
            sys.modules.pop(name, None)


def test_errors_are_left_alone_when_no_signal_came(monkeypatch):
    class Broken:
        def __del__(self):
            raise KeyError

    printed = []
    monkeypatch.setattr(sys, "unraisablehook", lambda lost: printed.append(lost.exc_type))
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(ValueError), handling_signals(stop_now):
        Broken()
        raise ValueError
    assert (printed, signal.getsignal(signal.SIGTERM)) == ([KeyError], before)


@pytest.mark.parametrize("signalled", [in_a_finalizer, where_it_is_swallowed])
def test_a_stop_that_is_under_way_is_not_handed_to_a_more_patient_handler(signalled):
    def work():
        signalled()
        with handling_signals(StopRequest()):
            time.sleep(0.2)
            finished.append(True)

    finished = []
    check_stops(work)
    assert not finished
