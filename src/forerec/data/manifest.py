"""The versioned JSON files that describe what this package stores."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from forerec.errors import StorageError

_DAMAGE = (OSError, ValueError, LookupError, TypeError, RecursionError, SafetensorError)


def write_manifest(path: Path, version: int, content: dict[str, Any]) -> None:
    path.write_text(json.dumps({"version": version, **content}, indent=1) + "\n", encoding="utf-8")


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
        yield content
    except StorageError:
        raise
    except _DAMAGE as error:
        raise StorageError(
            f"{path} is missing or damaged ({error!r}). Restore it, or train again."
        ) from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error}. Check the path and the free space.") from error
