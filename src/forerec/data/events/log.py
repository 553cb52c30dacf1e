"""Preparing a log of events: its items become a catalogue, and its users' histories go to disk."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from forerec.data.arrays import to_arrow
from forerec.data.batches.rows import PieceList
from forerec.data.encoding.catalogue import HISTORY, ITEM, Catalogue
from forerec.data.encoding.drift import refuse_other_spelling
from forerec.data.encoding.encoder import Encoder
from forerec.data.encoding.hashing import hash_keys
from forerec.data.encoding.records import CatalogueRecord
from forerec.data.encoding.transforms import Transform, single_keys
from forerec.data.encoding.written import TEXT, WrittenIds, common_type
from forerec.data.events.grouping import Events, event_reader
from forerec.data.events.sequences import write_piece
from forerec.data.names import find_columns, fold, listing
from forerec.data.options import DataOptions
from forerec.data.readers.cells import IdLists
from forerec.data.readers.files import File, open_source
from forerec.data.readers.spellings import Spellings
from forerec.data.readers.tally import Tally
from forerec.data.schema import Column, Feature
from forerec.errors import InputError

MOST_HELD = 1 << 16  # Users whose last event is held out. Each costs a search of all items in every epoch.


def prepare_events(
    files: list[File],
    folder: Path,
    options: DataOptions,
    tally: Tally,
    before: Encoder | None,
    progress: Callable[[str, int], None],
) -> tuple[Encoder, PieceList, PieceList]:
    """Write the pieces of `Sequences` into the folder. Returns the encoder, and the two parts.

    The encoder `before`, of a run that this one goes on from, keeps its rows.
    """
    log = before.catalogue.log if before else _columns(files[0], options)
    spellings, ids = Spellings(log.spellings, options.date_format, "text", training=True), WrittenIds()
    with tempfile.TemporaryDirectory(dir=folder) as scratch, Events(Path(scratch), log) as events:
        for parsed in event_reader(files, log, spellings, tally, options.encoding):
            events.add(parsed)
            ids.add(single_keys(parsed.cells[log.item]), parsed.chunk.columns[log.item])
            progress("reading events", events.rows)
        vocabulary, catalogue = _catalogue(ids, log, before)
        train, valid, done, users, repeats = PieceList(sizes=[], checksums={}), [], 0, 0, 0
        for piece, (keys, _, owners, _) in enumerate(events.by_user()):
            items = IdLists(keys.offsets, vocabulary.apply(keys.values, np.empty_like(keys.values)))
            lengths = np.diff(items.offsets)
            held = _held_out(
                lengths, owners, bool(options.valid_fraction) * MOST_HELD * lengths.sum() / events.rows
            )
            train.checksums[str(piece)] = write_piece(folder / str(piece), items, held)
            train.sizes.append(int((lengths - 1 - held).sum()))
            valid.append(int(held.sum()))
            pairs = np.sort(np.arange(len(lengths)).repeat(lengths) << 32 | items.values)
            done, users = done + len(pairs), users + len(lengths)
            repeats += int(np.count_nonzero(pairs[1:] == pairs[:-1]))
            progress("grouping events", done)
    if not sum(train.sizes) or len(catalogue) < 2:
        cause = (
            f"{log.item!r} has one value" if len(catalogue) < 2 else f"no value of {log.user!r} comes twice"
        )
        raise InputError(f"{files[0].path}: {cause}, so there is nothing to learn. Check --user and --item.")
    facts = {
        "spellings": {k: v for k, v in spellings.known.items() if k == log.time},
        "repeats": repeats / done,
    }
    catalogue = Catalogue(catalogue.log.model_copy(update=facts), catalogue.ids, catalogue.events)
    counts, length = np.sort(catalogue.events)[::-1][: 1 << 16].copy(), min(done / users, options.context)
    feature = Feature(
        ITEM, HISTORY, "vocabulary", vocabulary.rows, True, length, counts, int(catalogue.events.sum())
    )
    columns = [Column(HISTORY, "list", "a user's items, oldest first")]
    encoder = Encoder(options, columns, {}, [(feature, vocabulary)], {}, "text", {}, {}, {}, {}, catalogue)
    return encoder, train, PieceList(sizes=valid, checksums=train.checksums)


def _columns(file: File, options: DataOptions) -> CatalogueRecord:
    asked = [options.user, options.item, options.time]
    source = open_source(file.path, {fold(name) for name in asked if name}, options.encoding)
    names = list(dict.fromkeys([*source.names, *file.partition]))
    if not all(asked):
        raise InputError(
            f"the task next-item needs --user, --item and --time. {file.path} has {listing(names)}."
        )
    user, item, time = find_columns(map(str, asked), names, file.path)
    if len({user, item, time}) < 3:
        raise InputError("--user, --item and --time must name three columns.")
    return CatalogueRecord(user=user, item=item, time=time, columns=names)


def _catalogue(ids: WrittenIds, log: CatalogueRecord, before: Encoder | None) -> tuple[Transform, Catalogue]:
    keys, counts, text = ids.result()
    kind = common_type(ids.kinds)
    if before is not None:
        known, old = before.transforms[0], before.catalogue
        refuse_other_spelling(log.item, known.data, keys, counts)
        new = (rows := known.apply(keys, np.empty_like(keys))) == 0
        events = np.append(old.events, counts[new])
        events[rows[~new] - 1] += counts[~new]
        keys, counts = np.append(known.data, keys[new]), events
        text, kind = pa.concat_arrays([old.ids, text.filter(to_arrow(new))]), log.id_type
        try:
            text.cast(pa.type_for_alias(kind))
        except pa.ArrowInvalid:
            kind = TEXT
    return Transform("vocabulary", keys), Catalogue(log.model_copy(update={"id_type": kind}), text, counts)


def _held_out(lengths: np.ndarray, users: np.ndarray, most: float) -> np.ndarray:
    """Every user with two events, unless those are more than `most`, or than half of all targets."""
    hash_keys(users, 2**62, draws := np.empty_like(users))
    able, held = np.flatnonzero(lengths > 1), np.zeros(len(users), bool)
    held[able[np.argsort(draws[able])[: int(min(most, (lengths - 1).sum() // 2))]]] = True
    return held
