"""The files beside a cache: their names, and whether their writer still lives."""

import hashlib
import os
import re
import socket
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

from disttune.cache.locks import LockableFile

Kind = Literal["journal", "launch", "tmp"]

CLOSED_MARK = b'"closed"\n'
_LONGEST_STEM = 180  # leaves room for a suffix within a name's 255 bytes
_PRESUMED_DEAD_S = 24 * 3600
_OWNER = r"([0-9a-f]{8})-(\d{1,9})-[0-9a-f]{8}"


def short_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def beside(path: Path, suffix: str) -> Path:
    name = os.fsencode(path.name)
    stem = path.name if len(name) <= _LONGEST_STEM else f"{path.name[:40]}-{short_digest(name)}"
    return path.with_name(f"{stem}.{suffix}")


def create(path: Path, kind: Kind) -> LockableFile:
    """A new file beside `path`. It stays locked while it is open, which tells others that its writer lives."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        name = beside(path, f"{kind}-{_this_host()}-{os.getpid()}-{os.urandom(4).hex()}")
        file = LockableFile(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND)
        try:
            # A saver may have taken it for abandoned before we could lock it.
            if file.try_lock() is not False and name.exists():
                return file
        except BaseException:
            file.remove()
            raise
        file.remove()


def find(path: Path, kind: Kind) -> list[Path]:
    pattern = re.compile(re.escape(beside(path, f"{kind}-").name) + _OWNER)
    try:
        names = os.listdir(path.parent)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    return [path.with_name(name) for name in sorted(filter(pattern.fullmatch, names))]


def is_abandoned(sidecar: Path) -> bool:
    """Whether its writer has closed it or died."""
    try:
        with closing(LockableFile(sidecar, os.O_RDONLY)) as file:
            return _is_abandoned(file)
    except OSError:
        return False


def remove_if_abandoned(sidecar: Path, size: int | None = None) -> None:
    """Remove it, unless it is in use, or no longer has the `size` that the caller read."""
    # It may be gone already, or be another user's.
    with suppress(OSError), closing(LockableFile(sidecar, os.O_RDONLY)) as file:
        if _is_abandoned(file) and size in (None, os.fstat(file.fd).st_size):
            file.remove()


def _is_abandoned(file: LockableFile) -> bool:
    free = file.try_lock(shared=True)
    if free is not None:
        return free
    # With no locks, go by the writer's last words, then by its process, and on another host by its silence.
    status = os.fstat(file.fd)
    if os.pread(file.fd, len(CLOSED_MARK), max(0, status.st_size - len(CLOSED_MARK))) == CLOSED_MARK:
        return True
    host, pid, _ = file.path.name.split("-")[-3:]
    if host == _this_host() and not _is_running(int(pid)):
        return True
    return time.time() - status.st_mtime > _PRESUMED_DEAD_S


def _this_host() -> str:
    return short_digest(os.fsencode(socket.gethostname()))


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    return True
