"""Copies of bytes and of scattered rows, in the widest words that all of a launch's addresses allow."""

import numpy as np
import triton.language as tl

from forerec.kernels.cuda.launch import Launcher, blocks, fields_of, kernel, record
from forerec.kernels.cuda.memory import find_job, optional, span
from forerec.kernels.cuda.rows import cells, columns_of
from forerec.kernels.jobs import MOVE, Jobs, jobs_of

_MOVE = record("count bytes source source_stride source_index target target_stride target_index")
_TILE = 2048  # Words.


@kernel
def _move(
    table: tl.int64, jobs: tl.int64, stride: tl.int64, word: tl.constexpr, height: tl.constexpr,
    breadth: tl.constexpr, aligned: tl.constexpr,
) -> None:  # fmt: skip
    job, task = find_job(table, jobs, stride)
    size: tl.constexpr = word.primitive_bitwidth // 8
    words = tl.load(job + _MOVE.bytes) // size
    across = (words + breadth - 1) // breadth
    rows, first = span(task // across * height, height), task % across * breadth
    live = rows < tl.load(job + _MOVE.count)
    columns, inside = columns_of(tl.minimum(words - first, breadth), breadth, aligned)
    source = optional(job + _MOVE.source_index, tl.int64, rows, live, rows) * tl.load(
        job + _MOVE.source_stride
    )
    target = optional(job + _MOVE.target_index, tl.int64, rows, live, rows) * tl.load(
        job + _MOVE.target_stride
    )
    source += tl.load(job + _MOVE.source) + first * size
    target += tl.load(job + _MOVE.target) + first * size
    mask = live[:, None] & inside
    tl.store(
        cells(target, columns, word, aligned), tl.load(cells(source, columns, word, aligned), mask), mask
    )


def _launch(launcher: Launcher, jobs: Jobs, height: int) -> None:
    jobs = jobs[(jobs["count"] > 0) & (jobs["bytes"] > 0)]
    places = jobs["source"] | jobs["source_stride"] | jobs["target"] | jobs["target_stride"]
    bits = int(np.bitwise_or.reduce(places | jobs["bytes"]))
    word, size = (tl.uint8, 1) if bits % 4 else (tl.uint32, 4)
    breadth = _TILE // height
    tasks = blocks(jobs["count"], height) * blocks(jobs["bytes"], size * breadth)
    constants = {"word": word, "height": height, "breadth": breadth, "aligned": bits % 16 == 0}
    launcher.run(_move, _MOVE, tasks, fields_of(jobs), **constants)


def copy(launcher: Launcher, jobs: Jobs) -> None:
    _launch(launcher, jobs_of(MOVE, len(jobs), count=1, **fields_of(jobs)), 1)


def move_rows(launcher: Launcher, jobs: Jobs) -> None:
    _launch(launcher, jobs, 32)
