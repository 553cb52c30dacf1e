"""The files of a run, and the lock that lets one command at a time write them."""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from forerec.data import Encoder
from forerec.data.batches.prepared import COUNTS, KEPT
from forerec.data.manifest import digest
from forerec.data.permissions import keep_mode
from forerec.errors import MALFORMED, InputError, writing
from forerec.inference.folder import is_export
from forerec.training.records import CONFIG, NAME, RESULTS, Config, Results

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
        self.counts = self.path / COUNTS
        self.kept = self.path / KEPT
        self.lock = self.path / "forerec.lock"
        # Only training needs these, and they go when it ends.
        self.work = self.path / "work"
        self.rows = self.work / "rows"
        self.best = self.work / "best"
        self.checkpoint = self.work / "checkpoint"
        self.parts = [self.config, self.metrics, self.report, self.encoder, self.model, self.lock, self.work]
        self.parts += [self.counts, self.kept]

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
            return json.loads(self.config.read_bytes())["format"] == NAME
        except (IsADirectoryError, *MALFORMED):
            return False

    def clear(self) -> None:
        """Remove what an unfinished run has written. Files that the user has put among it stay."""
        self.clear_work()
        for file in (
            self.metrics,
            self.report,
            self.counts,
            *self.kept.glob("0.rows"),
            *self.kept.glob("0.list[0-9]*"),
            *(self.encoder / name for name in Encoder.FILES),
            self.config,
        ):
            file.unlink(missing_ok=True)
        _remove_if_empty(self.encoder)
        _remove_if_empty(self.kept)

    def clear_work(self) -> None:
        for entry in self.work.glob("*"):
            if _WORK.fullmatch(entry.name):
                shutil.rmtree(entry)
        _remove_if_empty(self.work)

    def write(self, record: Config | Results) -> None:
        content = record.model_dump()
        with replacing(self.config if isinstance(record, Config) else self.metrics) as stream:
            head = {"format": NAME, "version": CONFIG.version, "sha256": digest(content)}
            print(json.dumps(head | content, indent=2), file=stream)

    def read_config(self) -> Config:
        if not self.config.exists():
            raise InputError(
                f"{self.path} is not a run: it has no config.json. Give a folder that `forerec train` wrote"
            )
        return CONFIG.read(self.config)

    def read_finished(self) -> Config:
        """The config of a run that has its model."""
        if is_export(self.path):
            raise InputError(f"{self.path} is already an export: give the run that `forerec train` wrote")
        config = self.read_config()
        if not self.model.exists():
            raise InputError(
                f"the run {self.path} has not finished; repeat its `forerec train` command with --resume"
            )
        return config

    def read_results(self) -> Results:
        return RESULTS.read(self.metrics)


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
