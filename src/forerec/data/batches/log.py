"""The passes over a training log: one reads its text into a spool, and the others read the spool."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, cast

import numpy as np
import pyarrow as pa

from forerec.data.batches.holdout import RANDOM, Holdout, choose_holdout, may_be_event_time
from forerec.data.batches.past import Keeper, Past
from forerec.data.batches.rows import RowWriter
from forerec.data.encoding.counts import Counts
from forerec.data.encoding.encoder import Encoder, targets_of
from forerec.data.encoding.fitting import Fitter
from forerec.data.encoding.growing import grow
from forerec.data.encoding.hashing import SAMPLE, SCATTER, draw
from forerec.data.encoding.spool import Spool
from forerec.data.names import find_columns, fold
from forerec.data.options import DataOptions
from forerec.data.parallel import in_order
from forerec.data.readers.cells import Cells, read_cells
from forerec.data.readers.chunk import Chunk, Expected
from forerec.data.readers.compounds import Compounds
from forerec.data.readers.files import File, open_source
from forerec.data.readers.reader import Parsed, Parser, Reader
from forerec.data.readers.spellings import Spellings
from forerec.data.readers.tally import Tally
from forerec.data.readers.targets import Truth
from forerec.data.roles.declared import GIVEN, declare_columns
from forerec.data.roles.leaks import LeakSample
from forerec.data.roles.shapes import HEAD_ROWS, Shapes
from forerec.data.roles.survey import Survey
from forerec.data.schema import Role
from forerec.errors import InputError
from forerec.paths import (
    Location,
)
from forerec.tasks import TASKS

_EXPECTED: dict[Role | None, Expected] = {
    "dense": "time",
    "sparse": "list",
    "list": "list",
    "vector": "vector",
    None: "any",
}
Progress = Callable[[str, int], None]


class Log:
    """Call `fit` or `extend`, and then `encode`. The spool is kept in `file`."""

    _spool: Spool
    _split_by: str | None  # The log's own name for the column that was asked for.

    def __init__(
        self,
        files: list[File],
        valid: list[File],
        options: DataOptions,
        tally: Tally,
        file: IO[bytes],
        progress: Progress,
    ) -> None:
        self._files, self._valid, self._options = files, valid, options
        self._file, self._progress = file, progress
        self.tally = tally
        self.leaks: list[str] = []
        self.rehearsed = 0

    def fit(self) -> tuple[Encoder, Counts]:
        options = self._options
        names, declared = declare_columns(self._files[0], options)
        roles = {name: declared[name].role if name in declared else None for name in names}
        expected = {name: _EXPECTED[role] for name, role in roles.items() if role in _EXPECTED}
        labels = [name for name, column in declared.items() if column.role == "label"]
        weight = next((name for name, role in roles.items() if role == "weight"), None)
        targets, shapes = targets_of(options, labels, weight, None), Shapes(expected, declared)
        spellings = Spellings({}, options.date_format, "text", training=True)
        parser = Parser(expected, targets, spellings, shapes.compounds, self.tally)
        reader, clocks = self._open(parser, roles, exact=True)
        chunks = _after_head(reader.chunks(), shapes)
        survey = Survey(expected, shapes.compounds.widths, options.seed)
        samples = [
            LeakSample([name for name in expected if name not in shapes.compounds.widths]) for _ in labels
        ]
        middles = np.full(len(labels), 0.5) if TASKS[options.task].labels == "classes" else None
        for parsed, truth in self._spooled(reader.parse(chunks), expected, clocks):
            if middles is None:  # For a number, roles and leaks are judged by which half it lies in.
                middles = np.ma.median(np.ma.masked_invalid(truth.labels), 0).filled(0)
            classes = np.where(np.isnan(truth.labels), np.nan, truth.labels > middles)
            draws = draw(options.seed, SAMPLE, survey.rows, len(classes))
            for sample, own in zip(samples, classes.T, strict=True):
                sample.add(parsed.cells, own, draws)
            survey.add(parsed, np.nan_to_num(classes[:, 0]))
        _refuse_constant(self._spool, labels, self._files[0].path, options)
        fitter = Fitter(options, survey, self._spool)
        encoder = fitter.fit(names, declared, parser, targets, self._progress)
        given = {name for name, column in declared.items() if column.reason == GIVEN}
        leaks = {name for sample in samples for name in sample.leaks()} - given
        self.leaks = [name for name in encoder.inputs if name in leaks]
        return encoder, fitter.counts

    def extend(self, encoder: Encoder, counts: Counts) -> tuple[Encoder, Counts]:
        roles: dict[str, Role | None] = {column.name: column.role for column in encoder.columns}
        reader, clocks = self._open(encoder.parser(self.tally, labels=True), roles, exact=False)
        for _ in self._spooled(iter(reader), encoder.inputs, clocks):
            pass
        return grow(encoder, counts, self._spool, self._progress)

    def _open(
        self, parser: Parser, roles: Mapping[str, Role | None], exact: bool
    ) -> tuple[Reader, list[str]]:
        """A reader, and the columns that are no features but may tell which rows are the latest."""
        options, names, first = self._options, list(roles), self._files[0]
        targets = parser.targets.names if parser.targets else []
        asked = options.split_by if options.split_by != RANDOM and not self._valid else None
        self._split_by = None if asked is None else find_columns([asked], names, first.path)[0]
        if self._split_by in targets:
            raise InputError(f"--split-by cannot take {self._split_by!r}, which is a label or the weight.")
        ignored = [name for name, role in roles.items() if role == "ignored"]
        clocks = [name for name in ignored if name == self._split_by]
        if options.split_by is None and (likely := [n for n in ignored if may_be_event_time(n, "ignored")]):
            source = open_source(first.path, set(map(fold, names)), options.encoding)
            clocks = [name for name in likely if fold(name) in map(fold, (*source.names, *first.partition))]
        reader = Reader(self._files, parser, names, targets, options.encoding, exact=exact, carried=clocks)
        if self._valid:  # Fail now on a file that cannot be opened, not after the long pass.
            bare = Parser({}, parser.targets, parser.spellings, Compounds(), self.tally)
            Reader(self._valid, bare, names, targets, options.encoding)
        return reader, clocks

    def _spooled(
        self, rows: Iterator[Parsed], expected: Mapping[str, Expected], clocks: list[str]
    ) -> Iterator[tuple[Parsed, Truth]]:
        numeric = {name for name, kind in expected.items() if kind not in ("list", "sparse")}
        numeric |= {name for name in expected if name == self._split_by or may_be_event_time(name, None)}
        self._spool = Spool(self._file, [*expected, *clocks], numeric | set(clocks))
        for parsed in rows:
            truth = cast(Truth, parsed.truth)
            self._spool.write(
                parsed.cells | {name: _read_clock(parsed.chunk, name) for name in clocks}, truth
            )
            yield parsed, truth
            self._progress("reading rows", self._spool.rows)

    def encode(
        self, folder: Path, encoder: Encoder, past: Past | None
    ) -> tuple[dict[str, RowWriter], str | None]:
        """Write the training, validation and kept rows. Also returns the column that split them, if any."""
        roles = {column.name: column.role for column in encoder.columns}
        holdout = choose_holdout(self._spool, self._options, self._split_by, roles, bool(self._valid))
        if all(mask.all() for mask in holdout.masks()):  # By chance, in a log of a few rows.
            holdout = replace(holdout, fraction=0.0)
        train, valid, kept = (RowWriter(folder / name, encoder) for name in ("train", "valid", "kept"))
        self._encode_spool(
            encoder, holdout, train, valid, Keeper(kept, self._options, past, self._spool.rows)
        )
        parser, encoding = encoder.parser(self.tally, labels=True), self._options.encoding
        for parsed in (
            Reader(self._valid, parser, list(roles), encoder.moments, encoding) if self._valid else ()
        ):
            rows = np.arange(len(parsed.chunk.places))
            pieces = (valid.rows + rows) // valid.piece_rows
            valid.write(valid.pack(encoder.transform(parsed.cells, parsed.truth)), rows, pieces)
            self._progress("reading validation rows", valid.rows)
        for writer in (train, valid, kept):
            writer.flush()
        return {"train": train, "valid": valid, "kept": kept}, holdout.column

    def _encode_spool(
        self, encoder: Encoder, holdout: Holdout, train: RowWriter, valid: RowWriter, keeper: Keeper
    ) -> None:
        spool, first = self._spool, 0
        held = sum(int(mask.sum()) for mask in holdout.masks())
        pieces = [-(-rows // train.piece_rows) for rows in (spool.rows - held, held)]
        columns = {
            c.name: spool.column(c.name, c.both or c.role in ("dense", "time"), encoder.widths.get(c.name))
            for c in encoder.columns
            if c.name in encoder.inputs
        }
        chunks = (({name: next(each) for name, each in columns.items()}, truth) for truth in spool.truths())
        blocks = in_order(lambda chunk: train.pack(encoder.transform(*chunk)), chunks)
        for block, held_out in zip(blocks, holdout.masks(), strict=True):
            places = draw(self._options.seed, SCATTER, first, len(held_out))
            for writer, own, count in zip((train, valid), (~held_out, held_out), pieces, strict=True):
                writer.write(block, np.flatnonzero(own), (places[own] * count).astype(np.int64))
            keeper.keep(block, first)
            first += len(held_out)
            self._progress("encoding rows", first)
        self.rehearsed = keeper.rehearse(train, pieces[0])


def _read_clock(chunk: Chunk, name: str) -> Cells:
    """A column that the user left out may hold anything. What is no time or number counts as missing."""
    try:
        return read_cells(chunk.columns[name], as_ids=False)
    except pa.ArrowException:
        return read_cells(pa.nulls(len(chunk.places), pa.string()))


def _after_head(chunks: Iterator[Chunk], shapes: Shapes) -> Iterator[Chunk]:
    """The same chunks, once `shapes` has looked at the first of them."""
    head, rows = [], 0
    for chunk in chunks:
        head.append(chunk)
        if (rows := rows + len(chunk.places)) >= HEAD_ROWS:
            break
    shapes.look_at_head(head)
    return map(shapes.look_at, itertools.chain(iter(head), chunks))


def _refuse_constant(spool: Spool, labels: list[str], path: Location, options: DataOptions) -> None:
    """Rows of weight 0 do not count."""
    lows, highs = np.full(len(labels), np.inf), np.full(len(labels), -np.inf)
    for values, weights in spool.truths():
        values = values if weights is None else values[weights > 0]
        lows = np.fmin(lows, np.fmin.reduce(values, initial=np.inf))
        highs = np.fmax(highs, np.fmax.reduce(values, initial=-np.inf))
    remedy = "Check --label" if options.positive_from is None else "Choose another --positive-from"
    remedy = remedy if options.positive is None else "Check --positive"
    for label, low, high in zip(labels, lows, highs, strict=True):
        if low > high:
            raise InputError(f"{path}: the label {label!r} is missing, or has the weight 0, in every row.")
        if low == high:
            only = f"class: it is {'positive' if low else 'negative'}"
            only = only if TASKS[options.task].labels == "classes" else f"value: it is {low:g}"
            raise InputError(
                f"{path}: the label {label!r} has only one {only} in all {spool.rows:,} rows. "
                f"{remedy}, or give more data."
            )
