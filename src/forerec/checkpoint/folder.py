"""The folder of a save in progress, and its atomic commit."""

import contextlib
import fcntl
import os
import secrets
from pathlib import Path

from forerec.checkpoint import manifest
from forerec.checkpoint.access import copy_access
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
        _check_replaceable(self.home, is_draft=self.home != self.path)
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
        self.pieces.mkdir(0o700 if self._replaced() else 0o777)  # The commit gives it the old one's mode.

    def commit(self, content: manifest.Record) -> None:
        for piece in manifest.all_pieces(content):
            if not (self.home / piece["file"]).exists():
                raise StorageError(f"rank 0 cannot see {piece['file']}: all ranks must share {self.path}")
        write_file(self.pieces / manifest.NAME, manifest.encode(content))
        if self._replaced():
            self._keep_access()
        sync(self.pieces)
        sync(self.home)
        os.replace(self.pieces / manifest.NAME, self.home / manifest.NAME)
        sync(self.home)
        if self.home != self.path:
            self.home = self.home.rename(self.path)
            sync(self.path.parent)

    def _replaced(self) -> bool:
        return (self.home / manifest.NAME).exists()

    def _keep_access(self) -> None:
        """The new manifest, pieces and their folder get the modes of those that they replace."""
        old = (self.home / manifest.NAME).stat()
        pieces = [file for each in self._folders() if each != self.pieces for file in _own_files(each)]
        piece = pieces[0].stat() if pieces else old
        for file in _own_files(self.pieces):
            copy_access(old if file.name == manifest.NAME else piece, file)
        copy_access(pieces[0].parent.stat() if pieces else self.home.stat(), self.pieces)

    def _folders(self) -> list[Path]:
        named = [entry for entry in self.home.iterdir() if manifest.PIECES_FOLDER.fullmatch(entry.name)]
        return [entry for entry in named if entry.is_dir() and not entry.is_symlink()]

    def end(self) -> None:
        """Remove whichever pieces the manifest does not name: the old after a commit, or else the new."""
        lock, self._lock = self._lock, None
        if lock is None:
            return
        try:
            with contextlib.suppress(OSError):  # What cannot be removed now is left to the next save.
                if self.home != self.path:
                    (self.home / manifest.NAME).unlink(missing_ok=True)
                self._sweep()
                if self.home != self.path:
                    (self.home / LOCK).unlink()
                    self.home.rmdir()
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
        for folder in (each for each in self._folders() if each.name not in kept):
            with contextlib.suppress(
                OSError
            ):  # A folder that holds anyone else's file stays, with that file.
                for file in _own_files(folder):
                    file.unlink()
                folder.rmdir()


def _own_files(pieces: Path) -> list[Path]:
    """The files that a save writes into a folder of pieces."""
    return [f for f in pieces.iterdir() if f.name == manifest.NAME or manifest.PIECE_FILE.fullmatch(f.name)]


def _holds_only(folder: Path, *names: str) -> bool:
    """Whether it is a folder of nothing but these and folders of pieces."""
    return folder.is_dir() and all(
        entry.name in names or manifest.PIECES_FOLDER.fullmatch(entry.name) for entry in folder.iterdir()
    )


def _check_replaceable(folder: Path, is_draft: bool) -> None:
    if is_draft and (
        folder.is_symlink() or (folder.exists() and not _holds_only(folder, LOCK, manifest.NAME))
    ):
        raise StorageError(f"will not overwrite {folder}, which no save left there: move it away")
    if (folder / manifest.NAME).exists():
        try:
            manifest.read(folder)
        except StorageError as error:
            raise StorageError(f"will not overwrite {folder}: {error}. Save to another path") from error
    elif folder.exists() and not _holds_only(folder, LOCK):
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
