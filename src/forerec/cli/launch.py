"""Start ranks on this machine, and run a command's work on each rank."""

import contextlib
import json
import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerec.cli.output import Display, printable, show
from forerec.errors import InputError

if TYPE_CHECKING:
    from forerec.training.job import Job

# Set for the ranks that `--ranks` starts: a private folder to meet in, and the launcher's process id.
FOLDER, PARENT = "FOREREC_LAUNCH_FOLDER", "FOREREC_LAUNCH_PARENT"
SHUTDOWN_SECONDS = 3600  # A checkpoint of large tables takes a while. A second signal does not wait.


class Ended(Exception):
    """The command ends with this exit code and message."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


def fail(code: int, message: str) -> int:
    """Report a failure. Local ranks leave it to their launcher, which says it once."""
    if FOLDER in os.environ:
        partial = Path(os.environ[FOLDER], f"{os.environ['RANK']}.partial")
        with contextlib.suppress(OSError):  # The disk is full, or the launcher and its folder have gone.
            partial.write_text(json.dumps([code, message]))
            partial.rename(partial.with_suffix(".failure"))
            return code
    print(printable(message), file=sys.stderr, flush=True)
    return code


def run_job(
    arguments: list[str],
    work: Callable[["Job"], Mapping[str, Any]],
    *,
    ranks: int | None,
    device: str,
    memory: str | None,
    as_json: bool,
    backend: str | None = None,
) -> None:
    """Do `work` on every rank and show its result, starting the ranks first if that is asked for."""
    from forerec.cli import joining
    from forerec.planner import parse_size
    from forerec.training.stopping import Stopped, handling_signals, stop_now

    if FOLDER in os.environ:
        threading.Thread(target=_follow_launcher, args=(int(os.environ[PARENT]),), daemon=True).start()
    budget = None if memory is None else parse_size(memory, "--memory")
    launched = int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None
    if launched and ranks and launched != ranks:
        raise InputError(f"--ranks is {ranks}, but the launcher started {launched}; leave --ranks out")
    joining.check_usable(
        device, backend, int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if launched else ranks or 1
    )
    try:
        with handling_signals(stop_now):
            if launched is None and ranks and ranks > 1:
                _start_ranks(arguments, ranks)
                return
            from torch.distributed import get_backend

            from forerec.training.job import Job

            chosen = joining.take_device(device)
            with joining.join(launched or 1, chosen, backend, os.environ.get(FOLDER)) as group:
                first = group is None or group.rank() == 0
                with Display(visible=first) as display:
                    if group is not None:
                        display.say(f"{group.size()} ranks, over {get_backend()}")
                    result = work(Job(group, chosen, budget, display))
                if first:
                    show(result, as_json)
    except Stopped as stopped:
        raise Ended(128 + stopped.number, str(stopped)) from None


def _follow_launcher(parent: int) -> None:
    """A launcher that is killed cannot stop its ranks, so each one watches for that."""
    while os.getppid() == parent:
        time.sleep(0.1)
    shutil.rmtree(os.environ[FOLDER], ignore_errors=True)
    os.kill(os.getpid(), signal.SIGKILL)


def _start_ranks(arguments: list[str], ranks: int) -> None:
    import torch
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, start_processes

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="forerec-ranks-") as folder:
        shared = {
            FOLDER: folder,
            PARENT: str(os.getpid()),
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "UCX_NET_DEVICES": "lo",
            "OMP_NUM_THREADS": str(max(torch.get_num_threads() // ranks, 1)),
        }
        processes = None
        try:
            processes = start_processes(
                name="forerec",
                entrypoint=sys.executable,
                args=dict.fromkeys(range(ranks), ("-m", "forerec", *arguments)),
                envs={rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)},
                logs_specs=DefaultLogsSpecs(log_dir=folder),
            )
            result = processes.wait(period=0.05)
            failures = result.failures if result else {}
            lost = [f"rank {rank} ended with code {failure.exitcode}" for rank, failure in failures.items()]
            fallback = (1, f"error: {', '.join(lost)}") if lost else None
        except SignalException as stopped:
            fallback = (128 + stopped.sigval, "stopped")
            if processes is not None:  # Or else those that have started end with this process.
                try:
                    processes.close(stopped.sigval, timeout=SHUTDOWN_SECONDS)
                except SignalException:
                    processes.close(signal.SIGKILL)
        if fallback is not None:
            raise Ended(*_cause(Path(folder), *fallback))


def _cause(folder: Path, code: int, message: str) -> tuple[int, str]:
    """The most telling failure: bad input, else the signal that came, else a rank's own words."""
    failures = [json.loads(file.read_text()) for file in sorted(folder.glob("*.failure"))]
    for wanted in (2, code) if code != 1 else (2,):
        for failure in failures:
            if failure[0] == wanted:
                return failure[0], failure[1]
    said = [text for _, text in failures]
    return code, "\n".join([message, *said[:1]])
