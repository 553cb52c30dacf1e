"""Preparing a log for training: read it once, fit an encoder, and store the encoded rows."""

import contextlib
import dataclasses
import json
import shlex
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, cast

from pydantic import Field

from forerec.comm import Ranks
from forerec.data.batches.rows import EncodedRows, PieceList
from forerec.data.encoding.counts import COUNTS, Counts
from forerec.data.encoding.encoder import Encoder
from forerec.data.events.log import prepare_events
from forerec.data.events.sequences import Sequences
from forerec.data.manifest import REMEDY, checked, manifest_bytes
from forerec.data.names import listing
from forerec.data.options import DataOptions
from forerec.data.preparing.log import Log
from forerec.data.preparing.past import KEPT, Past
from forerec.data.preparing.scratch import Scratch
from forerec.data.preparing.spans import LogFiles
from forerec.data.preparing.workers import Progress, Workers
from forerec.data.readers.files import Paths
from forerec.data.readers.tally import Tally
from forerec.errors import InputError, StorageError, writing
from forerec.manifests import Format, Manifest, Record
from forerec.paths import Location, Where, locate
from forerec.paths.atomic import Lock, move_file, remove_tree, replace_bytes, sync
from forerec.paths.permissions import withheld_from, withhold
from forerec.tasks import TASKS
from forerec.version import VERSION

MANIFEST, _LOCK, _SCRATCH = "prepared.json", "preparing.lock", "preparing"
Rows = TypeVar("Rows", EncodedRows, Sequences)


class _Record(Manifest):
    fingerprint: str
    asked: Record = Field(
        default_factory=dict
    )  # The options, and the digest of the run that it goes on `from`.
    events: int | None = None
    skipped: int
    left_out: dict[str, int] = Field(default_factory=dict)
    leaks: list[str] = Field(default_factory=list)
    split_by: str | None = None
    counts: int | None = None  # The CRC-32 of that file, if there is one.
    rehearsed: int = 0
    kept: PieceList | None = None
    train: PieceList
    valid: PieceList


def _one_to_two(content: Record) -> None:
    del content["train"]["positives"], content["valid"]["positives"]


_FORMAT = Format(_Record, REMEDY, migrations=[_one_to_two], content=checked)


@dataclass(frozen=True)
class Prepared(Generic[Rows]):
    folder: Location
    encoder: Encoder
    train: Rows
    valid: Rows  # May hold no rows.
    fingerprint: str
    events: int | None  # This counts the events of a next-item log. Other logs have None.
    skipped: int  # Bad rows, of training and validation files.
    left_out: dict[str, int]  # This counts the bad rows and other unused lines, by reason.
    leaks: list[str]  # Each of these columns gives a label away, and the user did not set its role.
    split_by: str | None  # The column whose latest rows were held out.
    counts: int | None  # This is the CRC-32 of the id counts file, which `read_counts` checks.
    rehearsed: int  # The training rows that come from an earlier run.
    kept: PieceList | None  # The rows in the folder `KEPT`, for a later run to rehearse.

    @property
    def rows(self) -> int:
        """Return the number of rows or events read from the files, without rehearsed rows."""
        return self.events or self.train.rows + self.valid.rows - self.rehearsed

    def refuse_leaks(self) -> None:
        if leaks := [column for column in self.encoder.columns if column.name in self.leaks]:
            names = [column.name for column in leaks]
            keep = " ".join(
                f"--{'dense' if c.role == 'time' else c.role} {shlex.quote(c.name)}" for c in leaks
            )
            raise InputError(
                f"the label is given away by {listing(names)}: one such column alone tells it in nearly "
                "every row, as a value that is recorded after the event does. Leave it out with "
                f"--ignore {shlex.quote(','.join(names))} or, if it is known when scoring, keep it with "
                f"{keep}"
            )

    @classmethod
    def open(cls, folder: Where) -> Self:
        folder = locate(folder)
        facts, encoder = dict(_FORMAT.read(folder / MANIFEST)), Encoder.load(folder)
        del facts["asked"]
        for name in ("train", "valid"):
            part, kind = (encoder, facts[name].sizes, facts[name].checksums), cast(Any, name)
            facts[name] = (
                Sequences(folder, *part, kind) if encoder.recommends else EncodedRows(folder / name, *part)
            )
        return cls(folder, encoder, **facts)


def read_counts(folder: Location, checksum: int | None, encoder: Encoder) -> Counts:
    """Load the saved id counts. Without a checksum, as in a version 1 run, estimate them."""
    return Counts.estimate(encoder) if checksum is None else Counts.load(folder / COUNTS, checksum)


def prepare(
    paths: Paths,
    folder: Where,
    options: DataOptions | None = None,
    *,
    valid: Paths = (),
    progress: Progress | None = None,
    past: Past | None = None,
    ranks: Ranks | None = None,
    replace: bool = False,
) -> Prepared:
    """All `ranks` call it together, with a `folder` that they share. `progress` gets (stage, count).

    Rows that the folder holds of the same files and options are used as they are, and a preparation that was
    interrupted there goes on. Rows of others are refused or, with `replace`, written over.
    With a `past`, which only rank 0 needs, nothing is fitted: its encoder only gains the new ids.
    """
    folder, options, ranks = locate(folder).absolute(), options or DataOptions(), ranks or Ranks()
    workers = Workers(ranks, progress)
    files = LogFiles(paths, valid, workers)
    earlier = ranks.on_first(lambda: past and past.digest)
    asked = json.loads(json.dumps(dataclasses.asdict(options))) | {"from": earlier}
    if ranks.on_first((folder / MANIFEST).exists):
        fingerprint = files.fingerprint()
        if ranks.on_first(lambda: _is_reused(folder, files, fingerprint, asked, replace)):
            return Prepared.open(folder)
    with writing(folder), contextlib.ExitStack() as stack:
        log = None if TASKS[options.task].labels == "events" else Log(files, options, past, workers)
        locks: list[Lock] = []
        ranks.on_first(lambda: locks.append(stack.enter_context(_claim(folder, files, replace))))
        fingerprint = files.fingerprint()
        if log is None:
            facts = ranks.on_first(lambda: _write_events(files, folder, options, past, workers.progress))
        else:
            facts = _write_rows(log, folder, [VERSION, fingerprint, asked], ranks)
        content = _Record.model_validate(facts | {"fingerprint": fingerprint, "asked": asked}).model_dump()

        def commit() -> None:
            files.check_unchanged()
            for each in ("train", "valid", KEPT) if log else ():
                sync(folder / each)
            locks[0].check()
            replace_bytes(
                folder / MANIFEST, manifest_bytes(_FORMAT.version, content), folder / _SCRATCH / MANIFEST
            )

        ranks.on_first(commit)
        ranks.on_first(stack.close)  # So that no rank returns while the working files are still there.
    return Prepared.open(folder)


def _is_reused(folder: Location, files: LogFiles, fingerprint: str, asked: Record, replace: bool) -> bool:
    """Return whether the rows can be reused. If not, raise, or with `replace` give them up."""
    record = _FORMAT.read(folder / MANIFEST)
    changes = ["other files"] * (record.fingerprint != fingerprint) + [
        "another --from" if key == "from" else f"{key} = {record.asked.get(key)!r}"
        for key, value in asked.items()
        if record.asked.get(key) != value
    ]
    if changes and not replace:
        raise InputError(
            f"{folder} holds rows that were prepared with {', '.join(changes)}. Choose another folder, or "
            "delete that one."
        )
    if changes:
        (folder / MANIFEST).unlink()
    elif (folder / _LOCK).exists():  # A kill came just after the manifest, or its writer is tidying up now.
        with contextlib.suppress(OSError, InputError), _claim(folder, files, is_ours=True):
            pass
    return not changes


@contextlib.contextmanager
def _claim(folder: Location, files: LogFiles, is_ours: bool) -> Iterator[Lock]:
    """Lock the folder, and at the end remove the working files.

    An InputError deletes the work so far; other errors keep it for a resume.
    """
    existed, lock = folder.exists(), folder / _LOCK
    if existed and not (is_ours or lock.exists()) and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not empty. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    withhold(folder, withheld_from(folder, [file.path for file in files.files]))
    with Lock(lock, InputError(f"another command is preparing rows in {folder}; wait for it")) as held:
        try:
            yield held
        except InputError:
            held.check()
            _remove_ours(folder)
            lock.unlink(missing_ok=True)
            if not existed:
                with contextlib.suppress(OSError):
                    folder.rmdir()
            raise
        remove_tree(folder / _SCRATCH)
        lock.unlink(missing_ok=True)


def _remove_ours(folder: Location) -> None:
    for name in (_SCRATCH, "train", "valid", KEPT):
        remove_tree(folder / name)
    for name in (*Encoder.FILES, COUNTS):
        (folder / name).unlink(missing_ok=True)


def _write_rows(log: Log, folder: Location, purpose: Any, ranks: Ranks) -> Record:
    scratch = Scratch(folder / _SCRATCH)

    def begin() -> bool:
        if not (goes_on := scratch.has(purpose)):
            _remove_ours(folder)
            scratch.begin(purpose)
        return goes_on

    goes_on = ranks.on_first(begin)
    ranks.on_each(scratch.find_receipts)
    try:
        return log.write(folder, scratch)
    except StorageError:
        if not goes_on or ranks.on_first(lambda: scratch.has(purpose)):
            raise
    return _write_rows(log, folder, purpose, ranks)  # What an earlier attempt left was damaged.


def _write_events(
    files: LogFiles, folder: Location, options: DataOptions, past: Past | None, progress: Progress
) -> Record:
    if files.valid:
        raise InputError("the task next-item validates on each user's last event: leave out --valid")
    tally = Tally(options.skip_bad_rows)
    remove_tree(scratch := folder / _SCRATCH)
    scratch.mkdir()
    with tempfile.TemporaryDirectory(
        prefix="forerec-", dir=scratch if isinstance(scratch, Path) else None
    ) as local:
        before = past.encoder if past else None
        encoder, train, held = prepare_events(files.files, Path(local), options, tally, before, progress)
        for piece in Path(local).iterdir():
            sync(piece)
            move_file(piece, folder / piece.name)
    encoder.save(folder)
    counted = {"events": tally.used, "skipped": tally.skipped, "left_out": dict(tally.left_out)}
    return counted | {
        "train": train.model_dump(),
        "valid": held.model_dump(),
        "counts": Counts().save(folder / COUNTS),
    }
