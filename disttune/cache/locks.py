"""File locks that the system releases when their holder dies."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from disttune.cache.errors import CacheError

_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL}
POLL_S = 0.005
_open_files: set["LockableFile"] = set()


class LockBusy(CacheError):
    """Another job held the lock until the deadline."""


class LockableFile:
    """An open file that forked children don't keep, since they would hold its lock after we have died."""

    def __init__(self, path: Path, flags: int) -> None:
        self.path = path
        self.fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
        _open_files.add(self)

    def try_lock(self, *, shared: bool = False) -> bool | None:
        """Whether we got the lock; None where the file system has no locks."""
        try:
            fcntl.flock(self.fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _NO_LOCKS:
                return None
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return False
            raise
        return True

    def is_in_place(self) -> bool:
        """Whether the path still names this file."""
        try:
            return self.fd >= 0 and os.path.samestat(os.fstat(self.fd), os.stat(self.path))
        except OSError:
            return False

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self.fd, rest) :]

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        _open_files.discard(self)
        if fd >= 0:
            with suppress(OSError):  # what must last has been synced
                os.close(fd)

    def remove(self) -> None:
        """Unlink before closing, so that whoever gets the lock next can tell that the file is gone."""
        if self.is_in_place():
            with suppress(OSError):
                os.unlink(self.path)
        self.close()


def _reset_in_child() -> None:
    for file in list(_open_files):
        file.close()


os.register_at_fork(after_in_child=_reset_in_child)


@contextmanager
def locked(path: Path, lock_path: Path, timeout_s: float) -> Iterator[None]:
    """Make savers of `path` queue, where locks work. After a kill, `lock_path` stays until the next save."""
    deadline = time.monotonic() + timeout_s
    while (file := _try_acquire(lock_path)) is None:
        if time.monotonic() >= deadline:
            raise LockBusy(
                f"{path}: can't be saved: another job has held the lock {lock_path.name} for {timeout_s:g} s"
            )
        time.sleep(POLL_S)
    try:
        yield
    finally:
        file.remove()


def _try_acquire(lock_path: Path) -> LockableFile | None:
    try:
        file = LockableFile(lock_path, os.O_RDWR | os.O_CREAT)
    except PermissionError as denied:
        try:
            file = LockableFile(lock_path, os.O_RDONLY)  # another user made it
        except FileNotFoundError:
            if os.access(lock_path.parent, os.W_OK):
                return None
            raise denied from None
    try:
        got = file.try_lock()
        if got is None or (got and file.is_in_place()):
            return file
    except BaseException:
        file.close()
        raise
    file.close()
    return None
