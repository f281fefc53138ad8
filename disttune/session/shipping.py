"""What ties a folder of compiled kernels to the entries of a cache."""

import contextlib
import os
from collections.abc import Iterator

from disttune import kernels
from disttune.cache import Entry, read_stored, tactic_text
from disttune.kernels.claims import digest


def pick_of(entry: Entry) -> kernels.Pick:
    tactic = entry.runner, entry.runner_versions, tactic_text(entry.tactic)
    return kernels.Pick(digest(repr(entry.storage_key)), digest(repr(tactic)), entry.tuned_at_us)


def stored_picks(cache: str) -> list[kernels.Pick]:
    return list(map(pick_of, read_stored(cache).entries))


@contextlib.contextmanager
def shipping(folder: str | os.PathLike[str], cache: str | os.PathLike[str] | None) -> Iterator[kernels.Recorder]:
    """Goes around a block that tunes, so that it sees the block's last races, and the file as it was saved."""
    process = os.getpid()
    with kernels.recording(folder, cache) as recorder:
        yield recorder
    if os.getpid() == process:
        recorder.prune(stored_picks)
