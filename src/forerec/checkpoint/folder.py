"""The folder of a save in progress, and its atomic commit."""

import contextlib
import fcntl
import os
import secrets
import shutil
from pathlib import Path

from forerec.checkpoint import manifest
from forerec.checkpoint.pieces import write_file
from forerec.errors import StorageError

LOCK = ".lock"


def unfinished(path: Path) -> Path:
    """Where a checkpoint grows when `path` does not exist, so that `path` only ever appears whole."""
    return path.with_name(f".{path.name}.unfinished")


class Draft:
    """Rank 0's hold on a checkpoint's folder. New pieces go beside the old ones until the commit."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.home = path if path.exists() else unfinished(path)
        self.pieces = self.home / f"pieces-{secrets.token_hex(8)}"
        self._lock: int | None = None

    def begin(self) -> None:
        _check_replaceable(self.home)
        self.home.mkdir(parents=True, exist_ok=True)
        lock = os.open(self.home / LOCK, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            raise StorageError(
                f"another process is saving to {self.path}. Save an unsharded model from one rank only"
            ) from None
        except OSError:
            pass  # Some cluster file systems have no locks. One writer at a time does not need them.
        self._lock = lock
        self._sweep()  # What a killed save left takes disk space that this one may need.
        self.pieces.mkdir()

    def commit(self, content: manifest.Record) -> None:
        for piece in manifest.all_pieces(content):
            if not (self.home / piece["file"]).exists():
                raise StorageError(f"rank 0 cannot see {piece['file']}: all ranks must share {self.path}")
        write_file(self.pieces / manifest.NAME, manifest.encode(content))
        sync(self.pieces)
        sync(self.home)
        os.replace(self.pieces / manifest.NAME, self.home / manifest.NAME)
        sync(self.home)
        if self.home != self.path:
            self.home = self.home.rename(self.path)
            sync(self.path.parent)

    def end(self) -> None:
        """Remove whichever pieces the manifest does not name: the old after a commit, or else the new."""
        lock, self._lock = self._lock, None
        if lock is None:
            return
        try:
            if self.home == self.path:
                self._sweep()
            else:
                shutil.rmtree(self.home, ignore_errors=True)
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)  # A forked data loader may hold a copy of the descriptor.
            os.close(lock)

    def _sweep(self) -> None:
        kept = set()
        if (self.home / manifest.NAME).exists():
            try:
                kept = {
                    Path(piece["file"]).parent.name for piece in manifest.all_pieces(manifest.read(self.home))
                }
            except StorageError:
                return  # Which pieces are in use is unknown, so all stay.
        for entry in self.home.iterdir():
            if manifest.PIECES_FOLDER.fullmatch(entry.name) and entry.name not in kept:
                shutil.rmtree(entry, ignore_errors=True)


def _check_replaceable(folder: Path) -> None:
    if (folder / manifest.NAME).exists():
        try:
            manifest.read_envelope(folder)
        except StorageError as error:
            raise StorageError(f"will not overwrite {folder}: {error}. Save to another path") from error
    elif folder.exists() and not (
        folder.is_dir()
        and all(e.name == LOCK or manifest.PIECES_FOLDER.fullmatch(e.name) for e in folder.iterdir())
    ):
        raise StorageError(
            f"will not overwrite {folder}, which is not a checkpoint: save to a new or empty folder"
        )


def sync(path: Path) -> None:
    """Write a file, or a folder's entries, through to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
