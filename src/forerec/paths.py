"""The check that a path which a user gives is on a file system."""

import os
import re
from pathlib import Path

from forerec.errors import InputError

_ADDRESS = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # A `Path` keeps only one of an address's two slashes.


def local_path(path: str | os.PathLike[str]) -> Path:
    """The path, or an `InputError` if it is an address such as s3://bucket/run.

    The system would take that for a folder named "s3:", and what is written would never reach the bucket.
    """
    if found := _ADDRESS.match(os.fspath(path)):
        raise InputError(
            f"{path} is an address ({found[0]}/), and forerec reads and writes only file systems: "
            "use a local folder and copy it, or mount the storage"
        )
    return Path(path)
