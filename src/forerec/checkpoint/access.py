"""Who may read what a save or an export writes."""

import os
import stat
from pathlib import Path


def copy_access(model: os.stat_result, path: Path) -> None:
    """Give `path` the mode and group of `model`. Where the group cannot be set, it gets no rights."""
    mode = stat.S_IMODE(model.st_mode)
    if path.stat().st_gid != model.st_gid:
        try:
            os.chown(path, -1, model.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG
    if stat.S_IMODE(path.stat().st_mode) != mode:  # A file system without modes may refuse any change.
        path.chmod(mode)


def narrow_access(folder: Path, sources: list[Path]) -> None:
    """Close a folder to the group and to others, unless they may read all that its content comes from."""
    before = folder.stat()
    mode = stat.S_IMODE(before.st_mode)
    for source in (path.stat() for path in sources):
        needed = stat.S_IXOTH if stat.S_ISDIR(source.st_mode) else stat.S_IROTH
        if not source.st_mode & needed:
            mode &= ~stat.S_IRWXO
        if not source.st_mode & (needed << 3 if source.st_gid == before.st_gid else needed):
            mode &= ~stat.S_IRWXG
    if mode != stat.S_IMODE(before.st_mode):
        folder.chmod(mode)
