"""The one way from files, or from a request's columns, to checked cells and labels."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from forerec.data.arrays import decoded, is_list, repeat_text
from forerec.data.limits import MAX_BAG
from forerec.data.names import find_columns, fold, is_named_like_id, is_unnamed
from forerec.data.parallel import in_order
from forerec.data.readers.cells import Cells, read_cells, split_bars
from forerec.data.readers.chunk import Chunk, Expected, Fault, Source
from forerec.data.readers.compounds import Compounds, read_vectors, with_bars
from forerec.data.readers.files import File, folder_columns, open_source
from forerec.data.readers.parsing import LIST, MISSING, MISSING_KEY, TEXT, TIME
from forerec.data.readers.spellings import Spellings
from forerec.data.readers.tally import Notes, Tally
from forerec.data.readers.targets import Targets, Truth
from forerec.errors import InputError

_MANY_CELLS = 1 << 17  # A chunk with more has its columns parsed on several threads.


@dataclass(frozen=True)
class Parsed:
    chunk: Chunk
    cells: dict[str, Cells]
    truth: Truth | None


def _faults(cells: Cells, expected: Expected) -> tuple[np.ndarray, str] | None:
    """The rows that break the expectation, and how."""
    if expected in ("dense", "time"):
        limit = TIME if expected == "dense" else TEXT
        if cells.kinds.max() >= limit:
            return cells.kinds >= limit, "but it needs a number" + " or a time" * (expected == "time")
    elif expected == "vector":
        if cells.kinds.max() == TEXT:
            return cells.kinds == TEXT, f"but it needs a vector of {cells.numbers.shape[1]:,} numbers"
    elif cells.offsets is not None:
        limit = 1 if expected == "sparse" else MAX_BAG
        if (long := np.diff(cells.offsets) > limit).any():
            return long, f"which is more ids than its limit of {limit:,}"
    return None


def _missing(cells: Cells, expected: Expected) -> np.ndarray:
    """A word such as NA is an id like any other."""
    return (
        cells.keys == MISSING_KEY
        if expected == "sparse" and cells.offsets is None
        else cells.kinds == MISSING
    )


class Parser:
    """Parses the chunks of one stream, whose columns must be what is `expected` of them."""

    def __init__(
        self,
        expected: Mapping[str, Expected],
        targets: Targets | None,
        spellings: Spellings,
        compounds: Compounds,
        tally: Tally,
        required: bool = False,
    ) -> None:
        """With `required`, a row that lacks one of those columns is a bad one."""
        self._required = required
        self.expected, self.targets, self.spellings = expected, targets, spellings
        self.compounds, self.tally = compounds, tally

    def _read(self, chunk: Chunk, name: str, expected: Expected) -> Cells:
        array, rule = chunk.columns[name], self.spellings.key_rule
        try:
            if expected == "vector":
                return read_vectors(array, self.compounds.widths[name])
            if separators := self.compounds.separators.get(name):
                array = with_bars(array, separators)
            as_ids = is_named_like_id(name) if expected == "any" else expected in ("sparse", "list")
            cells = read_cells(array, rule, as_ids)
        except pa.ArrowException as error:
            raise InputError(
                f"{chunk.where(0)}: column {name!r} has the type {array.type}, which is no id, number, list "
                "of ids or vector. Convert it" + ", or leave it out with --ignore" * (expected == "any") + "."
            ) from error
        array, cells = self.spellings.read_ids(array, name, cells, expected)
        if expected in ("any", "list") and cells.offsets is None and cells.kinds.max() == LIST:
            return replace(split_bars(array, rule), numbers=cells.numbers, kinds=cells.kinds)
        return cells

    def single_ids(self, parsed: Parsed, name: str) -> pa.Array:
        """A column's ids as they were written, with those of its lists one after another."""
        array, expected = decoded(parsed.chunk.columns[name]), self.expected[name]
        if separators := self.compounds.separators.get(name):
            array = with_bars(array, separators)
        array, _ = self.spellings.read_ids(array, name, read_cells(array, self.spellings.key_rule), expected)
        if expected == "list" and not is_list(array.type) and parsed.cells[name].offsets is not None:
            array = pc.split_pattern(array.cast(pa.string()), "|")
            return pc.ascii_trim_whitespace(array.flatten())
        return array.flatten() if is_list(array.type) else array

    def parse(self, chunk: Chunk) -> Parsed | None:
        """None if every row was skipped."""
        wanted = dict(self.expected)
        for name in self.targets.names if self.targets else ():
            wanted[name] = "dense"
        each: Any = map
        if len(chunk.places) * len(wanted) > _MANY_CELLS:
            each = functools.partial(in_order, ahead=len(wanted))
        cells = dict(
            zip(wanted, each(lambda name: self._read(chunk, name, wanted[name]), wanted), strict=True)
        )
        wanted |= self.targets.in_words if self.targets else {}
        faults = self.spellings.read_numbers(chunk, cells, wanted)
        for name, expected in self.expected.items():
            if fault := _faults(cells[name], expected):
                message = f"{chunk.quote(name, int(fault[0].argmax()))}, {fault[1]}."
                faults.append(Fault(fault[0], f"a wrong value in {name!r}", message))
            if self._required and (lacking := _missing(cells[name], expected)).any():
                message = f"{chunk.quote(name, int(lacking.argmax()))}, but every row needs a value there."
                faults.append(Fault(lacking, f"no value in {name!r}", message))
        truth = self.targets.read(chunk, cells, faults) if self.targets else None
        if not faults:
            self.tally.use(chunk.places)
            return Parsed(chunk, cells, truth)
        bad = np.zeros(len(chunk.places), bool)
        for rows, reason, message in sorted(faults, key=lambda each: each.rows.argmax()):
            self.tally.reject(chunk.places[rows & ~bad], reason, message)
            bad |= rows
        return None if bad.all() else self.parse(chunk.filter(~bad))


class Reader:
    """Files read one after another. Making it checks that each has the parser's columns.

    A file with no header is taken to hold the columns `order`, with or without the `targets`.
    With `exact`, a file may have no named column besides those. Chunks also hold the columns `carried`.
    """

    def __init__(
        self,
        files: Sequence[File],
        parser: Parser,
        order: Sequence[str],
        targets: Collection[str],
        encoding: str | None,
        *,
        exact: bool = False,
        carried: Sequence[str] = (),
    ) -> None:
        if not files:
            raise InputError("no data file was given.")
        self._parser = parser
        self._wanted = [*parser.expected, *(parser.targets.names if parser.targets else ()), *carried]
        hints = {fold(name) for name in order}
        self._allowed = hints if exact else None
        self._sources = []
        for file in files:
            source = open_source(file.path, hints, encoding)
            if source.has_names:  # A part that is named on its own still has the columns of its folders.
                lacking = hints - {fold(name) for name in (*source.names, *file.partition)}
                above = folder_columns(file.path.absolute().parent.parts)
                file = File(
                    file.path, file.partition | {k: v for k, v in above.items() if fold(k) in lacking}
                )
            self._sources.append((file, source))
        self._found = [self._find(file, source, order, targets) for file, source in self._sources]

    def _find(self, file: File, source: Source, order: Sequence[str], targets: Collection[str]) -> list[str]:
        """The file's own names for the wanted columns."""
        names = own = [*source.names, *(name for name in file.partition if name not in source.names)]
        if not source.has_names:
            names = [name for name in order if name not in targets or len(own) == len(order)]
            if len(names) != len(own):
                raise InputError(
                    f"{file.path} has no header, and {len(own)} columns where the training data has "
                    f"{len(order)}. Add a header line."
                )
        stored = dict(zip(names, own, strict=True))
        found = [stored[name] for name in find_columns(self._wanted, names, file.path)]
        self._refuse_extra(names, str(file.path))
        return found

    def _refuse_extra(self, names: Iterable[str], where: str) -> None:
        for name in names:
            if self._allowed is not None and fold(name) not in self._allowed and not is_unnamed(name):
                raise InputError(
                    f"{where} has the column {name!r}, which the first training rows lack. "
                    "Give all training files, and the first row of JSON Lines, the same columns."
                )

    def chunks(self) -> Iterator[Chunk]:
        """The wanted columns under their wanted names, not yet parsed. A thread reads a little ahead."""
        notes = Notes()
        chunks = self._chunks(notes)

        def following(_: object) -> tuple[Chunk | Exception | None, list]:
            try:
                return next(chunks, None), notes.take()
            except Exception as error:  # A bad row above it is reported first.
                return error, notes.take()

        with (
            contextlib.closing(chunks),
            contextlib.closing(in_order(following, itertools.count(), 1)) as read,
        ):
            for chunk, noted in read:
                for note in noted:
                    note(self._parser.tally)
                if isinstance(chunk, Exception):
                    raise chunk
                if chunk is None:
                    return
                yield chunk

    def _chunks(self, tally: Tally) -> Generator[Chunk, None, None]:
        for (file, source), found in zip(self._sources, self._found, strict=True):
            inside = [name for name in dict.fromkeys(found) if name in source.names] or source.names[:1]
            for chunk in source.chunks(inside, tally):
                rows = len(chunk.places)
                self._refuse_extra(chunk.columns.keys() - inside, f"{file.path}, further down,")
                columns = {
                    name: chunk.columns[own]
                    if own in chunk.columns
                    else repeat_text(file.partition[own], rows)
                    for name, own in zip(self._wanted, found, strict=True)
                }
                if rows:
                    yield Chunk(chunk.origin, chunk.places, columns)
            tally.end_file()

    def parse(self, chunks: Iterable[Chunk]) -> Iterator[Parsed]:
        """Parse all that `chunks` gave, and refuse files that hold no good row."""
        tally, empty = self._parser.tally, True
        for chunk in chunks:
            if parsed := self._parser.parse(chunk):
                empty = False
                yield parsed
        if empty:
            skipped = f"All {tally.skipped:,} were skipped; the first: {tally.first}"
            cause = skipped if tally.skipped else "Check the path."
            raise InputError(f"{self._sources[0][0].path} holds no rows of data. {cause}")

    def __iter__(self) -> Iterator[Parsed]:
        return self.parse(self.chunks())
