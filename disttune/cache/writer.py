"""Saving as tuning goes: each entry reaches a journal at once, and the main file when that is cheap enough."""

import threading
from collections.abc import Iterable
from time import monotonic

from disttune.cache.entry import Entry, StorageKey, merge_into
from disttune.cache.errors import CacheError, as_cache_error, warn_once
from disttune.cache.journal import Journal, Journalled, read_journals
from disttune.cache.locks import LockBusy
from disttune.cache.pins import Pin
from disttune.cache.store import LOCK_TIMEOUT_S, AnyPath, Withdrawn, resolve, save_entries

# A checkpoint rewrites the whole file. Pausing for a multiple of its cost bounds its share of the time.
_PAUSE_PER_COST = 40
_SHORTEST_PAUSE_S = 1.0
_CHECKPOINT_LOCK_TIMEOUT_S = 0.25  # other ranks may be waiting for this one, and the journal already has the entries


class CacheWriter:
    """One process's way into a cache file. Only the one that `owns_file` touches the file itself. Thread-safe."""

    def __init__(self, path: AnyPath, *, owns_file: bool) -> None:
        self.path = resolve(path)
        self.owns_file = owns_file
        self._lock = threading.Lock()
        self._journal = Journal(self.path)
        self._unsaved: list[Entry] = []  # kept here too, in case the journal fails or is removed
        self._reported: list[Journalled] = []
        self._next_checkpoint = -float("inf")

    def add(self, entries: Iterable[Entry]) -> None:
        """Make `entries` survive a kill. Trouble with the disk is a warning, since tuning can go on without it."""
        entries = list(entries)
        if not entries:
            return
        with self._lock:
            try:
                self._journal.append(entries)
            except OSError as error:
                cause = error.strerror or error
                warn_once(f"{self.path}: can't write a journal beside it: {cause}; a kill would lose recent entries")
            self._unsaved += entries
            if self.owns_file and monotonic() >= self._next_checkpoint:
                self._checkpoint()

    def leftovers(self) -> list[Entry]:
        """The entries in journals whose writers have closed them or died. Doesn't read the main file."""
        with self._lock, as_cache_error(self.path, "read"):
            journals = read_journals(self.path, only_abandoned=True)
            self._reported += journals
        held: dict[StorageKey, Entry] = {}
        for journal in journals:
            merge_into(held, journal.entries)
        return list(held.values())

    def save(self, entries: Iterable[Entry], withdrawn: Withdrawn = (), pins: Iterable[Pin] = ()) -> None:
        """Put `entries` and all that was added into the file. If this raises CacheError, the journal stays."""
        with self._lock:
            self._save(entries, LOCK_TIMEOUT_S, withdrawn, pins)

    def discard(self) -> None:
        """Remove this writer's journal and the leftovers that it reported, once the owner has saved their entries."""
        with self._lock:
            self._journal.remove()
            for journal in self._reported:
                journal.remove_if_abandoned()
            self._reported.clear()
            self._unsaved.clear()

    def close(self) -> None:
        """Give up the journal, and leave it for the next run."""
        with self._lock:
            self._journal.close()

    def _checkpoint(self) -> None:
        started = monotonic()
        try:
            self._save((), _CHECKPOINT_LOCK_TIMEOUT_S)
        except LockBusy:
            pass  # its holder absorbs our journal, or the next checkpoint does
        except CacheError as error:
            warn_once(f"{error}; tuning goes on, and saving will be tried again")
        ended = monotonic()
        self._next_checkpoint = ended + max(_SHORTEST_PAUSE_S, _PAUSE_PER_COST * (ended - started))

    def _save(
        self, entries: Iterable[Entry], lock_timeout_s: float, withdrawn: Withdrawn = (), pins: Iterable[Pin] = ()
    ) -> None:
        entries = [*self._unsaved, *entries]
        save_entries(self.path, entries, pins=pins, withdrawn=withdrawn, lock_timeout_s=lock_timeout_s)
        self._unsaved.clear()
        self._journal.remove()
