"""The versioned JSON files that describe what this package stores."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from forerec.errors import MALFORMED, StorageError

_DAMAGE = (OSError, SafetensorError, *MALFORMED)


def digest(content: dict[str, Any], data: bytes = b"") -> str:
    """The checksum of a record and the bytes that go with it."""
    checksum = hashlib.sha256(json.dumps(content, sort_keys=True).encode())
    checksum.update(data)
    return checksum.hexdigest()


def check_digest(content: dict[str, Any]) -> None:
    """Take out the record's `sha256`, and compare it with the rest."""
    if content.pop("sha256", None) != digest(content):
        raise ValueError("it fails its checksum")


def write_manifest(path: Path, version: int, content: dict[str, Any], data: bytes = b"") -> None:
    record = {"version": version, "sha256": digest(content, data), **content}
    path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


@contextmanager
def read_manifest(path: Path, version: int) -> Iterator[dict[str, Any]]:
    """Whatever the body finds missing or malformed is reported as damage to this file."""
    try:
        content = json.loads(path.read_bytes())
        if content["version"] > version:
            raise StorageError(
                f"{path} has format version {content['version']}, and this forerec reads up to {version}. "
                "Upgrade forerec."
            )
        del content["version"]
        yield content
    except StorageError:
        raise
    except _DAMAGE as error:
        cause = str(error) if isinstance(error, OSError) else repr(error)  # Only its text names the file.
        raise StorageError(f"{path} is missing or damaged ({cause}). Restore it, or train again.") from error
