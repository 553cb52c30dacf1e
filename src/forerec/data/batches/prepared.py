"""Preparing a log for training: read it once, fit an encoder, and store the encoded rows."""

import itertools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from forerec.data.batches.rows import EncodedRows, RowWriter, rows_per_piece
from forerec.data.encoding.encoder import Encoder
from forerec.data.encoding.fitting import Fitter
from forerec.data.encoding.hashing import SCATTER, draw
from forerec.data.encoding.spool import Spool
from forerec.data.manifest import check_digest, read_manifest, write_manifest
from forerec.data.options import DataOptions
from forerec.data.readers.chunk import Chunk, Expected
from forerec.data.readers.compounds import Compounds
from forerec.data.readers.files import File, Paths, fingerprint, separate_files
from forerec.data.readers.labels import Labels
from forerec.data.readers.reader import Parser, Reader
from forerec.data.readers.spellings import Spellings
from forerec.data.readers.tally import Tally
from forerec.data.roles.declared import GIVEN, declare_columns
from forerec.data.roles.shapes import HEAD_ROWS, Shapes
from forerec.data.roles.survey import Survey
from forerec.data.schema import Role
from forerec.errors import InputError, writing

VERSION = 1
_EXPECTED: dict[Role | None, Expected] = {
    "dense": "time",
    "sparse": "list",
    "list": "list",
    "vector": "vector",
    None: "any",
}
Progress = Callable[[str, int], None]


@dataclass(frozen=True)
class Prepared:
    encoder: Encoder
    train: EncodedRows
    valid: EncodedRows  # May hold no rows.
    fingerprint: str
    skipped: int  # Bad rows, of training and validation files.
    left_out: dict[str, int]  # Those and all other lines that are no rows, by reason.
    leaks: list[str]  # The columns that alone tell the label, of those whose role was not given.

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        return cls._open(Path(folder), Encoder.load(folder))

    @classmethod
    def _open(cls, folder: Path, encoder: Encoder) -> Self:
        with read_manifest(folder / "prepared.json", VERSION) as content:
            check_digest(content)
            train, valid = (
                EncodedRows(folder / part, encoder, **content[part]) for part in ("train", "valid")
            )
            return cls(
                encoder,
                train,
                valid,
                content["fingerprint"],
                content["skipped"],
                content.get("left_out", {}),
                content.get("leaks", []),
            )


def prepare(
    paths: Paths,
    folder: str | Path,
    options: DataOptions | None = None,
    *,
    valid: Paths = (),
    progress: Progress | None = None,
) -> Prepared:
    """`folder` must be absent or empty, and appears only when complete. `progress` gets (stage, count)."""
    folder = Path(folder).absolute()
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
            source = fingerprint(paths, valid)
            encoder = _fill(
                partial, files, valid_files, options or DataOptions(), source, progress or _silent
            )
            partial.replace(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return Prepared._open(folder, encoder)


def _silent(stage: str, count: int) -> None:
    pass


def _fill(
    folder: Path,
    files: list[File],
    valid_files: list[File],
    options: DataOptions,
    source: str,
    progress: Progress,
) -> Encoder:
    names, declared = declare_columns(files[0], options)
    label = next(iter(declared))
    roles = {name: declared[name].role if name in declared else None for name in names}
    expected = {name: _EXPECTED[role] for name, role in roles.items() if role not in ("label", "ignored")}
    tally, shapes = Tally(options.skip_bad_rows), Shapes(expected, declared)
    spellings = Spellings({}, options.date_format, "text", training=True)
    labels = Labels(label, options.positive_from, options.positive, training=True)
    parser = Parser(expected, labels, spellings, shapes.compounds, tally)
    reader = Reader(files, parser, names, label, options.encoding, exact=True)
    if valid_files:  # Fail now on a file that cannot be opened, not after the long pass.
        Reader(valid_files, Parser({}, labels, spellings, Compounds(), tally), names, label, options.encoding)

    chunks = _after_head(reader.chunks(), shapes)
    survey = Survey(
        expected, shapes.compounds.widths, options.seed, 0.0 if valid_files else options.valid_fraction
    )
    with tempfile.TemporaryFile(dir=folder) as file:
        spool = Spool(file, expected, {name for name, kind in expected.items() if kind != "list"})
        for parsed in reader.parse(chunks):
            if parsed.labels is not None:
                survey.add(parsed, parsed.labels)
                spool.write(parsed.cells, parsed.labels)
                progress("reading rows", survey.rows)
        _refuse_one_class(survey, files[0].path, label, options)
        encoder = Fitter(options, survey, spool).fit(names, declared, parser, progress)
        train, valid = RowWriter(folder / "train", encoder), RowWriter(folder / "valid", encoder)
        _encode_spool(encoder, survey, spool, train, valid, progress)
    parser = encoder.parser(tally, labels=True)
    for parsed in Reader(valid_files, parser, names, label, options.encoding) if valid_files else ():
        rows = np.arange(len(parsed.chunk.places))
        valid.write(
            encoder.transform(parsed.cells, parsed.labels),
            rows,
            (valid.rows + rows) // rows_per_piece(encoder),
        )
    train.flush()
    valid.flush()
    encoder.save(folder)
    parts = {
        name: {"sizes": rows.sizes, "positives": rows.positives, "checksums": rows.checksums}
        for name, rows in (("train", train), ("valid", valid))
    }
    given = {name for name, column in declared.items() if column.reason == GIVEN}
    leaks = [name for name in survey.classes.leaks() if name in encoder.inputs and name not in given]
    content = {
        "fingerprint": source,
        "skipped": tally.skipped,
        "left_out": tally.left_out,
        "leaks": leaks,
        **parts,
    }
    write_manifest(folder / "prepared.json", VERSION, content)
    return encoder


def _after_head(chunks: Iterator[Chunk], shapes: Shapes) -> Iterator[Chunk]:
    """The same chunks, once `shapes` has looked at the first of them."""
    head, rows = [], 0
    for chunk in chunks:
        head.append(chunk)
        if (rows := rows + len(chunk.places)) >= HEAD_ROWS:
            break
    shapes.look_at_head(head)
    return map(shapes.look_at, itertools.chain(iter(head), chunks))


def _encode_spool(
    encoder: Encoder, survey: Survey, spool: Spool, train: RowWriter, valid: RowWriter, progress: Progress
) -> None:
    piece_rows, first = rows_per_piece(encoder), 0
    pieces = -(-survey.training_rows // piece_rows)
    columns = {
        c.name: spool.column(c.name, c.both or c.role in ("dense", "time"), encoder.widths.get(c.name))
        for c in encoder.columns
        if c.name in encoder.inputs
    }
    for labels in spool.labels():
        block = encoder.transform({name: next(chunks) for name, chunks in columns.items()}, labels)
        held_out = survey.held_out(first, len(block))
        places = (draw(encoder.options.seed, SCATTER, first, len(block)) * pieces).astype(np.int64)
        train.write(block, np.flatnonzero(~held_out), places[~held_out])
        rows = np.flatnonzero(held_out)
        valid.write(block, rows, (valid.rows + np.arange(len(rows))) // piece_rows)
        first += len(block)
        progress("encoding rows", first)


def _refuse_one_class(survey: Survey, path: Path, label: str, options: DataOptions) -> None:
    if survey.training_positives in (0, survey.training_rows):
        remedy = "Check --label" if options.positive_from is None else "Choose another --positive-from"
        remedy = remedy if options.positive is None else "Check --positive"
        only = "positive" if survey.training_positives else "negative"
        raise InputError(
            f"{path}: the label {label!r} has only one class: it is {only} "
            f"in all {survey.training_rows:,} training rows. {remedy}, or give more data."
        )
