"""Taking turns on a GPU that several processes of a host share."""

import fcntl
import functools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from disttune.timing.messages import brief, warn_once

# Not TMPDIR, which differs between users and between the jobs of a scheduler.
LOCK_FOLDER = Path("/tmp")
WAIT_S = 60.0
_POLL_S = 200e-6


class ProcessLock:
    """A host-wide lock that the kernel frees when its holder dies.

    It belongs to the process, not to a thread: a timed launch may tune another op, on autograd's thread too.
    One that can't be had in `wait_s` is done without, since a disturbed sample is better than a hang.
    """

    def __init__(self, path: Path, wait_s: float = WAIT_S) -> None:
        self._path = path
        self._wait_s = wait_s
        self._mutex = threading.Lock()
        self._depth = 0
        self._descriptor: int | None = None
        self._is_stuck = False

    def __enter__(self) -> None:
        self._take(fcntl.LOCK_EX)

    def __exit__(self, *exc_info: object) -> None:
        with self._mutex:
            self._depth -= 1
            if self._depth == 0 and self._descriptor is not None:
                descriptor, self._descriptor = self._descriptor, None
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing isn't enough if a forked child has a copy
                os.close(descriptor)

    @contextmanager
    def shared(self) -> Iterator[None]:
        """For work that isn't timed: it keeps clear of timing, but not of other such work."""
        self._take(fcntl.LOCK_SH)
        try:
            yield
        finally:
            self.__exit__()

    def _take(self, mode: int) -> None:
        with self._mutex:
            if self._depth == 0:
                try:
                    self._acquire(mode)
                except OSError as error:
                    warn_once("Can't take turns with other processes on the GPU (%s); timing anyway.", brief(error))
            self._depth += 1

    def _acquire(self, mode: int) -> None:
        descriptor = _open_shared(self._path)
        try:
            # A holder that is stuck, stopped in a debugger for example, costs the full wait only once.
            self._is_stuck = not _lock(descriptor, mode, 0 if self._is_stuck else self._wait_s)
            if self._is_stuck:
                warn_once("Another process has held %s for over %g s; timing beside it.", self._path, self._wait_s)
            else:
                self._descriptor = descriptor
        finally:
            if self._descriptor is None:
                os.close(descriptor)


@functools.cache
def gpu_lock(device: torch.device) -> ProcessLock:
    """Return the lock of a GPU. Its UUID names it, as its index depends on CUDA_VISIBLE_DEVICES."""
    return ProcessLock(LOCK_FOLDER / f"disttune-gpu-{torch.cuda.get_device_properties(device).uuid}.lock")


def _open_shared(path: Path) -> int:
    """Open a file that any user may have made. Only NFS needs it open for writing, for an exclusive lock."""
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    # Without O_EXCL, Linux refuses O_CREAT on another user's file in /tmp.
    with suppress(FileExistsError):
        descriptor = os.open(path, flags | os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        os.fchmod(descriptor, 0o666)  # whatever the umask
        return descriptor
    return os.open(path, flags | (os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY))


def _lock(descriptor: int, mode: int, wait_s: float) -> bool:
    deadline = time.monotonic() + wait_s
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_S)
