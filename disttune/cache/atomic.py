"""Replacing a file whole, or not at all."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from disttune.cache import sidecars


def write_atomically(
    path: Path,
    target: Path,
    data: bytes,
    like: os.stat_result | None,
    is_still_wanted: Callable[[], bool] = lambda: True,
) -> bool:
    """The temporary file is a sidecar of `path`. `like` lends its owner and its mode."""
    temporary = sidecars.create(path, "tmp")
    try:
        if like is not None:
            # Only root may set the owner, and some file systems have neither owners nor modes.
            for owner in (like.st_uid, -1), (-1, like.st_gid):
                with suppress(OSError):
                    os.fchown(temporary.fd, *owner)
            with suppress(OSError):
                os.fchmod(temporary.fd, stat.S_IMODE(like.st_mode))
        temporary.write(data)
        os.fsync(temporary.fd)
        if not is_still_wanted():
            return False
        os.replace(temporary.path, target)
    finally:
        temporary.remove()
    with suppress(OSError):  # not every file system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    return True
