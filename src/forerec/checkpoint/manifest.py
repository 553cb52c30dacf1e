"""The manifest: the one file that says what a checkpoint holds. Replacing it is the commit."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from forerec.errors import StorageError

NAME = "checkpoint.json"
FORMAT = "forerec-checkpoint"
VERSION = 2
PIECES_FOLDER = re.compile(r"pieces-[0-9a-f]{16}")
PIECE_FILE = re.compile(r"\d+-\d+\.safetensors")
_PIECE = re.compile(f"{PIECES_FOLDER.pattern}/{PIECE_FILE.pattern}")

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


def check_version(file: Path, manifest: Record, newest: int) -> None:
    if manifest.get("version") not in range(1, newest + 1):
        raise StorageError(
            f"{file} has format version {manifest.get('version')!r}, and this forerec reads versions up to "
            f"{newest}: upgrade forerec"
        )


def migrate(version: int, content: Record) -> None:
    """Bring the tables of a checkpoint or an export up to date, in place."""
    if version == 1:  # The `init_fn` of its unwritten rows took each block of rows for a whole table.
        for table in content["tables"].values():
            table["init_by_block"] = table.get("first_values") is not None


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
    check_version(file, manifest, VERSION)
    return manifest


def read(folder: Path) -> Record:
    manifest = read_envelope(folder)
    content = manifest.get("content")
    if not isinstance(content, dict) or checksum(content) != manifest.get("sha256"):
        raise StorageError(f"{folder / NAME} is damaged: its checksum does not match. Restore it from a copy")
    try:
        migrate(manifest["version"], content)
        strays = [piece["file"] for piece in all_pieces(content) if not _PIECE.fullmatch(piece["file"])]
    except (KeyError, TypeError, AttributeError) as error:
        raise StorageError(
            f"{folder / NAME} is damaged: its list of pieces is malformed ({error!r})"
        ) from error
    if strays:
        raise StorageError(f"{folder / NAME} names {strays[0]!r}, which is not a piece inside the checkpoint")
    return content
