"""Replacing a file whole, or not at all."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from disttune.cache import sidecars
from disttune.cache.errors import CacheError
from disttune.cache.locks import LockableFile


def status_of_file(path: Path) -> os.stat_result | None:
    """None if there is no file. Raises CacheError for what must not be read or replaced, such as a device."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(status.st_mode):
        raise CacheError(f"{path}: {'is a folder, not a file' if path.is_dir() else 'not a regular file'}")
    return status


def refuse_read_only(path: Path, status: os.stat_result) -> None:
    # A rename would replace the file whatever its mode, and root passes every access check.
    if not status.st_mode & 0o222 or not os.access(path, os.W_OK):
        raise CacheError(f"{path}: can't be written: the file is read-only")


def write_atomically(path: Path, target: Path, data: bytes, like: os.stat_result | None) -> None:
    """The temporary file is a sidecar of `path`."""
    temporary = sidecars.create(path, "tmp")
    try:
        fill(temporary, data, like)
        move(temporary, target)
    finally:
        temporary.remove()


def fill(temporary: LockableFile, data: bytes, like: os.stat_result | None) -> None:
    """`like` lends its owner and its mode."""
    if like is not None:
        # Only root may set the owner, and some file systems have neither owners nor modes.
        for owner in (like.st_uid, -1), (-1, like.st_gid):
            with suppress(OSError):
                os.fchown(temporary.fd, *owner)
        with suppress(OSError):
            os.fchmod(temporary.fd, stat.S_IMODE(like.st_mode))
    temporary.write(data)
    os.fsync(temporary.fd)


def move(temporary: LockableFile, target: Path) -> None:
    os.replace(temporary.path, target)
    with suppress(OSError):  # not every file system can sync a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
