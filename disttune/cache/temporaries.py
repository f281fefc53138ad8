"""Keeping savers apart without the file system's locks, which may be missing, or local to a host.

A saver makes its draft (the temporary file that will replace the cache), removes all other drafts, and only then reads
the cache. So of two savers that overlap, one has either lost its draft and starts again, or has finished before the
other reads. That holds however long either is stalled. Waiting for others only spares them the wasted work.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from disttune.cache import sidecars
from disttune.cache.locks import POLL_S, LockableFile, LockBusy

PATIENCE_S = 10.0  # with one draft, whose writer may have died on another host


@contextmanager
def only_draft(path: Path, deadline: float) -> Iterator[LockableFile]:
    """A new draft of `path`, after all earlier ones are gone. The next saver may remove it at any time."""
    _wait_for_others(path, deadline)
    draft = sidecars.create(path, "tmp")
    try:
        for other in sidecars.find(path, "tmp"):
            if other != draft.path:
                _remove(other)
        yield draft
    finally:
        draft.remove()


def _wait_for_others(path: Path, deadline: float) -> None:
    first_seen: dict[Path, float] = {}  # by our own clock, since the file server's may differ
    while True:
        now = time.monotonic()
        live = [draft for draft in sidecars.find(path, "tmp") if not sidecars.is_abandoned(draft)]
        first_seen = {draft: first_seen.get(draft, now) for draft in live}
        if all(now - seen >= PATIENCE_S for seen in first_seen.values()):
            return
        if now >= deadline:
            raise LockBusy(f"{path}: can't be saved: another job is still writing {live[0].name}")
        time.sleep(POLL_S)


def _remove(draft: Path) -> None:
    try:
        with suppress(FileNotFoundError):
            draft.unlink()
    except PermissionError:  # another user's, in a sticky folder
        if not sidecars.is_abandoned(draft):
            raise
