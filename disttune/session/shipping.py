"""What ties a folder of compiled kernels to the entries of a cache."""

import contextlib
import os
from collections.abc import Iterator

from disttune import kernels
from disttune.cache import Entry, read_stored, tactic_text
from disttune.kernels.claims import digest

AnyPath = str | os.PathLike[str]


def pick_of(entry: Entry) -> kernels.Pick:
    tactic = entry.runner, entry.runner_versions, tactic_text(entry.tactic)
    return kernels.Pick(digest(repr(entry.storage_key)), digest(repr(tactic)), entry.tuned_at_us)


def stored_picks(cache: str) -> list[kernels.Pick]:
    return list(map(pick_of, read_stored(cache).entries))


@contextlib.contextmanager
def shipping(folder: AnyPath | None, cache: AnyPath | None, *, tunes: bool) -> Iterator[str | None]:
    """Goes around a block, so that it sees the last races and the saved file. Yields why it can't store, if so."""
    if folder is None:
        yield None
    elif not tunes:
        kernels.use(folder)
        yield None
    elif obstacle := kernels.KernelFolder(folder).obstacle(writes=True):
        yield obstacle
    else:
        process = os.getpid()  # a forked child may unwind through here
        with kernels.recording(folder, cache) as recorder:
            yield None
        if os.getpid() == process:
            recorder.finish(stored_picks)
