"""How the time and memory of preparing a log, and of one epoch of its batches, grow with its rows."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Options, cores
from benchmarks.results import Result
from benchmarks.sides import BenchmarkError, Side, Task
from forerec.data import prepare, synth

CASES = {"criteo": (1_000_000, 10_000_000)}  # Rows.
MOST_ROUNDS = 3
_TINY = (2000, 20_000)


class Pass(Task):
    def __init__(self, warm_up: Path) -> None:
        self.measure(warm_up, _TINY[0])  # Loads the kernels.

    def measure(self, log: Path, rows: int) -> tuple[float, float, float]:
        """The seconds of preparation and of the epoch, and the peak megabytes of this process."""
        with tempfile.TemporaryDirectory(dir=log.parent) as folder:
            start = time.perf_counter()
            data = prepare([log], Path(folder, "prepared"))
            prepared = time.perf_counter()
            seen = sum(len(batch.labels) for batch in data.train.batches(2048))
            end = time.perf_counter()
        if seen + data.valid.rows != rows:
            raise BenchmarkError(f"{seen + data.valid.rows:,} of {rows:,} rows arrived")
        # Not getrusage, whose peak a process inherits from its parent.
        kilobytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        return prepared - start, end - prepared, int(kilobytes) / 1024


def data_scale(options: Options) -> Iterator[Result]:
    """Preparation and an epoch at 10 million rows against 1 million: 100% is linear time, or flat memory."""
    for name, full in options.chosen(CASES):
        sizes = _TINY if options.tiny else full
        with tempfile.TemporaryDirectory() as folder:
            logs = {rows: Path(folder, f"{rows}.tsv") for rows in (_TINY[0], *sizes)}
            for rows, log in logs.items():
                synth(log, rows, criteo=True, ids=200_000)

            def once(rows: int, logs: dict[int, Path] = logs) -> tuple[float, float, float]:
                with Side(f"{rows:,} rows", threads=cores()) as side:  # A new process, for its own peak.
                    side.call(Pass, logs[_TINY[0]])
                    return side.call("measure", logs[rows], rows)[0]

            rounds = [[once(rows) for rows in sizes] for _ in range(min(options.rounds, MOST_ROUNDS))]
        small, large = np.array(rounds).transpose(1, 2, 0)  # Each [measure, round].
        growth = sizes[1] / sizes[0]
        measures = (("preparation", "s", growth), ("epoch", "s", growth), ("peak memory", "MB", 1))
        for (measure, unit, allowed), before, after in zip(measures, small, large, strict=True):
            figures = {
                f"{unit} at {rows:,} rows": float(np.median(values))
                for rows, values in zip(sizes, (before, after), strict=True)
            }
            yield Result(f"{name}, {measure}", allowed * before / after, "%", figures=figures)
