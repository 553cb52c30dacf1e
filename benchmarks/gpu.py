"""Tables on one GPU: `python -m benchmarks.gpu`, or `--tiny --device cpu` to try it out.

A step looks up 1,048,570 unpooled power-law ids in 10 tables of width 128, and updates their rows. The tables
are resident, or behind a cache that holds 80% of the rows that the batches touch. A side is timed only after
its results have matched those of `nn.EmbeddingBag(sparse=True)`, and forerec's cached rows must equal its
resident ones bit for bit. The sides take turns. Each result is printed as a line of JSON.
"""

import argparse
import copy
import gc
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_sides import RATE, Fbgemm, Forerec, Side, Torch, has_fbgemm
from benchmarks.sides import BenchmarkError
from benchmarks.workloads import Workload
from forerec.errors import ForerecError
from forerec.kernels import checked_device

FULL = Workload(tables=10, features=10, rows=1_000_000, width=128, batch=104_857)
TINY = Workload(tables=3, features=3, rows=2000, width=16, batch=100)
BATCHES, PASSES, CACHED_SHARE = 32, 7, 0.8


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


def kernel_milliseconds(work: Callable[[], None]) -> float:
    """The sum of the GPU's kernels and copies. What a step takes beyond that, the GPU waits for the host."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        work()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profile.key_averages()) / 1000


def compare(sides: dict[str, Side], ids: torch.Tensor, gradient: torch.Tensor) -> Iterator[dict[str, Any]]:
    """Milliseconds a step, a pipeline's start and end included; and forerec's speed over the best peer's."""
    passes = {name: partial(train, side, ids, gradient) for name, side in sides.items()}
    times = torch.tensor(
        [[milliseconds(work, ids.device) for work in passes.values()] for _ in range(PASSES)]
    )
    by_name = dict(zip(sides, times.T / len(ids), strict=True))
    peers = [name for name, side in sides.items() if not isinstance(side, Forerec)]
    peer = min(peers, key=lambda name: by_name[name].median(), default=None)
    for name, own in by_name.items():
        result: dict[str, Any] = {"side": name, "ms_a_step": _spread(own)}
        if ids.is_cuda:
            result["kernel_ms"] = round(kernel_milliseconds(passes[name]) / len(ids), 3)
        if peer and name not in peers:
            result |= {"against": peer, "speed_up": _spread(by_name[peer] / own)}
        yield result


def _spread(values: torch.Tensor) -> list[float]:
    """The median, the least and the most."""
    return [round(float(each), 3) for each in (values.median(), values.min(), values.max())]


def build_sides(
    workload: Workload, rule: str, device: torch.device, cache_rows: int | None, folder: Path
) -> dict[str, Side]:
    setting, sides = (workload, rule, device), {}
    if cache_rows is None:
        sides["nn.EmbeddingBag"] = Torch(*setting)
    if has_fbgemm(device):
        sides["FBGEMM"] = Fbgemm(*setting, cache_rows)
    sides["forerec"] = Forerec(*setting, cache_rows, folder, ahead=cache_rows is not None)
    return sides


def inputs(workload: Workload, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """All batches' ids, and the gradient of every step."""
    workload.ids(0)  # Builds the distribution, once.
    with ThreadPoolExecutor() as pool:
        ids = [torch.from_numpy(each[..., 0]).to(device) for each in pool.map(workload.ids, range(BATCHES))]
    # No sum of these is near zero, where Adam would magnify a difference in rounding.
    generator = torch.Generator(device).manual_seed(0)
    shape = workload.tables, workload.batch, workload.width
    return torch.stack(ids), 0.5 + torch.rand(shape, device=device, generator=generator)


def measure(workload: Workload, device: torch.device, folder: Path) -> Iterator[dict[str, Any]]:
    ids, gradient = inputs(workload, device)
    touched = sum(len(table.unique()) for table in ids.unbind(1))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    yield {"device": name, "torch": torch.__version__, **vars(workload), "touched_rows": touched}
    for rule in ("sgd", "adam"):
        first: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        for tables, rows in (("resident", None), ("cached", int(CACHED_SHARE * touched / workload.tables))):
            sides = build_sides(workload, rule, device, rows, folder)
            for name in sides:
                found = evidence(sides[name], ids, gradient)
                own, (vectors, change) = first.setdefault(name, found), first["nn.EmbeddingBag"]
                if not (torch.equal(found[0], vectors) and found[1].allclose(change, 1e-2, RATE / 100)):
                    raise BenchmarkError(
                        f"{name} ({rule}, {tables}) and nn.EmbeddingBag computed different rows"
                    )
                if name == "forerec" and not torch.equal(found[1], own[1]):
                    raise BenchmarkError(f"forerec's cached and resident rows differ ({rule})")
            sides["forerec, prefetch"] = copy.copy(sides["forerec"])  # The same tables.
            sides["forerec"].ahead, sides["forerec, prefetch"].ahead = False, True
            for result in compare(sides, ids, gradient):
                yield {"rule": rule, "tables": tables, **result}
            del sides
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
