"""The manifest: the one file that says what a checkpoint holds. Replacing it is the commit."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from forerec.errors import StorageError

NAME = "checkpoint.json"
FORMAT = "forerec-checkpoint"
VERSION = 1
PIECES_FOLDER = re.compile(r"pieces-[0-9a-f]{16}")
_PIECE = re.compile(PIECES_FOLDER.pattern + r"/\d+-\d+\.safetensors")

Record = dict[str, Any]


def checksum(content: Record) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def envelope(kind: str, version: int, content: Record) -> Record:
    """The content under its format, version and checksum. An export's manifest has this form too."""
    content = json.loads(json.dumps(content))  # As a reader will see it.
    return {"format": kind, "version": version, "sha256": checksum(content), "content": content}


def encode(content: Record) -> bytes:
    return json.dumps(envelope(FORMAT, VERSION, content)).encode() + b"\n"


def all_pieces(content: Record) -> list[Record]:
    return [piece for holder in (content, *content["tables"].values()) for piece in holder["pieces"]]


def read_envelope(folder: Path) -> Record:
    """The manifest, if it is in a format and version that this code knows."""
    file = folder / NAME
    try:
        manifest = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise StorageError(
            f"there is no committed checkpoint at {folder}: give a folder that save() has finished writing"
        ) from None
    except (OSError, ValueError, RecursionError) as error:
        raise StorageError(f"{file} is damaged or unreadable: {error}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise StorageError(f"{file} is not the manifest of a forerec checkpoint")
    if manifest.get("version") != VERSION:
        raise StorageError(
            f"{file} has format version {manifest.get('version')!r}, and this forerec reads version "
            f"{VERSION}: upgrade forerec"
        )
    return manifest


def read(folder: Path) -> Record:
    manifest = read_envelope(folder)
    content = manifest.get("content")
    if not isinstance(content, dict) or checksum(content) != manifest.get("sha256"):
        raise StorageError(f"{folder / NAME} is damaged: its checksum does not match. Restore it from a copy")
    try:
        strays = [piece["file"] for piece in all_pieces(content) if not _PIECE.fullmatch(piece["file"])]
    except (KeyError, TypeError, AttributeError) as error:
        raise StorageError(
            f"{folder / NAME} is damaged: its list of pieces is malformed ({error!r})"
        ) from error
    if strays:
        raise StorageError(f"{folder / NAME} names {strays[0]!r}, which is not a piece inside the checkpoint")
    return content
