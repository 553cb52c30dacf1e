"""A loaded export, which turns a batch of request bodies into answers."""

import json
from collections.abc import Callable, Sequence
from typing import Self

from forerec.errors import InputError
from forerec.inference import Predictor
from forerec.serving.protocol import Message, Outcome, Request, read_request, write_answer
from forerec.serving.settings import Settings
from forerec.serving.tensors import Signature


def _detached(error: Exception) -> Exception:
    """A traceback would keep the batch's bodies in a cycle, so only a fault of the server's keeps its own."""
    return type(error)(str(error)) if isinstance(error, InputError) else error


class Model:
    """Any number of threads may call it."""

    def __init__(self, predictor: Predictor, name: str, max_rows: int) -> None:
        self._predictor, self._name, self._max_rows = predictor, name, max_rows
        encoder = predictor.encoder
        self.signature = Signature(encoder.inputs, encoder.widths, encoder.precise)

    @classmethod
    def load(cls, settings: Settings) -> Self:
        """Returns only a model that is warm and has answered a request."""
        predictor = Predictor.load(settings.path, settings.devices, settings.plan, copy=settings.copy)
        if predictor.devices[0].type == "meta":
            raise InputError("the meta device holds no weights. Give --devices such as cpu or cuda:0.")
        predictor.warm()
        model = cls(predictor, settings.name, settings.max_rows)
        inputs = [
            {"name": name, "datatype": kind, "shape": [1, *model.signature.dims(name)], "data": [None]}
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
