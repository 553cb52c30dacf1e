"""Start ranks on this machine, and join the ranks that this launcher or torchrun started."""

import contextlib
import json
import logging
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerec.cli.output import Display, printable, show
from forerec.errors import CollectiveError, ForerecError, InputError

if TYPE_CHECKING:
    import torch

    from forerec.training.job import Job

# Set for the ranks that `--ranks` starts: a private folder to meet in, and the launcher's process id.
FOLDER, PARENT = "FOREREC_LAUNCH_FOLDER", "FOREREC_LAUNCH_PARENT"
BACKENDS = {"cpu": ("gloo", "forerec_ucc"), "cuda": ("nccl",)}
# DDP raises a plain RuntimeError when a collective fails, whether it is ours or one that it posts itself.
_LOST_PEER = re.compile(r"(CollectiveError:|gloo/transport/\S*) (.*)")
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
    from forerec.planner import parse_size
    from forerec.training.stopping import Stopped, handling_signals, stop_now

    budget = None if memory is None else parse_size(memory, "--memory")
    launched = int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None
    if launched and ranks and launched != ranks:
        raise InputError(f"--ranks is {ranks}, but the launcher started {launched}; leave --ranks out")
    _check_device(device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if launched else ranks or 1)
    _check_backend(backend, device)
    try:
        with handling_signals(stop_now):
            if launched is None and ranks and ranks > 1:
                _start_ranks(arguments, ranks)
                return
            from forerec.training.job import Job

            chosen = _take_device(device)
            with _join(launched or 1, chosen, backend) as group:
                first = group is None or group.rank() == 0
                with Display(visible=first) as display:
                    result = work(Job(group, chosen, budget, display))
                if first:
                    show(result, as_json)
    except Stopped as stopped:
        raise Ended(128 + stopped.number, str(stopped)) from None


def _check_device(name: str, local_ranks: int) -> None:
    import torch

    from forerec.cli.doctor import usable_devices

    if name not in usable_devices():
        why = f"torch {torch.__version__} finds no GPU" if name == "cuda" else "it is not a device type"
        raise InputError(f"--device {name} cannot be used: {why}; choose from {', '.join(usable_devices())}")
    if name == "cuda" and local_ranks > (count := torch.cuda.device_count()):
        raise InputError(f"{local_ranks} ranks on this host need a GPU each, and it has {count}; start fewer")


def _take_device(name: str) -> "torch.device":
    import torch

    if name == "cpu":
        return torch.device(name)
    device = torch.device(name, int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def _check_backend(backend: str | None, device: str) -> None:
    from forerec.comm import ucc

    if backend is not None and backend not in BACKENDS[device]:
        raise InputError(
            f"--backend {backend} cannot be used with --device {device}; "
            f"choose from {', '.join(BACKENDS[device])}"
        )
    if backend == ucc.NAME and not (status := ucc.status())[0]:
        raise InputError(f"--backend {backend} cannot be used: {status[1]}")


@contextlib.contextmanager
def _join(
    world_size: int, device: "torch.device", backend: str | None
) -> Iterator["torch.distributed.ProcessGroup | None"]:
    import torch.distributed as dist

    from forerec.comm import communicator, default_backend

    if world_size == 1:
        yield None
        return
    if FOLDER in os.environ:
        threading.Thread(target=_follow_launcher, args=(int(os.environ[PARENT]),), daemon=True).start()
    backend = backend or default_backend(device.type, os.environ.get("LOCAL_WORLD_SIZE") == str(world_size))
    rank = int(os.environ["RANK"])
    try:
        dist.init_process_group(backend, store=_store(), rank=rank, world_size=world_size)
    except ForerecError:
        raise
    except RuntimeError as error:
        raise CollectiveError(f"rank {rank} could not join its peers: {error}") from error
    try:
        yield dist.group.WORLD
    except RuntimeError as error:
        if not isinstance(error, ForerecError) and (cause := _LOST_PEER.search(str(error))):
            raise CollectiveError(f"rank {rank} lost a peer: {cause[2]}") from error
        raise
    communicator().close()  # After a failure the process just exits, which tells its peers.
    dist.destroy_process_group()


def _store() -> "torch.distributed.Store":
    import torch.distributed as dist

    if FOLDER in os.environ:  # A file, since a TCP store would listen on every interface.
        return dist.FileStore(os.path.join(os.environ[FOLDER], "store"), -1)
    # torchrun's store outlives a restart, and still holds the addresses of the ranks before.
    store = next(dist.rendezvous("env://"))[0]
    return dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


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
