"""What a process is launching, in a file beside the cache. One that is left behind marks a death."""

import fcntl
import json
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from disttune.cache import sidecars
from disttune.cache.errors import warn_once
from disttune.cache.locks import LockableFile

_MAX_BYTES = 1 << 24


class Note(NamedTuple):
    op: str
    versions: tuple[str, ...]  # of its runners
    suspects: tuple[str, ...]  # the candidates in the launch


class NoteWriter:
    """One `pwrite` for each note. The page cache outlives the process, so nothing is synced."""

    def __init__(self, cache_path: Path) -> None:
        self.current: Note | None = None
        self._cache_path: Path | None = cache_path
        self._file: LockableFile | None = None
        self._lock = threading.Lock()

    def write(self, note: Note | None) -> None:
        with self._lock:
            self.current = note
            if self._cache_path is None or (note is None and self._file is None):
                return
            try:
                self._file = self._file or _create(self._cache_path)
                # Only the first line counts, so the rest of a longer note can stay.
                os.pwrite(self._file.fd, b"\n" if note is None else json.dumps(note).encode() + b"\n", 0)
            except OSError as error:
                cause = error.strerror or error
                warn_once(f"{self._cache_path}: can't write beside it: {cause}; a crash wouldn't be remembered")
                self._remove()

    def leave_behind(self) -> None:
        """The launch has ended the tuning with an error, which this process may outlive."""
        with self._lock:
            file, self._file = self._file, None
            if file is not None:
                with suppress(OSError):
                    os.pwrite(file.fd, sidecars.CLOSED_MARK, os.fstat(file.fd).st_size)
                file.close()

    def close(self) -> None:
        """Any thread may call."""
        with self._lock:
            self._remove()

    def _remove(self) -> None:
        file, self._file, self._cache_path = self._file, None, None
        if file is not None:
            file.remove()


def left_behind(cache_path: Path) -> dict[Path, Note]:
    """The notes of dead processes. Those that name no launch are removed."""
    notes = {}
    for path in sidecars.find(cache_path, "launch"):
        with suppress(OSError):
            if path.is_file() and sidecars.is_abandoned(path):
                with path.open("rb") as file:
                    note = _parse(file.read(_MAX_BYTES))
                if note is None:
                    sidecars.remove_if_abandoned(path)
                else:
                    notes[path] = note
    return notes


def _create(cache_path: Path) -> LockableFile:
    file = sidecars.create(cache_path, "launch")
    fcntl.fcntl(file.fd, fcntl.F_SETFL, 0)  # under O_APPEND, Linux ignores the offset of a pwrite
    return file


def _parse(data: bytes) -> Note | None:
    try:
        op, versions, suspects = json.loads(data.partition(b"\n")[0])
        return Note(str(op), tuple(map(str, versions)), tuple(map(str, suspects)))
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
