"""A journal: one process's new entries, a JSON line each, appended beside the cache until a save absorbs them."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from disttune.cache import limits, sidecars
from disttune.cache.document import FORMAT_VERSION
from disttune.cache.entry import Entry
from disttune.cache.errors import CacheError, warn_once
from disttune.cache.locks import LockableFile
from disttune.cache.records import checked_lines, decoder, parse_entry

_HEADER = json.dumps({"kind": "disttune-journal", "format_version": FORMAT_VERSION}).encode() + b"\n"


class Journal:
    """The writing end. The file is made by the first append, and again by one after `close` or `remove`."""

    def __init__(self, cache_path: Path) -> None:
        self._cache_path = cache_path
        self._file: LockableFile | None = None

    def append(self, entries: Iterable[Entry]) -> None:
        data = "".join("{" + ", ".join(checked_lines(entry)) + "}\n" for entry in entries).encode("ascii")
        # Where each host has locks of its own, a saver elsewhere takes us for dead, absorbs the file and removes it.
        if self._file is None or not self._file.is_in_place():
            self.close()
            self._file = sidecars.create(self._cache_path, "journal")
        size = os.fstat(self._file.fd).st_size
        try:
            self._file.write(data if size else _HEADER + data)
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._file.fd, size)  # half a line would spoil the next one too
            raise

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                file.write(sidecars.CLOSED_MARK if os.fstat(file.fd).st_size else _HEADER + sidecars.CLOSED_MARK)
            file.close()

    def remove(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.remove()


class Journalled(NamedTuple):
    """What a journal held when it was read."""

    path: Path
    size: int
    entries: list[Entry]

    def remove_if_abandoned(self) -> None:
        sidecars.remove_if_abandoned(self.path, self.size)


def read_journals(cache_path: Path, *, only_abandoned: bool = False) -> list[Journalled]:
    """The journals beside a cache. One that can't be read is left out, so that it is never removed."""
    journals = []
    for path in sidecars.find(cache_path, "journal"):
        if not path.is_file() or (only_abandoned and not sidecars.is_abandoned(path)):
            continue
        try:
            journals.append(_read(path))
        except FileNotFoundError:
            continue  # a save has just absorbed it
        except OSError as error:
            warn_once(f"{path}: can't be read: {error.strerror}; ignoring this journal")
        except CacheError as error:
            warn_once(f"{error}; ignoring this journal")
    return journals


def _read(path: Path) -> Journalled:
    limits.check_size(path, path.stat().st_size)
    data = path.read_bytes()
    limits.check_text(path, data)
    if not _HEADER.startswith(data[: len(_HEADER)]):
        raise CacheError(f"{path}: not a journal of format version {FORMAT_VERSION}")
    entries, fault = [], None
    # What follows the last newline is an append that a kill interrupted, or that is under way.
    for number, line in enumerate(data.split(b"\n")[1:-1], 2):
        if line != sidecars.CLOSED_MARK.rstrip():
            try:
                entries.append(parse_entry(decoder.decode(line.decode())))
            except ValueError as error:
                fault = fault or f"line {number} is unreadable: {error}"
    if fault:
        warn_once(f"{path}: {fault}; using the rest of this journal")
    return Journalled(path, len(data), entries)
