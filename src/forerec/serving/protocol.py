"""Requests and answers of the Open Inference Protocol, with its binary tensor extension."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from forerec.data.names import listing
from forerec.errors import InputError
from forerec.serving.tensors import ACCEPTED, Packed, Rows, Signature, convert, pack

JSON_LENGTH = "Inference-Header-Content-Length"
OUTPUT = "score"
VERSION = "1"  # The one model version. It names whichever export is being served.

_LONGEST_ID = 1024
_KINDS = {dict: "an object", list: "an array", str: "a string", int: "an integer", bool: "true or false"}
_REQUIRED: Any = object()


class TooLarge(InputError):
    """A request is past one of the server's limits."""


class Message(NamedTuple):
    """An HTTP body. With binary tensors, `json_length` is the header that says where they begin."""

    body: bytes | bytearray
    json_length: str | None = None


Outcome = Message | Exception


@dataclass(frozen=True, slots=True)
class Request:
    rows: Rows
    id: str | None
    binary_output: bool


def _field(owner: Any, key: str, kind: type, where: str, default: Any = _REQUIRED) -> Any:
    if type(owner) is not dict:
        raise InputError(f"{where} must be a JSON object.")
    value = owner.get(key)
    if type(value) is kind:
        return value
    if value is None and default is not _REQUIRED:
        return default
    raise InputError(f"{where} needs {key!r} to be {_KINDS[kind]}.")


def _split(message: Message) -> tuple[Any, memoryview]:
    """The JSON object, and the bytes after it."""
    body, given = message
    if given is not None and (not re.fullmatch("[0-9]{1,18}", given) or int(given) > len(body)):
        raise InputError(f"{JSON_LENGTH} must be the bytes of the JSON, which are at most {len(body):,}.")
    length = len(body) if given is None else int(given)
    try:
        return json.loads(body[:length]), memoryview(body)[length:]
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"the request is not JSON ({error}). "
            f"If binary tensors follow it, give its length in {JSON_LENGTH}."
        ) from None


def _wants_binary(request: dict) -> bool:
    parameters = _field(request, "parameters", dict, "the request", {})
    binary = _field(parameters, "binary_data_output", bool, "the request", False)
    for output in _field(request, "outputs", list, "the request", []):
        if (name := _field(output, "name", str, "each output")) != OUTPUT:
            raise InputError(f"the model has no output {name[:60]!r}. Its only output is {OUTPUT!r}.")
        parameters = _field(output, "parameters", dict, "the output", {})
        if unknown := {"classification", "shared_memory_region"} & parameters.keys():
            raise InputError(f"the output's parameter {min(unknown)!r} is not supported. Leave it out.")
        binary = _field(parameters, "binary_data", bool, "the output", binary)
    return binary


def _count(tensor: dict, where: str, datatype: str, width: int, max_rows: int) -> int:
    if tensor.get("datatype") not in ACCEPTED[datatype]:
        other = "another type of number" if datatype != "BYTES" else "an integer type"
        raise InputError(f"{where} needs the datatype {datatype}, or {other}.")
    shape = _field(tensor, "shape", list, where)
    if width > 1 and (shape[1:] != [width] or type(shape[0]) is not int or shape[0] < 0):
        raise InputError(f"{where} is a vector, and needs the shape [rows, {width}].")
    if not shape or shape[1:] not in ([], [width]) or type(shape[0]) is not int or shape[0] < 0:
        raise InputError(f"{where} needs the shape [rows] or [rows, 1], with one value for each row.")
    if shape[0] > max_rows:
        raise TooLarge(f"{where} has more rows than the limit of {max_rows:,}. Split the request.")
    return shape[0]


def _values(tensor: dict, where: str, rows: int, width: int, each_is_json: bool) -> list:
    """The `width` values of each row, one row after another, from a tensor in JSON."""
    data = _field(tensor, "data", list, where)
    if (
        len(tensor["shape"]) == 2 and len(data) == rows
    ):  # The protocol allows nested arrays as well as flat ones.
        nested = [[None] * width if row is None else row for row in data]
        data = [
            value for row in nested for value in (row if type(row) is list and len(row) == width else [row])
        ]
    if len(data) != rows * width:
        raise InputError(f"{where} has {len(data):,} values, but its shape is {tensor['shape']}.")
    if tensor["datatype"] == "BOOL":
        data = [int(value) if type(value) is bool else value for value in data]
    if not each_is_json:
        return data
    try:  # MLServer's pandas codec writes a column of objects in this way unless all are text.
        return [json.loads(value, parse_constant=lambda _: None) for value in data]
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"{where} has the content_type pd_json, but a value is not JSON text.") from None


def read_request(message: Message, signature: Signature, max_rows: int) -> Request:
    """Inputs that the model does not use are passed over, like a file's spare columns."""
    request, binary = _split(message)
    tensors: dict[str, Packed] = {}
    count, used = None, 0
    for tensor in _field(request, "inputs", list, "the request"):
        name = _field(tensor, "name", str, "each input")
        where = f"input {name[:60]!r}"
        if name in tensors:
            raise InputError(f"{where} is given twice.")
        parameters = _field(tensor, "parameters", dict, where, {})
        size = _field(parameters, "binary_data_size", int, where, None)
        if size is not None and not 0 <= size <= len(binary) - used:
            raise InputError(
                f"the binary_data_size of {where} does not fit the {len(binary) - used:,} bytes that are "
                f"left of the body. Check it, and {JSON_LENGTH}."
            )
        tensors[name] = binary[used : (used := used + (size or 0))]
        if (datatype := signature.datatypes.get(name)) is None:
            continue
        width = signature.widths.get(name, 1)
        rows = _count(tensor, where, datatype, width, max_rows)
        if count is not None and rows != count:
            raise InputError(f"{where} has {rows:,} rows, but the inputs before it have {count:,}.")
        count = rows
        coding = parameters.get("content_type")
        if coding == "base64" or (coding == "pd_json" and size is not None):
            raise InputError(f"{where} has the content_type {coding}, which is not read. Send plain text.")
        if size is None:
            tensors[name] = pack(name, datatype, _values(tensor, where, rows, width, coding == "pd_json"))
        elif tensor.get("data") is not None:
            raise InputError(f"{where} has both 'data' and a binary_data_size. Give one.")
        elif tensor["datatype"] != datatype:
            tensors[name] = convert(name, datatype, tensor["datatype"], tensors[name], rows * width)
    if missing := [name for name in signature.datatypes if name not in tensors]:
        raise InputError(
            f"the request lacks {listing(missing)}. It has {listing(list(tensors)) or 'no input'}."
        )
    if used != len(binary):
        raise InputError(f"{len(binary) - used:,} bytes of the body belong to no input's binary_data_size.")
    identifier = _field(request, "id", str, "the request", None)
    if identifier and len(identifier) > _LONGEST_ID:
        raise TooLarge(f"the request's id is longer than the limit of {_LONGEST_ID:,} characters.")
    return Request(signature.read(tensors, count or 0), identifier, _wants_binary(request))


def write_answer(name: str, request: Request, scores: np.ndarray) -> Message:
    output: dict[str, Any] = {"name": OUTPUT, "datatype": "FP32", "shape": [len(scores)]}
    answer: dict[str, Any] = {"model_name": name, "model_version": VERSION, "outputs": [output]}
    if request.id is not None:
        answer["id"] = request.id
    if not request.binary_output:
        output["data"] = scores.tolist()
        return Message(json.dumps(answer).encode())
    output["parameters"] = {"binary_data_size": 4 * len(scores)}
    text = json.dumps(answer).encode()
    return Message(text + scores.astype("<f4", copy=False).tobytes(), str(len(text)))


def describe_model(name: str, signature: Signature) -> dict[str, Any]:
    return {
        "name": name,
        "versions": [VERSION],
        "platform": "forerec",
        "inputs": [
            {"name": n, "datatype": kind, "shape": [-1, *signature.dims(n)]}
            for n, kind in signature.datatypes.items()
        ],
        "outputs": [{"name": OUTPUT, "datatype": "FP32", "shape": [-1]}],
    }


def describe_config(name: str, signature: Signature, max_rows: int) -> dict[str, Any]:
    """As Triton's model configuration, which its tools ask for. `dims` leaves out the rows."""
    types = {"FP32": "TYPE_FP32", "FP64": "TYPE_FP64", "BYTES": "TYPE_STRING"}
    return {
        "name": name,
        "platform": "forerec",
        "max_batch_size": max_rows,
        "input": [
            {"name": n, "data_type": types[kind], "dims": signature.dims(n)}
            for n, kind in signature.datatypes.items()
        ],
        "output": [{"name": OUTPUT, "data_type": "TYPE_FP32", "dims": []}],
        "dynamic_batching": {},
    }
