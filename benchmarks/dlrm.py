"""Whole DLRM training steps, against TorchRec."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from benchmarks.dlrm_tasks import ForerecDlrm, Layers, TorchrecDlrm
from benchmarks.harness import Options, alternate, build, cores
from benchmarks.results import Result, milliseconds
from benchmarks.sides import Side
from benchmarks.workloads import Workload

LIGHT = Layers(bottom=(128, 64), top=(256, 128))
HEAVY = Layers(bottom=(512, 256, 64), top=(512, 256))
CASES = {
    f"{name}-{bag}": (layers, Workload(bag=bag))
    for name, layers in {"light": LIGHT, "heavy": HEAVY}.items()
    for bag in (1, 20)
}
RANK_CASES = {name: case for name, case in CASES.items() if case[0] == LIGHT}
TARGETS = {LIGHT: (1.5, 2.5), HEAVY: (1.1, 1.5)}
# Rounding can tip a ReLU, and Adagrad's first update of a row has the same size however small its gradient.
TOLERANCE = 1e-2


def dlrm(options: Options) -> Iterator[Result]:
    """A step in one process, against the faster of TorchRec's one rank and its rank on each core."""
    with (
        Side("forerec", threads=cores()) as ours,
        Side("TorchRec one rank", threads=cores()) as threaded,
        Side("TorchRec rank per core", ranks=cores()) as ranked,
    ):
        for name, (layers, case) in options.chosen(CASES):
            arguments = (options.sized(case), layers)
            peer = (TorchrecDlrm, *arguments)
            build({threaded: peer, ranked: peer, ours: (ForerecDlrm, *arguments)}, TOLERANCE)
            mine, *theirs = alternate([ours, threaded, ranked], options)
            figures = milliseconds({ours.name: mine, threaded.name: theirs[0], ranked.name: theirs[1]})
            yield Result(name, min(theirs, key=np.median) / mine, targets=TARGETS[layers], figures=figures)


def ranks(options: Options) -> Iterator[Result]:
    """The light step on 2 ranks against TorchRec's, as planned and by exchange, with the kB a rank sends."""
    exchanges = {"planned": None, "rows": "rows", "pooled": "pooled"}
    with ExitStack() as stack:
        peer, *ours = (
            stack.enter_context(Side(name, ranks=2, threads=max(1, cores() // 2)))
            for name in ("TorchRec", *exchanges)
        )
        for name, (layers, case) in options.chosen(RANK_CASES):
            arguments = (options.sized(case), layers)
            tasks = {side: (ForerecDlrm, *arguments, exchanges[side.name]) for side in ours}
            build({peer: (TorchrecDlrm, *arguments), **tasks}, TOLERANCE)
            theirs, *timed = alternate([peer, *ours], options)
            for side, mine in zip(ours, timed, strict=True):
                sent = sum(side.call("bytes_sent"), Counter())
                figures = milliseconds({"forerec": mine, peer.name: theirs})
                for kind, size in {"all": sent.total(), **sent}.items():
                    figures[f"{kind} kB"] = size / side.ranks / 1000  # Sent by a rank in a step.
                targets = (None, None) if exchanges[side.name] else (1.3, 2)
                yield Result(f"{name}, {side.name}", theirs / mine, targets=targets, figures=figures)
