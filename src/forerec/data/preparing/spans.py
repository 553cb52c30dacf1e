"""A log's files as all ranks know them: their fingerprint, and the spans that can be parsed apart."""

import dataclasses
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple

from forerec.data.preparing.workers import Workers
from forerec.data.readers import text
from forerec.data.readers.chunk import Stretch
from forerec.data.readers.files import File, Paths, digest, list_files, separate_files
from forerec.data.readers.reader import LogFile, Wanted
from forerec.errors import InputError
from forerec.paths import locate

SPAN_BYTES = 16 << 20  # Both sizes are part of the fingerprint.
FIRST_BYTES = 4 << 20  # A log's first span is short, since it is parsed before any other.
_IN_RANGES = "ranges:"  # Starts a fingerprint. Those of version 1 of runs are of whole files.


class Range(NamedTuple):
    """Bytes of a file that end with a line feed, unless there is none near."""

    start: int
    stop: int
    is_cut: bool  # Whether it starts a line.
    lines: int
    digest: str


@dataclass(frozen=True)
class Span:
    """Consecutive stretches, each with the number of its file. One task parses them."""

    stretches: list[tuple[int, Stretch]]

    @property
    def starts_file(self) -> bool:
        return not self.stretches[0][1].start


class LogFiles:
    """Rank 0 lists the files. The `readers` are the ranks that see them with the same sizes and times."""

    def __init__(self, paths: Paths, valid: Paths, workers: Workers) -> None:
        def listing() -> list:
            groups = separate_files(paths, valid)
            if not groups[0]:
                raise InputError("no data file was given.")
            files = [(str(file.path), file.partition, _stamp(file)) for group in groups for file in group]
            return [len(groups[0]), files]

        self._workers, ranks = workers, workers.ranks
        count, listed = ranks.on_first(listing)
        self.files = [File(locate(path), partition) for path, partition, _ in listed]
        self.train, self.valid = range(count), range(count, len(listed))  # Their numbers among `files`.
        stamps = [stamp for _, _, stamp in listed]
        self._stamps = stamps
        self._sizes = [size for size, _ in stamps]
        sees = ranks.on_each(lambda: not ranks.rank or _sees(self.files, stamps))
        self.readers = [rank for rank, can in enumerate(sees) if can]
        # None is a file that may be cut at any line. Until `check` knows better, each has its lines counted.
        self._cuts: list[list[Stretch] | None] = [None] * len(listed)
        self._ranges: list[list[Range]] = []

    def check(self, numbers: range, wanted: Wanted) -> None:
        """Refuse a file that lacks the columns, and learn where the others can be cut, for `spans`."""

        def cuts(number: int) -> list | None:
            stretches = LogFile(self.files[number], wanted).source.cuts(SPAN_BYTES)
            self._workers.advance(1)
            return stretches and [dataclasses.astuple(each) for each in stretches]

        for number, found in zip(
            numbers, self._workers.map("opening files", cuts, numbers, self.readers), strict=True
        ):
            self._cuts[number] = found and [Stretch(*each) for each in found]

    def check_unchanged(self) -> None:
        """Refuse a file that was written to while it was read: its rows would not be its fingerprint's."""
        for file, stamp in zip(self.files, self._stamps, strict=True):
            if not _sees([file], [stamp]):
                raise InputError(f"{file.path} changed while it was read. Repeat once it is complete.")

    def fingerprint(self) -> str:
        """A digest of the files' bytes and order. Moving or renaming them does not change it."""
        if not self._ranges:
            bounds = [
                [0, *range(FIRST_BYTES, size - FIRST_BYTES // 2, SPAN_BYTES), size] for size in self._sizes
            ]
            tasks = [(number, *pair) for number, own in enumerate(bounds) for pair in itertools.pairwise(own)]
            found = self._workers.map("checking megabytes", self._measure, tasks, self.readers)
            self._ranges = [[] for _ in self.files]
            for (number, _, _), each in zip(tasks, found, strict=True):
                self._ranges[number].append(Range(*each))
        facts = [
            (number in self.valid, file.partition, [each.digest for each in ranges])
            for number, (file, ranges) in enumerate(zip(self.files, self._ranges, strict=True))
        ]
        return _IN_RANGES + hashlib.sha256(repr(facts).encode()).hexdigest()

    def _measure(self, task: tuple[int, int, int]) -> Range:
        number, low, high = task
        with self.files[number].path.open("rb") as file:
            start, stop = (
                _line_start(file, low),
                high if high == self._sizes[number] else _line_start(file, high),
            )
            is_cut, start, stop = (
                start is not None,
                low if start is None else start,
                high if stop is None else stop,
            )
            file.seek(start)
            data = file.read(stop - start)
        self._workers.advance(round(len(data) / 1e6))
        is_counted = self._cuts[number] is None and stop < self._sizes[number]
        lines = text.count_lines(text.with_line_feeds(data)) if is_counted else 0
        return Range(start, stop, is_cut, lines, hashlib.sha256(data).hexdigest())

    def spans(self, numbers: range) -> list[Span]:
        """Split these files into spans, one for each parsing task. Small files share a span."""
        self.fingerprint()
        spans, room = list[Span](), 0.0
        for number in numbers:
            stretches = self._cuts[number] or _by_lines(self._ranges[number])
            for stretch in stretches:
                if room <= 0:
                    room = SPAN_BYTES if spans else FIRST_BYTES
                    spans.append(Span([]))
                spans[-1].stretches.append((number, stretch))
                room = room - self._sizes[number] if len(stretches) == 1 else 0
        return spans


def has_fingerprint(fingerprint: str, paths: Paths, valid: Paths, workers: Workers) -> bool:
    """Whether the files are those that the fingerprint was taken of."""
    if fingerprint.startswith(_IN_RANGES):
        return LogFiles(paths, valid, workers).fingerprint() == fingerprint

    def of_whole_files() -> str:
        groups = (
            b"".join(
                bytes.fromhex(digest(file.path)) + repr(file.partition).encode() for file in list_files(group)
            )
            for group in (paths, valid)
        )
        return hashlib.sha256(b"".join(group + b"\0" for group in groups)).hexdigest()

    return workers.ranks.on_first(of_whole_files) == fingerprint


def _stamp(file: File) -> list[int]:
    status = file.path.stat()
    return [status.st_size, status.st_mtime_ns]


def _sees(files: Sequence[File], stamps: Sequence[list[int]]) -> bool:
    try:
        return all(_stamp(file) == stamp for file, stamp in zip(files, stamps, strict=True))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False


def _line_start(file: IO[bytes], offset: int) -> int | None:
    """Return where the line holding `offset` starts, or None if that is over 2 MiB earlier."""
    for reach in (1 << 14, FIRST_BYTES // 2) if offset else ():
        start = file.seek(offset - min(reach, FIRST_BYTES // 2))
        if (found := file.read(offset - start).rfind(b"\n")) >= 0:
            return start + found + 1
    return None if offset else 0


def _by_lines(ranges: Sequence[Range]) -> list[Stretch]:
    """A line end that a range splits could be counted twice, so the file is cut no further from there on."""
    stretches = [Stretch()]
    for above, own in itertools.pairwise(ranges):
        if not own.is_cut:
            break
        stretches[-1].stop = own.start
        stretches.append(Stretch(own.start, None, stretches[-1].first + above.lines))
    return stretches
