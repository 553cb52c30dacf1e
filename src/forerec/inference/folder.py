"""The folders of exports and updates. Their files have fixed names, so a manifest chooses none."""

import contextlib
import fcntl
import hashlib
import io
import json
import mmap
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Generic, TypeVar

from forerec.checkpoint.folder import sync
from forerec.errors import InputError, StorageError, writing
from forerec.inference import manifest
from forerec.inference.manifest import Export, File, Update
from forerec.inference.mapping import MAPPED_FROM, PrivateMap, map_in_place, private_file
from forerec.manifests import Format

MANIFEST, UPDATE_MANIFEST = "export.json", "update.json"
CHANGED_ROWS, CHANGED_IDS = "tables.rows", "tables.ids"  # Of an update.
_DRAFT = "forerec-draft"  # Only a folder of this name, in an export's holder, is ever removed.
Content = TypeVar("Content", Export, Update)


def table_files(number: int) -> tuple[str, str]:
    """Of a table's rows and, if only some are stored, of their ids."""
    return f"table-{number}.rows", f"table-{number}.ids"


def is_export(path: Path) -> bool:
    return (path / MANIFEST).exists()


def is_update(path: Path) -> bool:
    return (path / UPDATE_MANIFEST).exists()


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


def describe_files(draft: Path) -> dict[str, File]:
    """Every file that is in the folder by now."""
    files = {}
    for file in sorted(each for each in draft.rglob("*") if each.is_file()):
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        files[file.relative_to(draft).as_posix()] = File(bytes=file.stat().st_size, sha256=digest)
    return files


def write_manifest(file: Path, kind: Format[Content], content: Content) -> None:
    file.write_text(json.dumps(kind.seal(content), indent=1) + "\n")


class Folder(Generic[Content]):
    """A committed export or update. A link to it is followed once, so repointing it cannot mix two.

    `checksum` is that of the model that it holds or gives.
    """

    noun: str
    checksum: str

    def __init__(self, path: Path, kind: Format[Content], file: str, verify: bool, copy: bool) -> None:
        self.path, self._verify, self._copy = Path(os.path.realpath(path)), verify, copy
        self._kind: Format[Content] = kind
        self.manifest = file
        self.content: Content = kind.read(self.path / file)

    def read(self, name: str) -> mmap.mmap | bytearray:
        """A file's bytes, mapped unless they are few. The checksum is of those very bytes."""
        if (file := self.content.files.get(name)) is None:
            raise self.damaged(self.manifest, f"is malformed (it lists no file {name})")
        with self._reading(name), open(self.path / name, "rb") as stream:
            self._check_size(name, os.fstat(stream.fileno()).st_size, file.bytes)
            if file.bytes < MAPPED_FROM:
                self._check(name, small := io.BytesIO(stream.read()), file)
                return bytearray(small.getvalue())
            if not self._copy:
                self._check(name, stream, file)
                return map_in_place(stream)
            remedy = ", or map the export itself with copy=False or --no-copy" * (self.noun == "export")
            with private_file(self.path / name, remedy) as copy:
                shutil.copyfileobj(stream, copy, MAPPED_FROM)
                self._check(name, copy, file)
                return PrivateMap(copy, file.bytes)

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except FileNotFoundError:
            raise self.damaged(name, "is missing") from None
        except OSError as error:
            raise self.damaged(name, f"cannot be read ({error.strerror})") from error

    def _check(self, name: str, source: io.BufferedIOBase, file: File) -> None:
        """The checksum streams past, and maps nothing in."""
        self._check_size(name, source.seek(0, os.SEEK_END), file.bytes)  # It may have changed meanwhile.
        source.seek(0)
        if self._verify and hashlib.file_digest(source, "sha256").hexdigest() != file.sha256:
            raise self.damaged(name, "is damaged: its checksum does not match")

    def _check_size(self, name: str, found: int, size: int) -> None:
        if found != size:
            raise self.damaged(name, f"is damaged: it has {found:,} bytes, not {size:,}")

    def damaged(self, name: str, what: str) -> StorageError:
        return StorageError(f"the {self.noun}'s file {self.path / name} {what}. {self._kind.remedy}")


class ExportFolder(Folder[Export]):
    noun = "export"

    def __init__(self, path: str | os.PathLike[str], verify: bool = True, copy: bool = True) -> None:
        if not is_export(Path(path)):
            advice = "It is an update: load its export, and apply it. " * is_update(Path(path))
            raise InputError(
                f"{path} is not an export: it has no {MANIFEST}. {advice}"
                "Give a folder that `forerec export` wrote"
            )
        super().__init__(Path(path), manifest.EXPORT, MANIFEST, verify, copy)
        self.checksum = manifest.checksum_of(self.content)


class UpdateFolder(Folder[Update]):
    noun = "update"

    def __init__(self, path: str | os.PathLike[str], copy: bool = True) -> None:
        if not is_update(Path(path)):
            raise InputError(
                f"{path} is not a whole update: it has no {UPDATE_MANIFEST}. "
                "Give a folder that `forerec export --since` wrote"
            )
        super().__init__(Path(path), manifest.UPDATE, UPDATE_MANIFEST, True, copy)
        self.checksum = manifest.logical_checksum(self.content)
        if self.checksum != self.content.result:
            raise self.damaged(UPDATE_MANIFEST, "describes another model than its result's checksum names")

    def check_sizes(self) -> None:
        """Tells a folder that is half copied, without reading any file."""
        carried = (f"{manifest.ENCODER}/{name}" for name in self.content.encoder)
        for name in (CHANGED_ROWS, CHANGED_IDS, manifest.DENSE, *carried):
            if name in self.content.files:
                with self._reading(name):
                    self._check_size(name, (self.path / name).stat().st_size, self.content.files[name].bytes)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
