"""Tables alone, against FBGEMM."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from benchmarks.harness import Options, alternate, build
from benchmarks.results import Result, milliseconds
from benchmarks.sides import Side
from benchmarks.table_tasks import Copy, FbgemmTables, ForerecTables
from benchmarks.workloads import Workload

CASES = {
    f"{bag}-{'zipf' if zipf else 'uniform'}": Workload(bag=bag, zipf=zipf)
    for bag in (1, 20)
    for zipf in (False, True)
}
SHAPES = {
    f"{shape}-{case}": replace(CASES[case], **change)
    for shape, change in {
        "width16": {"width": 16},
        "width128": {"width": 128},
        "single": {"tables": 1, "rows": 26 * 200_000},  # The same rows and lookups, all in one table.
        "batch256": {"batch": 256},
    }.items()
    for case in ("1-zipf", "20-uniform")
}
_SMALL = Workload(bag=2, rows=20_000, batch=1024)
GROWTH = {
    "base": _SMALL,
    "10x-rows": replace(_SMALL, rows=200_000),
    "10x-tables": replace(_SMALL, tables=260, features=260),
    "10x-batch": replace(_SMALL, batch=10_240),
    "10x-bag": replace(_SMALL, bag=20),
}
TARGETS = {1: (2, 3), 2: (3, 5)}  # By threads.
MEMORY_CASE = "20-uniform"


def tables(options: Options) -> Iterator[Result]:
    """Lookup and update of 26 tables against FBGEMM, and as a share of copy bandwidth."""
    ratios: dict[int, list[np.ndarray]] = {threads: [] for threads in options.threads}
    for threads, result in _compare(CASES, options):
        if result.unit == "×":
            ratios[threads].append(result.ratios)
        yield result
    for threads, cases in ratios.items():
        if len(cases) == len(CASES):
            mean = np.exp(np.log(cases).mean(0))
            yield Result(
                f"geometric mean, {_threads(threads)}", mean, targets=TARGETS.get(threads, (None, None))
            )


def shapes(options: Options) -> Iterator[Result]:
    """The same at widths 16 and 128, in one large table, and at batch 256."""
    return (result for _, result in _compare(SHAPES, options))


def growth(options: Options) -> Iterator[Result]:
    """26 tables of 20,000 rows at batch 1,024 with 2 Zipf ids a bag, then ten times each of those numbers."""
    return (result for _, result in _compare(GROWTH, options))


def _compare(cases: Mapping[str, Workload], options: Options) -> Iterator[tuple[int, Result]]:
    copied = 2**20 if options.tiny else 2**29  # Far more than any cache holds.
    with Side("forerec") as ours, Side("FBGEMM") as peer, Side("copy") as copy:
        for name, case in options.chosen(cases):
            workload = options.sized(case)
            ours.threads = peer.threads = max(options.threads)
            build({peer: (FbgemmTables, workload), ours: (ForerecTables, workload)}, tolerance=1e-4)
            sides = [ours, peer]
            if name == MEMORY_CASE:
                copy.call(Copy, copied)
                sides.append(copy)
            for threads in options.threads:
                ours.threads = peer.threads = copy.threads = threads
                mine, theirs, *copying = alternate(sides, options)
                label = f"{name}, {_threads(threads)}"
                figures = milliseconds({ours.name: mine, peer.name: theirs})
                yield threads, Result(label, theirs / mine, figures=figures)
                if copying:
                    yield threads, _memory_share(label, _row_bytes(workload) / mine, 2 * copied / copying[0])


def _row_bytes(workload: Workload) -> int:
    """A lookup reads a row for each id. An update reads and writes each distinct row."""
    ids = workload.ids(0)
    distinct = sum(len(np.unique(ids[table :: workload.tables])) for table in range(workload.tables))
    return (ids.size + 2 * distinct) * workload.width * 4


def _memory_share(label: str, rows: np.ndarray, copy: np.ndarray) -> Result:
    """Both rates count bytes read and bytes written."""
    figures = {"rows GB/s": float(np.median(rows)) / 1e9, "copy GB/s": float(np.median(copy)) / 1e9}
    return Result(f"{label}, of copy bandwidth", rows / copy, "%", (None, 0.7), figures)


def _threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"
