"""Parsing a log's spans side by side, with the result of parsing them one after another.

How a cell is read may depend on the rows above it: on the decimal mark that they showed, or a quote that they
opened. All of that is a `ReadingState`. A span is parsed from a guess of the state that the span above will
leave, and again if the guess proves wrong. In most logs the state stops changing within the first span.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

import pyarrow as pa

from forerec.data.names import Names
from forerec.data.preparing.scratch import ArrayWriter, Scratch
from forerec.data.preparing.spans import LogFiles, Span
from forerec.data.preparing.spool import PageWriter, Spool
from forerec.data.preparing.workers import Workers
from forerec.data.readers.cells import Cells, read_cells
from forerec.data.readers.chunk import Chunk, Expected
from forerec.data.readers.reader import LogFile, Parser, Wanted
from forerec.data.readers.spellings import FileSpellings, Spellings
from forerec.data.readers.tally import Tally
from forerec.data.readers.targets import Targets, Truth
from forerec.data.roles.shapes import Shapes
from forerec.data.roles.survey import ColumnSurvey
from forerec.errors import InputError
from forerec.manifests import Record, from_record, to_record

_SPANS_A_WORKER = 8  # In one round, while the guesses hold. It doubles up to four times that.


@dataclass
class ReadingState:
    """Holds everything learnt from earlier rows that can change how the next row is parsed."""

    expected: dict[str, Expected]
    targets: Targets
    spellings: Spellings
    shapes: Shapes
    lists: Names = field(default_factory=set)  # The columns that have held a list.
    carried: str = ""  # Lines that belong to the next record.

    @classmethod
    def after(cls, parser: Parser) -> "ReadingState":
        """For rows that are read as an encoder's parser reads them."""
        return cls(
            dict(parser.expected), cast(Targets, parser.targets), parser.spellings, Shapes(parser.compounds)
        )


@dataclass
class ReadingPlan:
    """How to read some of a log's files."""

    wanted: Wanted
    state: ReadingState
    clocks: list[str]  # Columns that are no features, but may tell which rows are the latest.
    spooled: dict[str, bool]  # The columns to keep, and whether with their numbers.
    surveyed: bool  # Whether the columns' roles are still to be settled.


@dataclass
class _Attempt:
    """A span as it reads from the state `entry`. `result` has either an `error`, or the `exit` state."""

    file: str
    entry: Record
    result: Record = field(default_factory=dict)

    @property
    def exit(self) -> Record | None:
        return None if "error" in self.result else self.result["exit"] or self.entry


class Parsing:
    """All ranks call `run` together. It fills in the `spool`, the `surveys` and the `state`."""

    def __init__(
        self,
        name: str,
        log: LogFiles,
        numbers: range,
        plan: ReadingPlan,
        skip: bool,
        workers: Workers,
        scratch: Scratch,
    ) -> None:
        """`numbers` are the files to read, and `name` starts the names of the working files."""
        self._name, self._log, self._plan, self._skip = name, log, plan, skip
        self._workers, self._scratch, self._spans = workers, scratch, log.spans(numbers)
        self._open = functools.lru_cache(64)(lambda number: LogFile(log.files[number], plan.wanted))
        self.spool = Spool(scratch, plan.spooled)
        self.surveys = {name: ColumnSurvey() for name in plan.state.expected}
        self.state = plan.state

    def run(self, stage: str, tally: Tally) -> None:
        spans, workers, attempts = self._spans, self._workers, dict[int, _Attempt]()
        state, done, window = to_record(self.state), 0, 1
        within_file = state["spellings"]["file"]
        while done < len(spans):
            new = self._guess(range(done, min(done + window, len(spans))), state, within_file, attempts)
            results = workers.map(stage, self._attempt, list(new.items()), self._log.readers, self.spool.rows)
            for (number, attempt), result in zip(new.items(), results, strict=True):
                attempts[number] = dataclasses.replace(attempt, result=result)
            before = done
            while done in attempts and attempts[done].entry == state:
                state, done = self._accept(attempts.pop(done), tally), done + 1
                if done < len(spans) and not spans[done].starts_file:
                    within_file = state["spellings"]["file"]
            usual = _SPANS_A_WORKER * workers.count
            window = min(4 * usual, max(workers.count, 2 * (done - before))) if before else usual
        if spans and not self.spool.rows:
            raise tally.no_rows(self._log.files[spans[0].stretches[0][0]].path)
        self.state = from_record(ReadingState, state)

    def _guess(
        self, numbers: range, state: Record, within_file: Record, attempts: Mapping[int, _Attempt]
    ) -> dict[int, _Attempt]:
        """The attempts to make now. `state` is the true one above the first of these spans."""
        new, is_known = {}, True
        for number in numbers:
            if not is_known:
                file = to_record(FileSpellings()) if self._spans[number].starts_file else within_file
                state = state | {"spellings": state["spellings"] | {"file": file}, "carried": ""}
            tried = attempts.get(number)
            if tried and (tried.entry if is_known else tried.entry | {"carried": ""}) == state:
                state, is_known = tried.exit or state, tried.exit is not None
            else:
                digest = hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()[:16]
                new[number], is_known = _Attempt(f"{self._name}-{number}-{digest}", state), False
        return new

    def _accept(self, attempt: _Attempt, tally: Tally) -> Record:
        """Take in a span that was read from the true state, and give the state that it leaves."""
        if attempt.exit is None:
            raise InputError(attempt.result["error"])
        tally.add(*attempt.result["tally"])
        self.spool.add(attempt.file, attempt.result["pages"])
        for name, record in attempt.result["surveys"].items():
            self.surveys[name].extend(from_record(ColumnSurvey, record))
        return attempt.exit

    def _attempt(self, task: tuple[int, _Attempt]) -> Record:
        number, attempt = task
        try:
            return self._scratch.once(
                attempt.file, lambda writer: self._parse(self._spans[number], attempt.entry, writer)
            )
        except InputError as error:  # It counts only if the guess was right.
            return {"error": str(error)}

    def _parse(self, span: Span, entry: Record, writer: ArrayWriter) -> Record:
        state, plan, tally = from_record(ReadingState, entry), self._plan, Tally(self._skip)
        parser = Parser(state.expected, state.targets, state.spellings, state.shapes.compounds, tally)
        surveys = {
            name: ColumnSurvey(is_list=name in state.lists) for name in state.expected if plan.surveyed
        }
        pages = PageWriter(writer, plan.spooled)
        for number, stretch in span.stretches:
            stretch = dataclasses.replace(stretch, carried=state.carried)
            for chunk in self._open(number).chunks(tally, stretch):
                if parsed := parser.parse(state.shapes.look_at(chunk)):
                    clocks = {name: _read_clock(parsed.chunk, name) for name in plan.clocks}
                    pages.write(parsed.cells | clocks, cast(Truth, parsed.truth))
                    for name, survey in surveys.items():
                        survey.add(parsed.chunk, name, parsed.cells[name])
                self._workers.advance(len(chunk.places))
            state.carried = stretch.carried
            if stretch.stop is None:
                state.spellings.end_file()
        pages.flush()
        state.lists = {name for name, survey in surveys.items() if survey.is_list}
        return {
            "exit": None if (record := to_record(state)) == entry else record,
            "tally": [tally.used, tally.skipped, tally.first, tally.left_out],
            "pages": pages.pages,
            "surveys": {name: to_record(survey) for name, survey in surveys.items()},
        }


def _read_clock(chunk: Chunk, name: str) -> Cells:
    """A column that the user left out may hold anything. What is no time or number counts as missing."""
    try:
        return read_cells(chunk.columns[name], as_ids=False)
    except pa.ArrowException:
        return read_cells(pa.nulls(len(chunk.places), pa.string()))
