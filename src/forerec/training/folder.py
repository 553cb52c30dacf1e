"""The files of a run, and the lock that lets one command at a time write them."""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from forerec.data import Encoder
from forerec.data.manifest import check_digest, digest
from forerec.data.permissions import keep_mode
from forerec.errors import MALFORMED, ForerecError, InputError, StorageError, writing

FORMAT, VERSION = "forerec-run", 1
# All that training writes into `work`, with the names that each has while it is incomplete.
_WORK = re.compile(r"rows|best|checkpoint|\.(rows|best|checkpoint)\.(partial|unfinished)|storage-\w{8}")


class RunFolder:
    """`model` is committed last, so a run that has one is finished."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.json"
        self.report = self.path / "report.html"
        self.encoder = self.path / "encoder"
        self.model = self.path / "model"
        self.lock = self.path / "forerec.lock"
        # Only training needs these, and they go when it ends.
        self.work = self.path / "work"
        self.rows = self.work / "rows"
        self.best = self.work / "best"
        self.checkpoint = self.work / "checkpoint"
        self.parts = [self.config, self.metrics, self.report, self.encoder, self.model, self.lock, self.work]

    @contextlib.contextmanager
    def claim(self, resume: bool) -> Iterator[None]:
        """Hold the run's lock. If a new run fails before it has a config, nothing is left of it."""
        existed, is_new = self.path.exists(), not self._is_run()
        if existed and is_new and not (self.path.is_dir() and not any(self.path.iterdir())):
            cause = ": its config.json is damaged, or not forerec's" if self.config.exists() else ""
            raise InputError(f"{self.path} already exists and is not a run{cause}; choose another --out")
        self.path.mkdir(parents=True, exist_ok=True)
        with open(self.lock, "a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another command is writing the run {self.path}; wait for it, or choose another --out"
                ) from None
            if not (is_new or resume):
                raise InputError(f"the run {self.path} already exists; choose another --out, or add --resume")
            try:
                yield
            finally:
                if is_new and not self.config.exists():
                    self.clear()
                    self.lock.unlink()
                    if not existed:
                        with contextlib.suppress(OSError):
                            self.path.rmdir()

    def _is_run(self) -> bool:
        """Whether forerec provably made this folder. Names such as config.json and encoder prove nothing."""
        if (
            not self.config.exists()
        ):  # The lock is the first file of a run, and goes only into an empty folder.
            return self.lock.exists()
        try:
            return json.loads(self.config.read_bytes())["format"] == FORMAT
        except (IsADirectoryError, *MALFORMED):
            return False

    def clear(self) -> None:
        """Remove what an unfinished run has written. Files that the user has put among it stay."""
        self.clear_work()
        for file in (
            self.metrics,
            self.report,
            *(self.encoder / name for name in Encoder.FILES),
            self.config,
        ):
            file.unlink(missing_ok=True)
        _remove_if_empty(self.encoder)

    def clear_work(self) -> None:
        for entry in self.work.glob("*"):
            if _WORK.fullmatch(entry.name):
                shutil.rmtree(entry)
        _remove_if_empty(self.work)

    def write(self, file: Path, record: dict[str, Any]) -> None:
        with replacing(file) as stream:
            head = {"format": FORMAT, "version": VERSION, "sha256": digest(record)}
            print(json.dumps(head | record, indent=2), file=stream)

    def read(self, file: Path) -> dict[str, Any]:
        try:
            record = json.loads(file.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(
                f"{self.path} is not a run: it has no {file.name}. Give a folder that `forerec train` wrote"
            ) from None
        except (ValueError, RecursionError) as error:
            raise StorageError(f"{file} is damaged: {error}") from None
        if not isinstance(record, dict) or record.pop("format", None) != FORMAT:
            raise InputError(f"{file} was not written by `forerec train`")
        version = record.pop("version", None)
        if not isinstance(version, int) or version > VERSION:
            raise InputError(
                f"{file} has version {version} and this forerec reads up to {VERSION}; upgrade it"
            )
        try:
            check_digest(record)
        except ValueError as error:
            raise StorageError(f"{file} is damaged or was edited: {error}. Restore it from a copy") from None
        return record

    @contextlib.contextmanager
    def reading(self, file: Path) -> Iterator[dict[str, Any]]:
        """The file's record. A missing or mistyped entry, met within the block, is reported as damage."""
        record = self.read(file)
        try:
            yield record
        except ForerecError:
            raise
        except MALFORMED as error:
            raise StorageError(f"{file} is damaged: {error!r}") from None

    def reading_config(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        return self.reading(self.config)


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[TextIO]:
    """A stream whose text takes the file's place, whole, when the block ends."""
    partial = Path(f"{file}.partial")
    with writing(file):
        try:
            with open(partial, "w", encoding="utf-8", errors="backslashreplace") as stream:
                yield stream  # The text may hold file names, which can be any bytes.
                stream.flush()
                os.fsync(stream.fileno())
            keep_mode(file, partial)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)


def _remove_if_empty(folder: Path) -> None:
    if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
        folder.rmdir()
