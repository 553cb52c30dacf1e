"""The passes over a log of labelled rows, in their order."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from forerec.data.batches.rows import PieceList, record_type
from forerec.data.encoding.counts import COUNTS
from forerec.data.encoding.encoder import Encoder, targets_of
from forerec.data.names import find_columns, fold
from forerec.data.options import DataOptions
from forerec.data.preparing.dealing import Hand, gather
from forerec.data.preparing.encoding import Encoding
from forerec.data.preparing.fitting import assemble, fit_columns, refuse_constant
from forerec.data.preparing.growing import count_columns, grow
from forerec.data.preparing.holdout import RANDOM, Holdout, choose_holdout, may_be_event_time
from forerec.data.preparing.parsing import Parsing, ReadingPlan, ReadingState
from forerec.data.preparing.past import KEPT, Past
from forerec.data.preparing.scratch import Scratch
from forerec.data.preparing.spans import LogFiles
from forerec.data.preparing.workers import Workers
from forerec.data.readers.chunk import Chunk, Expected, Stretch
from forerec.data.readers.files import open_source
from forerec.data.readers.reader import LogFile, Wanted
from forerec.data.readers.spellings import Spellings
from forerec.data.readers.tally import Tally
from forerec.data.roles.declared import declare_columns
from forerec.data.roles.shapes import HEAD_ROWS, Shapes
from forerec.data.schema import Column, Role
from forerec.errors import InputError
from forerec.manifests import Record, from_record, to_record
from forerec.paths import Location

_EXPECTED: dict[Role | None, Expected] = {
    "dense": "time",
    "sparse": "list",
    "list": "list",
    "vector": "vector",
    None: "any",
}


@dataclass
class _Head:
    """What rank 0 finds in the first rows, and tells the others."""

    plan: ReadingPlan
    declared: dict[str, Column]
    split_by: str | None  # The log's own name for the column that was asked for.


class Log:
    """Prepares a labelled log. All ranks construct it and call `write`; only rank 0 needs `past`."""

    def __init__(self, files: LogFiles, options: DataOptions, past: Past | None, workers: Workers) -> None:
        self._files, self._options, self._past, self._workers = files, options, past, workers
        self._head: _Head = from_record(_Head, workers.ranks.on_first(lambda: to_record(self._read_head())))
        wanted = self._head.plan.wanted
        files.check(files.train, wanted)
        # Fail now on a file that cannot be opened, not after the long pass.
        files.check(files.valid, replace(wanted, names=wanted.targets, exact=False))

    def _read_head(self) -> _Head:
        options, past = self._options, self._past
        if past is not None:
            state, declared = (
                ReadingState.after(past.encoder.parser(Tally(False), labels=True)),
                dict[str, Column](),
            )
            roles: dict[str, Role | None] = {column.name: column.role for column in past.encoder.columns}
        else:
            names, declared = declare_columns(self._files.files[0], options)
            roles = {name: declared[name].role if name in declared else None for name in names}
            labels = [name for name, column in declared.items() if column.role == "label"]
            weight = next((name for name, role in roles.items() if role == "weight"), None)
            state = ReadingState(
                {name: _EXPECTED[role] for name, role in roles.items() if role in _EXPECTED},
                targets_of(options, labels, weight, None),
                Spellings({}, options.date_format, "text", training=True),
                Shapes(),
            )
        targets = state.targets.names
        split_by, clocks = self._find_clocks(roles, targets)
        wanted = Wanted(
            [*state.expected, *targets, *clocks], list(roles), targets, options.encoding, not past
        )
        if past is None:
            state.shapes.look_at_head(self._first_chunks(wanted), state.expected, declared)
        spooled = {
            name: kind not in ("list", "sparse") or name == split_by or may_be_event_time(name, None)
            for name, kind in state.expected.items()
        }
        spooled |= (
            {c.name: True for c in past.encoder.columns if c.both and c.name in spooled} if past else {}
        )
        return _Head(
            ReadingPlan(wanted, state, clocks, spooled | dict.fromkeys(clocks, True), not past),
            declared,
            split_by,
        )

    def _find_clocks(
        self, roles: Mapping[str, Role | None], targets: list[str]
    ) -> tuple[str | None, list[str]]:
        """The column that was asked to split by, and the ignored ones that may hold the events' time."""
        options, names, first = self._options, list(roles), self._files.files[0]
        asked = options.split_by if options.split_by != RANDOM and not self._files.valid else None
        split_by = None if asked is None else find_columns([asked], names, first.path)[0]
        if split_by in targets:
            raise InputError(f"--split-by cannot take {split_by!r}, which is a label or the weight.")
        ignored = [name for name, role in roles.items() if role == "ignored"]
        if options.split_by is None and (likely := [n for n in ignored if may_be_event_time(n, "ignored")]):
            source = open_source(first.path, set(map(fold, names)), options.encoding)
            return None, [n for n in likely if fold(n) in map(fold, (*source.names, *first.partition))]
        return split_by, [name for name in ignored if name == split_by]

    def _first_chunks(self, wanted: Wanted) -> list[Chunk]:
        head, rows, tally = [], 0, Tally(self._options.skip_bad_rows)
        for number in self._files.train:
            for chunk in LogFile(self._files.files[number], wanted).chunks(tally, Stretch()):
                head.append(chunk)
                if (rows := rows + len(chunk.places)) >= HEAD_ROWS:
                    return head
        return head

    def write(self, folder: Location, scratch: Scratch) -> Record:
        """Write the encoder, the counts and the pieces. Gives what the manifest says of them."""
        workers = self._workers
        if (dealt := workers.ranks.on_first(lambda: scratch.recall("dealt"))) is None:
            dealt = self._deal(folder, scratch)
        folders = {"train": folder / "train", "valid": folder / "valid", "kept": folder / KEPT}
        pieces = [
            (name, number)
            for name, count in zip(folders, dealt["pieces"], strict=True)
            for number in range(count)
        ]
        workers.ranks.on_first(lambda: [each.mkdir(exist_ok=True) for each in folders.values()])
        hands = [Hand(file, np.array(extents, np.int64)) for file, extents in dealt["hands"]]
        targets = [(folders[name], number) for name, number in pieces]
        written = gather(
            hands, targets, np.dtype([tuple(each) for each in dealt["record"]]), workers, scratch
        )
        workers.ranks.on_first(scratch.abandon)
        workers.map("writing rows", scratch.discard, [hand.file for hand in hands])
        parts = {name: PieceList(sizes=[], checksums={}) for name in folders}
        for (name, _), (rows, checksums) in zip(pieces, written, strict=True):
            parts[name].sizes.append(rows)
            parts[name].checksums.update(checksums)
        return dealt["facts"] | parts

    def _deal(self, folder: Location, scratch: Scratch) -> Record:
        """Parse the log, fit the encoder, write the encoded rows to scratch, and delete the spool."""
        files, options, workers, ranks = self._files, self._options, self._workers, self._workers.ranks
        plan, tally = self._head.plan, Tally(options.skip_bad_rows)
        train = Parsing("train", files, files.train, plan, options.skip_bad_rows, workers, scratch)
        train.run("reading rows", tally)
        encoder, holdout, facts = self._fit(train, folder, scratch)
        state = ReadingState.after(encoder.parser(tally, labels=True))
        wanted = replace(plan.wanted, names=[*state.expected, *plan.wanted.targets], exact=False)
        plan = ReadingPlan(wanted, state, [], dict.fromkeys(state.expected, True), surveyed=False)
        valid = Parsing("valid", files, files.valid, plan, options.skip_bad_rows, workers, scratch)
        valid.run("reading validation rows", tally)
        past_rows = ranks.on_first(lambda: self._past.rows if self._past else 0)
        encoding = Encoding(encoder, options, train.spool, valid.spool, holdout, past_rows)
        hands = encoding.run(workers, scratch)

        def finish() -> Record:
            rehearsed, past = 0, self._past
            if past and past.kept and past.kept.rows:
                rehearsed, extents = scratch.once(
                    "hand-past", lambda writer: encoding.deal_past(past, writer)
                )
                hands.append(("hand-past", extents))
            counted = {"rehearsed": rehearsed, "skipped": tally.skipped, "left_out": tally.left_out}
            dealt = {"hands": hands, "pieces": [encoding.train_pieces, encoding.valid_pieces, 1]}
            return scratch.remember(
                "dealt", dealt | {"record": record_type(encoder).descr, "facts": facts | counted}
            )

        dealt = ranks.on_first(finish)
        spooled = dict.fromkeys(page.file for each in (train, valid) for page in each.spool.pages)
        workers.map("shuffling rows", scratch.discard, list(spooled))
        return dealt

    def _fit(self, parsed: Parsing, folder: Location, scratch: Scratch) -> tuple[Encoder, Holdout, Record]:
        """Rank 0 makes the encoder of what the columns' tasks found, and the others load it."""
        options, head, past, workers, spool = (
            self._options,
            self._head,
            self._past,
            self._workers,
            parsed.spool,
        )
        if head.plan.surveyed:
            first = self._files.files[0].path
            workers.ranks.on_first(lambda: refuse_constant(spool, parsed.state.targets, first, options))
            found = fit_columns(parsed, head.declared, options, workers, scratch)
        else:
            found = count_columns(spool, past, workers, scratch)
        made: list[Encoder] = []

        def make() -> tuple[Record, Record]:
            if past is None:
                encoder, counts, leaks = assemble(
                    parsed, head.plan.wanted.order, head.declared, found, options, scratch
                )
            else:
                (encoder, counts), leaks = grow(past, spool, found, scratch), []
            made.append(encoder)
            roles = {column.name: column.role for column in encoder.columns}
            holdout = choose_holdout(spool, options, head.split_by, roles, bool(self._files.valid))
            encoder.save(folder)
            return to_record(holdout), {
                "leaks": leaks,
                "split_by": holdout.column,
                "counts": counts.save(folder / COUNTS),
            }

        holdout, facts = workers.ranks.on_first(make)
        workers.ranks.on_each(lambda: None if made else made.append(Encoder.load(folder)))
        return made[0], from_record(Holdout, holdout), facts
