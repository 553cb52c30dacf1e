"""The one way from files, or from a request's columns, to checked cells and labels."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from forerec.data.arrays import repeat_text
from forerec.data.limits import MAX_BAG
from forerec.data.names import find_columns, fold, is_unnamed
from forerec.data.readers.cells import Cells, read_cells, split_bars
from forerec.data.readers.chunk import BadRows, Chunk, Expected, Fault, Source
from forerec.data.readers.files import File, open_source
from forerec.data.readers.labels import Labels
from forerec.data.readers.parsing import LIST, TEXT, TIME
from forerec.data.readers.spellings import Spellings
from forerec.errors import InputError


@dataclass(frozen=True)
class Parsed:
    chunk: Chunk
    cells: dict[str, Cells]
    labels: np.ndarray | None


def _faults(cells: Cells, expected: Expected) -> Fault | None:
    """The rows that break the expectation, and how."""
    if expected in ("dense", "time"):
        limit = TIME if expected == "dense" else TEXT
        if cells.kinds.max() >= limit:
            return cells.kinds >= limit, "but it needs a number" + " or a time" * (expected == "time")
    elif cells.offsets is not None:
        limit = 1 if expected == "sparse" else MAX_BAG
        if (long := np.diff(cells.offsets) > limit).any():
            return long, f"which is more ids than its limit of {limit:,}"
    return None


class Parser:
    """Parses the chunks of one stream, whose columns must be what is `expected` of them."""

    def __init__(
        self, expected: Mapping[str, Expected], labels: Labels | None, spellings: Spellings, bad: BadRows
    ) -> None:
        self.expected, self.labels, self.spellings, self.bad = expected, labels, spellings, bad

    def _read(self, chunk: Chunk, name: str, expected: Expected) -> Cells:
        array, rule = chunk.columns[name], self.spellings.key_rule
        try:
            cells = read_cells(array, rule)
        except pa.ArrowException as error:
            raise InputError(
                f"{chunk.where(0)}: column {name!r} has the type {array.type}, which is no id, number or "
                "list of ids. Convert it, or leave it out with --ignore."
            ) from error
        array, cells = self.spellings.read_ids(array, name, cells, expected)
        if expected in ("any", "list") and cells.offsets is None and cells.kinds.max() == LIST:
            return replace(split_bars(array, rule), numbers=cells.numbers, kinds=cells.kinds)
        return cells

    def parse(self, chunk: Chunk) -> Parsed | None:
        """None if every row was skipped."""
        wanted: dict[str, Expected] = {
            **self.expected,
            **({self.labels.name: "dense"} if self.labels else {}),
        }
        cells = {name: self._read(chunk, name, expected) for name, expected in wanted.items()}
        faults = self.spellings.read_numbers(chunk, cells, wanted)
        for name, expected in self.expected.items():
            if fault := _faults(cells[name], expected):
                faults.append((fault[0], f"{chunk.quote(name, int(fault[0].argmax()))}, {fault[1]}."))
        labels = None
        if self.labels:
            column = cells.pop(self.labels.name)
            labels = self.labels.read(chunk, column)
            if (unread := np.isnan(labels)).any():
                faults.append((unread, self.labels.explain(chunk, column, int(unread.argmax()))))
        if not faults:
            return Parsed(chunk, cells, labels)
        bad = np.logical_or.reduce([rows for rows, _ in faults])
        self.bad.report(int(bad.sum()), min(faults, key=lambda fault: fault[0].argmax())[1])
        return None if bad.all() else self.parse(chunk.filter(~bad))


class Reader:
    """Files read one after another. Making it checks that each has the parser's columns.

    A file with no header is taken to hold the columns `order`, with or without the `label`.
    With `exact`, a file may have no named column besides those.
    """

    def __init__(
        self,
        files: Sequence[File],
        parser: Parser,
        order: Sequence[str],
        label: str,
        encoding: str | None,
        *,
        exact: bool = False,
    ) -> None:
        if not files:
            raise InputError("no data file was given.")
        self._parser = parser
        self._wanted = [*parser.expected, *([label] if parser.labels else [])]
        hints = {fold(name) for name in order}
        self._allowed = hints if exact else None
        self._sources = [(file, open_source(file.path, hints, encoding)) for file in files]
        self._found = [self._find(file, source, order, label) for file, source in self._sources]

    def _find(self, file: File, source: Source, order: Sequence[str], label: str) -> list[str]:
        """The file's own names for the wanted columns."""
        names = own = [*source.names, *(name for name in file.partition if name not in source.names)]
        if not source.has_names:
            names = [name for name in order if name != label or len(own) == len(order)]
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

    def __iter__(self) -> Iterator[Parsed]:
        bad, empty = self._parser.bad, True
        for (file, source), found in zip(self._sources, self._found, strict=True):
            inside = [name for name in dict.fromkeys(found) if name in source.names] or source.names[:1]
            for chunk in source.chunks(inside, bad, keep_empty=self._parser.labels is None):
                rows = len(chunk.places)
                self._refuse_extra(chunk.columns.keys() - inside, f"{file.path}, further down,")
                columns = {
                    name: chunk.columns[own]
                    if own in chunk.columns
                    else repeat_text(file.partition[own], rows)
                    for name, own in zip(self._wanted, found, strict=True)
                }
                if rows and (parsed := self._parser.parse(Chunk(chunk.origin, chunk.places, columns))):
                    empty = False
                    yield parsed
        if empty:
            cause = (
                f"All {bad.count:,} were skipped; the first: {bad.first}" if bad.count else "Check the path."
            )
            raise InputError(f"{self._sources[0][0].path} holds no rows of data. {cause}")
