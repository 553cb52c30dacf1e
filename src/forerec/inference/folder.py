"""The files of an export. Their names follow from the tables' order, so a manifest holds no path."""

import contextlib
import fcntl
import hashlib
import io
import json
import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from forerec.checkpoint.folder import sync
from forerec.checkpoint.manifest import Record, check_version, checksum, envelope, migrate
from forerec.errors import InputError, StorageError, writing

MANIFEST, DENSE, ENCODER = "export.json", "dense.safetensors", "encoder"
FORMAT, VERSION = "forerec-export", 2
_DRAFT = "forerec-draft"  # Only a folder of this name, in an export's holder, is ever removed.
_MAPPED_FROM = 1 << 20  # Bytes. A map holds a file descriptor, and a model may have thousands of tables.
# Without it, Linux refuses a private map of a file that is larger than memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def table_files(number: int) -> tuple[str, str]:
    """Of a table's rows and, if only some are stored, of their ids."""
    return f"table-{number}.rows", f"table-{number}.ids"


def is_export(path: Path) -> bool:
    return (path / MANIFEST).exists()


def check_free(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} already exists, and an export never overwrites: choose another path")


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """An empty folder, which becomes `path` if the block ends well and is removed if not."""
    check_free(path)
    holder = path.with_name(f".{path.name}.exporting")
    draft = holder / _DRAFT
    with writing(f"the export {path}"):
        holder.mkdir(parents=True, exist_ok=True)
        with _opened(holder) as lock:
            busy = InputError(f"another process is exporting to {path}: choose another path")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise busy from None
            check_free(path)  # The lock's last holder may have just committed this very folder,
            if not os.fstat(lock).st_nlink:  # or have failed, and removed the folder that is locked.
                raise busy
            try:
                shutil.rmtree(draft, ignore_errors=True)  # An export that was killed leaves it.
                draft.mkdir()
                yield draft
                for each in (*draft.rglob("*"), draft):
                    sync(each)
                check_free(path)
                draft.rename(path)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
                with contextlib.suppress(OSError):  # It stays if it holds anything else.
                    holder.rmdir()
        sync(path.parent)


def write_manifest(draft: Path, content: Record) -> None:
    """Describes every file that is in the folder by now."""
    files = {}
    for file in sorted(each for each in draft.rglob("*") if each.is_file()):
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        files[file.relative_to(draft).as_posix()] = {"bytes": file.stat().st_size, "sha256": digest}
    manifest = envelope(FORMAT, VERSION, content | {"files": files})
    (draft / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


class ExportFolder:
    """A committed export. A link to it is followed once, so repointing it cannot mix two exports."""

    def __init__(self, path: str | os.PathLike[str], verify: bool = True, copy: bool = True) -> None:
        self.path, self._verify, self._copy = Path(os.path.realpath(path)), verify, copy
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(
                f"{path} is not an export: it has no {MANIFEST}. Give a folder that `forerec export` wrote"
            ) from None
        except (OSError, ValueError, RecursionError) as error:
            raise self.damaged(MANIFEST, f"cannot be read ({error})") from None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise self.damaged(MANIFEST, "is not the manifest of a forerec export")
        check_version(self.path / MANIFEST, manifest, VERSION)
        self.content: Record = manifest.get("content", {})
        self.checksum = checksum(self.content)
        if self.checksum != manifest.get("sha256"):
            raise self.damaged(MANIFEST, "is damaged: its checksum does not match")
        with self.reading() as content:
            migrate(manifest["version"], content)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Record]:
        """The content. A missing or mistyped entry, met within the block, is reported as damage."""
        try:
            yield self.content
        except (KeyError, TypeError, AttributeError) as error:
            raise self.damaged(MANIFEST, f"is malformed ({error!r})") from None

    def read(self, name: str) -> mmap.mmap | bytearray:
        """A file's bytes, mapped unless they are few. The checksum is of those very bytes."""
        with self.reading() as content:
            size, digest = content["files"][name]["bytes"], content["files"][name]["sha256"]
        try:
            with open(self.path / name, "rb") as stream:
                self._check_size(name, os.fstat(stream.fileno()).st_size, size)
                with self._private(name, stream, size) as source:
                    self._check_size(name, source.seek(0, os.SEEK_END), size)  # It may have changed since.
                    source.seek(0)
                    # The checksum streams past, and maps nothing in.
                    if self._verify and hashlib.file_digest(source, "sha256").hexdigest() != digest:
                        raise self.damaged(name, "is damaged: its checksum does not match")
                    if isinstance(source, io.BytesIO):
                        return bytearray(source.getvalue())
                    return mmap.mmap(source.fileno(), 0, mmap.MAP_PRIVATE | _NO_RESERVE)
        except StorageError:
            raise
        except FileNotFoundError:
            raise self.damaged(name, "is missing") from None
        except OSError as error:
            raise self.damaged(name, f"cannot be read ({error.strerror})") from error

    def _check_size(self, name: str, found: int, size: int) -> None:
        if found != size:
            raise self.damaged(name, f"is damaged: it has {found:,} bytes, not {size}")

    @contextlib.contextmanager
    def _private(self, name: str, stream: io.BufferedReader, size: int) -> Iterator[Any]:
        """A copy with no name, out of every writer's reach, which lasts as long as a map of it.

        Writing to a mapped file changes the model, and shortening one kills the process.
        """
        if size < _MAPPED_FROM:
            yield io.BytesIO(stream.read())
        elif not self._copy:
            yield stream
        else:
            remedy = "Set TMPDIR to a disk with room, or map the export itself with copy=False or --no-copy"
            with writing(f"a private copy of {self.path / name}", remedy), tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(stream, copy, _MAPPED_FROM)
                copy.flush()
                yield copy

    def damaged(self, name: str, what: str) -> StorageError:
        return StorageError(f"the export's file {self.path / name} {what}. Copy or export the model again")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
