"""Preparing a log for training: read it once, fit an encoder, and store the encoded rows."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, cast

from pydantic import Field

from forerec.data.batches.log import Log, Progress
from forerec.data.batches.past import Past
from forerec.data.batches.rows import EncodedRows, Part
from forerec.data.encoding.counts import Counts
from forerec.data.encoding.encoder import Encoder
from forerec.data.events.log import prepare_events
from forerec.data.events.sequences import Sequences
from forerec.data.manifest import REMEDY, checked, manifest_bytes
from forerec.data.options import DataOptions
from forerec.data.readers.files import File, Paths, fingerprint, separate_files
from forerec.data.readers.tally import Tally
from forerec.errors import InputError, writing
from forerec.manifests import Format, Manifest, Record
from forerec.paths import (
    Location,
    Where,
    local_path,
    locate,
)
from forerec.tasks import TASKS

COUNTS, KEPT = "counts.safetensors", "kept"
Rows = TypeVar("Rows", EncodedRows, Sequences)


class _Record(Manifest):
    fingerprint: str
    events: int | None = None
    skipped: int
    left_out: dict[str, int] = Field(default_factory=dict)
    leaks: list[str] = Field(default_factory=list)
    split_by: str | None = None
    counts: int | None = None  # The CRC-32 of that file, if there is one.
    rehearsed: int = 0
    kept: Part | None = None
    train: Part
    valid: Part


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
    events: int | None  # In a log of events, whose rows to train on are those with one before them.
    skipped: int  # Bad rows, of training and validation files.
    left_out: dict[str, int]  # Those and all other lines that are no rows, by reason.
    leaks: list[str]  # The columns that alone tell a label, of those whose role was not given.
    split_by: str | None  # The column whose latest rows were held out.
    counts: int | None  # For `read_counts`.
    rehearsed: int  # The training rows that come from an earlier run.
    kept: Part | None  # The rows in the folder `KEPT`, for a later run to rehearse.

    @property
    def rows(self) -> int:
        """Those that were read from the files."""
        return self.events or self.train.rows + self.valid.rows - self.rehearsed

    @classmethod
    def open(cls, folder: Where) -> Self:
        return cls._open(locate(folder), Encoder.load(folder))

    @classmethod
    def _open(cls, folder: Location, encoder: Encoder) -> Self:
        facts = dict(_FORMAT.read(folder / "prepared.json"))
        for name in ("train", "valid"):
            part, kind = (encoder, facts[name].sizes, facts[name].checksums), cast(Any, name)
            facts[name] = (
                Sequences(folder, *part, kind) if encoder.recommends else EncodedRows(folder / name, *part)
            )
        return cls(folder, encoder, **facts)


def read_counts(folder: Location, checksum: int | None, encoder: Encoder) -> Counts:
    """Those that were saved in the folder with this checksum. Version 1 of runs saved none."""
    return Counts.estimate(encoder) if checksum is None else Counts.load(folder / COUNTS, checksum)


def prepare(
    paths: Paths,
    folder: Where,
    options: DataOptions | None = None,
    *,
    valid: Paths = (),
    progress: Progress | None = None,
    past: Past | None = None,
) -> Prepared:
    """`folder` must be absent or empty, and appears only when complete. `progress` gets (stage, count).

    With a `past`, nothing is fitted: the encoder is that one, with the new ids added to its vocabularies.
    """
    folder, options = local_path(folder).absolute(), options or DataOptions()
    files, valid_files = separate_files(paths, valid)
    if not files:
        raise InputError("no data file was given.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not empty. Choose another folder.")
    partial = folder.with_name(f".{folder.name}.partial")
    with writing(folder):
        shutil.rmtree(partial, ignore_errors=True)  # A killed process may have left it.
        partial.mkdir(parents=True)
        try:
            source, tally = fingerprint(paths, valid), Tally(options.skip_bad_rows)
            write = _write_events if TASKS[options.task].labels == "events" else _write_rows
            encoder, counts, facts = write(
                files, valid_files, partial, options, tally, past, progress or _silent
            )
            encoder.save(partial)
            record = _Record(
                fingerprint=source,
                skipped=tally.skipped,
                left_out=dict(tally.left_out),
                counts=counts.save(partial / COUNTS),
                **facts,
            )
            (partial / "prepared.json").write_bytes(manifest_bytes(_FORMAT.version, record.model_dump()))
            partial.replace(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return Prepared._open(folder, encoder)


def _write_rows(
    files: list[File],
    valid: list[File],
    folder: Path,
    options: DataOptions,
    tally: Tally,
    past: Past | None,
    progress: Progress,
) -> tuple[Encoder, Counts, Record]:
    with tempfile.TemporaryFile(dir=folder) as file:
        log = Log(files, valid, options, tally, file, progress)
        encoder, counts = log.fit() if past is None else log.extend(past.encoder, past.counts)
        writers, split_by = log.encode(folder, encoder, past)
    parts = {name: Part(sizes=each.sizes, checksums=each.checksums) for name, each in writers.items()}
    return encoder, counts, {"leaks": log.leaks, "split_by": split_by, "rehearsed": log.rehearsed, **parts}


def _write_events(
    files: list[File],
    valid: list[File],
    folder: Path,
    options: DataOptions,
    tally: Tally,
    past: Past | None,
    progress: Progress,
) -> tuple[Encoder, Counts, Record]:
    if valid:
        raise InputError("the task next-item validates on each user's last event: leave out --valid")
    encoder, train, held = prepare_events(
        files, folder, options, tally, past.encoder if past else None, progress
    )
    return encoder, Counts(), {"events": tally.used, "train": train, "valid": held}


def _silent(stage: str, count: int) -> None:
    pass
