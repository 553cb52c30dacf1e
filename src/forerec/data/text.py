"""A file's bytes as blocks of whole UTF-8 lines, whatever its compression, encoding and line ends."""

import codecs
import lzma
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from forerec.data.limits import MAX_LINE_BYTES
from forerec.errors import InputError

BLOCK_BYTES = 4 << 20

_COMPRESSIONS = {rb"\x1f\x8b": "gzip", rb"\x28\xb5\x2f\xfd": "zstd", rb"BZh\d": "bz2", rb'\x04"M\x18': "lz4"}
_ENCODINGS = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"[^\0]\0[^\0]\0": "utf-16-le",
    rb"\0[^\0]\0[^\0]": "utf-16-be",
}
# Windows-1252 is Latin-1 with letters in place of most of its control codes.
_WESTERN = [bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256)]


def _as_western(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeDecodeError):
        raise error
    return _WESTERN[error.object[error.start]], error.start + 1


codecs.register_error("forerec_western", _as_western)


def _recognise(head: bytes, patterns: dict[bytes, str]) -> str | None:
    return next((name for pattern, name in patterns.items() if re.match(pattern, head)), None)


def _decompressed(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            head = file.read(8)
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError(f"{path} is a zip archive or a workbook. Unpack it, or save it as CSV.")
        is_xz = head.startswith(b"\xfd7zXZ")
        with lzma.open(path) if is_xz else pa.input_stream(path, _recognise(head, _COMPRESSIONS)) as stream:
            while data := stream.read(BLOCK_BYTES):
                yield data
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise InputError(f"{path} is truncated, damaged or unreadable ({error}). Copy it again.") from error


def _transcoded(path: Path) -> Iterator[bytes]:
    """UTF-16 and UTF-32 become UTF-8; other text passes as it is."""
    pieces = _decompressed(path)
    first = next(pieces, b"")
    encoding = _recognise(first, _ENCODINGS)
    if encoding is None:
        if first.count(b"\0", 0, 4096) > 4:
            raise InputError(f"{path} is not text or Parquet. Save it as CSV, JSON Lines or Parquet.")
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from pieces
        return
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        yield decoder.decode(first).encode()
        for piece in pieces:
            yield decoder.decode(piece).encode()
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not whole {encoding} text ({error.reason}). Save it as UTF-8."
        ) from error


def count_lines(text: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == 10))


def _clean(block: bytes) -> bytes:
    if b"\r" in block:
        block = block.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return block if block.isascii() else block.decode("utf-8", "forerec_western").encode()


def text_blocks(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yields (the number of its first line, block). Every line of a block ends in a line feed."""
    line, rest = 1, b""
    for piece in _transcoded(path):
        # A carriage return at the very end may be the first half of a pair.
        cut = piece.rfind(b"\n") + 1 or piece.rfind(b"\r", 0, -2) + 1
        if len(rest) + (piece.find(b"\n") if b"\n" in piece else 0 if cut else len(piece)) > MAX_LINE_BYTES:
            raise InputError(
                f"{path}, line {line}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB. "
                "A log holds one row a line."
            )
        if not cut:
            rest += piece
            continue
        block, rest = _clean(rest + memoryview(piece)[:cut]), piece[cut:]
        yield line, block
        line += count_lines(block)
    if rest:
        yield line, _clean(rest + b"\n")
