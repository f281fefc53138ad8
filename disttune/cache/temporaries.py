"""Keeping savers apart without the file system's locks, which may be missing, or local to a host.

A saver makes the temporary file that will replace the cache, removes those of all others, and only then reads the
cache. So of two savers that overlap, one has either lost its file and starts again, or has finished before the other
reads. That holds however long either is stalled. Waiting for others only spares them the wasted work.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from disttune.cache import sidecars
from disttune.cache.locks import POLL_S, LockableFile, LockBusy

WAIT_S = 10.0  # for one temporary file, whose writer may have died on another host


@contextmanager
def sole_temporary(path: Path, deadline: float) -> Iterator[LockableFile]:
    """A new temporary file beside `path`, after all earlier ones are gone. The next saver may remove it at any time."""
    _wait_for_others(path, deadline)
    temporary = sidecars.create(path, "tmp")
    try:
        for other in sidecars.find(path, "tmp"):
            if other != temporary.path:
                _remove(other)
        yield temporary
    finally:
        temporary.remove()


def _wait_for_others(path: Path, deadline: float) -> None:
    first_seen: dict[Path, float] = {}  # by our own clock, since the file server's may differ
    while True:
        now = time.monotonic()
        live = [temporary for temporary in sidecars.find(path, "tmp") if not sidecars.is_abandoned(temporary)]
        first_seen = {temporary: first_seen.get(temporary, now) for temporary in live}
        if all(now - seen >= WAIT_S for seen in first_seen.values()):
            return
        if now >= deadline:
            raise LockBusy(f"{path}: can't be saved: another job is still writing {live[0].name}")
        time.sleep(POLL_S)


def _remove(temporary: Path) -> None:
    try:
        with suppress(FileNotFoundError):
            temporary.unlink()
    except PermissionError:  # another user's, in a sticky folder
        if not sidecars.is_abandoned(temporary):
            raise
