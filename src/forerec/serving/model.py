"""A loaded export, which turns a batch of request bodies into answers."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

from forerec.errors import ForerecError, InputError, StorageError
from forerec.inference import Predictor
from forerec.inference.folder import MANIFEST, ExportFolder
from forerec.serving.protocol import Message, Outcome, Request, read_request, write_answer
from forerec.serving.settings import Settings
from forerec.serving.tensors import Signature


@contextlib.contextmanager
def _private_copy(path: Path) -> Iterator[Path]:
    """Writing to a mapped file changes the model, and shortening one kills the process.

    The copy is deleted as soon as it is mapped, so nothing can reach it and nothing is left behind.
    """
    folder = ExportFolder(path)
    with folder.reading() as content:
        names = {MANIFEST, *content["files"]}
    with tempfile.TemporaryDirectory(prefix="forerec-serve-") as temporary:
        copy = Path(temporary).resolve()
        try:
            for file in folder.path.rglob("*"):
                if (name := file.relative_to(folder.path)).as_posix() in names and file.is_file():
                    (copy / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, copy / name)
        except OSError as error:
            raise StorageError(
                f"cannot copy {path} to {copy.parent}: {error}. "
                "Set TMPDIR to a disk with room, or pass --no-copy."
            ) from error
        try:
            yield copy
        except ForerecError as error:
            raise type(error)(str(error).replace(str(copy), str(path))) from error


def _detached(error: Exception) -> Exception:
    """A traceback would keep the batch's bodies in a cycle, so only a fault of the server's keeps its own."""
    return type(error)(str(error)) if isinstance(error, InputError) else error


class Model:
    """Any number of threads may call it."""

    def __init__(self, predictor: Predictor, name: str, max_rows: int) -> None:
        self._predictor, self._name, self._max_rows = predictor, name, max_rows
        self.signature = Signature(predictor.encoder.inputs)

    @classmethod
    def load(cls, settings: Settings) -> Self:
        """Returns only a model that is warm and has answered a request."""
        with _private_copy(settings.path) if settings.copy else contextlib.nullcontext(settings.path) as path:
            predictor = Predictor.load(path, settings.devices, settings.plan)
        if predictor.devices[0].type == "meta":
            raise InputError("the meta device holds no weights. Give --devices such as cpu or cuda:0.")
        predictor.warm()
        model = cls(predictor, settings.name, settings.max_rows)
        inputs = [
            {"name": name, "datatype": kind, "shape": [1], "data": [None]}
            for name, kind in model.signature.datatypes.items()
        ]
        (outcome,) = model.answer([Message(json.dumps({"inputs": inputs}).encode())], lambda rows: None)
        if isinstance(outcome, Exception):
            raise outcome
        return model

    def answer(self, messages: Sequence[Message], observe: Callable[[int], None]) -> list[Outcome]:
        """Each message's outcome, as if it had come alone. `observe` gets the rows of each batch scored."""
        outcomes: dict[int, Outcome] = {}
        alone: list[dict[int, Request]] = []
        joined: list[dict[int, Request]] = []
        rows = 0
        for place, message in enumerate(messages):
            try:
                request = read_request(message, self.signature, self._max_rows)
            except Exception as error:
                outcomes[place] = _detached(error)
                continue
            if not request.rows.joinable:
                alone.append({place: request})
            elif joined and (rows := rows + request.rows.count) <= self._max_rows:
                joined[-1][place] = request
            else:
                joined.append({place: request})
                rows = request.rows.count
        for batch in joined + alone:
            outcomes |= self._score(batch, observe)
        return [outcomes[place] for place in range(len(messages))]

    def _score(self, batch: dict[int, Request], observe: Callable[[int], None]) -> dict[int, Outcome]:
        try:
            scores = self._predictor.predict(self.signature.columns([each.rows for each in batch.values()]))
        except Exception as error:
            if len(batch) == 1:
                return dict.fromkeys(batch, _detached(error))
            return {place: self._score({place: each}, observe)[place] for place, each in batch.items()}
        observe(len(scores))
        outcomes: dict[int, Outcome] = {}
        for place, request in batch.items():
            outcomes[place] = write_answer(self._name, request, scores[: request.rows.count])
            scores = scores[request.rows.count :]
        return outcomes
