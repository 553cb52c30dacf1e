"""Tables on one GPU: `python -m benchmarks.gpu`, or `--tiny --device cpu` to try it out.

A step looks up 1,048,570 unpooled power-law ids in 10 tables of width 128, and updates their rows. The tables
are resident, or behind a cache that holds 80% of the rows that the batches touch. A side is timed only after
its results have matched those of `nn.EmbeddingBag(sparse=True)`. Each result is printed as a line of JSON.
"""

import argparse
import gc
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_sides import RATE, Fbgemm, Forerec, Side, Torch, has_fbgemm
from benchmarks.sides import BenchmarkError
from benchmarks.workloads import Workload, noise
from forerec.errors import ForerecError
from forerec.kernels import checked_device

FULL = Workload(tables=10, features=10, rows=1_000_000, width=128, batch=104_857)
TINY = Workload(tables=3, features=3, rows=2000, width=16, batch=100)
BATCHES, PASSES, CACHED_SHARE = 32, 5, 0.8
SECONDS_A_SIDE = 15  # No further timed pass starts after this, which bounds the whole run.


def train(side: Side, ids: torch.Tensor, gradient: torch.Tensor) -> None:
    for batch in side.batches(map(side.inputs, ids)):
        side.step(batch, gradient)


def evidence(side: Side, ids: torch.Tensor, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The first batch's vectors, and their change in a pass over all batches, which also fills the caches."""
    with torch.no_grad():
        before = torch.cat(side.look_up(side.inputs(ids[0])))
    train(side, ids, gradient)
    with torch.no_grad():
        return before, torch.cat(side.look_up(side.inputs(ids[0]))) - before


def milliseconds(work: Callable[[], None], device: torch.device) -> float:
    if device.type == "cpu":
        began = time.perf_counter()
        work()
        return 1000 * (time.perf_counter() - began)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def step_times(side: Side, ids: torch.Tensor, gradient: torch.Tensor) -> list[float]:
    """Milliseconds a step in each pass, the start and end of its pipeline included."""
    times, deadline = [], time.monotonic() + SECONDS_A_SIDE
    while not times or (len(times) < PASSES and time.monotonic() < deadline):
        times.append(milliseconds(partial(train, side, ids, gradient), ids.device) / len(ids))
    return times


def sides(
    workload: Workload, rule: str, device: torch.device, cache_rows: int, folder: Path
) -> Iterator[tuple[str, str, Callable[[], Side]]]:
    """The reference comes first, and then each peer before the sides that are compared with it."""
    setting = workload, rule, device
    yield "nn.EmbeddingBag", "resident", partial(Torch, *setting)
    for tables, rows in (("resident", None), ("cached", cache_rows)):
        if has_fbgemm(device):
            yield "FBGEMM", tables, partial(Fbgemm, *setting, rows)
        yield "forerec", tables, partial(Forerec, *setting, rows, folder, ahead=True)
        if rows is None:
            yield "forerec, no prefetch", tables, partial(Forerec, *setting, rows, folder, ahead=False)


def measure(workload: Workload, device: torch.device, folder: Path) -> Iterator[dict[str, Any]]:
    ids = torch.stack([torch.from_numpy(workload.ids(step)[..., 0]) for step in range(BATCHES)]).to(device)
    touched = sum(len(table.unique()) for table in ids.unbind(1))
    cache_rows = int(CACHED_SHARE * touched / workload.tables)
    # No sum of these is near zero, where Adam would magnify a difference in rounding.
    gradient = (1 + noise((workload.tables, workload.batch, workload.width), 0, 0.5)).to(device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    yield {"device": name, "torch": torch.__version__, **vars(workload), "touched_rows": touched}
    for rule in ("sgd", "adam"):
        expected = peer = None
        for name, tables, build in sides(workload, rule, device, cache_rows, folder):
            side = build()
            found = evidence(side, ids, gradient)
            expected = expected or found
            if not (torch.equal(found[0], expected[0]) and found[1].allclose(expected[1], 1e-2, RATE / 100)):
                raise BenchmarkError(f"{name} ({rule}, {tables}) and nn.EmbeddingBag computed different rows")
            times = step_times(side, ids, gradient)
            median = statistics.median(times)
            result = {"side": name, "rule": rule, "tables": tables, "ms_a_step": round(median, 3)}
            result |= {"range": [round(min(times), 3), round(max(times), 3)], "passes": len(times)}
            if isinstance(side, Forerec):
                result |= {"against": peer[0], "speed_up": round(peer[1] / median, 2)}
            else:
                peer = f"{name}, {tables}", median
            yield result
            del side
            gc.collect()  # The old tables go before the new ones come.
            torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="small shapes, whose times mean nothing")
    arguments = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory(prefix="forerec-bench-") as folder:
            for result in measure(
                TINY if arguments.tiny else FULL, checked_device(arguments.device), Path(folder)
            ):
                print(json.dumps(result), flush=True)
    except (BenchmarkError, ForerecError) as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
