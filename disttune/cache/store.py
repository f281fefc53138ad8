"""Reading and saving a cache file, safely beside other jobs."""

import errno
import os
import random
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from disttune.cache import document, limits, sidecars
from disttune.cache.atomic import fill, move, refuse_read_only, status_of_file, write_atomically
from disttune.cache.entry import Entry, StorageKey, merge_into
from disttune.cache.errors import CacheError, as_cache_error, warn_once
from disttune.cache.journal import read_journals
from disttune.cache.locks import POLL_S, LockableFile, LockBusy, locked
from disttune.cache.pins import Pin, Pins
from disttune.cache.records import checked_lines, entry_lines, pin_line
from disttune.cache.temporaries import sole_temporary
from disttune.cache.text import counted
from disttune.collector import gc_paused

AnyPath = str | os.PathLike[str]
Withdrawn = Collection[tuple[StorageKey, str]]  # entries to remove, if they still have this `tuning_id`

LOCK_TIMEOUT_S = 120.0
_SAVE_ATTEMPTS = 50
_JITTER = random.SystemRandom()  # the program's own generator may be seeded alike in every job


class Stored(NamedTuple):
    """All that a cache holds."""

    entries: list[Entry]
    pins: Pins


Change = Callable[[Stored], Stored]


def resolve(path: AnyPath) -> Path:
    """The file itself, so that jobs that reach it through different links share its lock and its journals."""
    text = os.fspath(path)
    if "\0" in text or not os.path.basename(text):
        raise CacheError(f"{text!r}: not the name of a file")
    resolved = Path(os.path.realpath(os.path.expanduser(text)))
    if not resolved.name:
        raise CacheError(f"{text}: is a folder, not a file")
    return resolved


def read_cache(path: AnyPath, *, strict: bool = False) -> list[Entry]:
    return read_stored(path, strict=strict).entries


def read_stored(path: AnyPath, *, strict: bool = False) -> Stored:
    """What the file and the journals beside it hold. Never writes.

    A missing file has no entries, and a damaged one gives a warning and its good entries. With `strict`, both raise.
    """
    path = resolve(path)
    with as_cache_error(path, "read"):
        # Journals come first: a save removes one only after the file has its entries.
        journals = read_journals(path)
        data = _read(path)
    if strict and data is None and not journals:
        raise CacheError(f"{path}: no such file")
    held, pins, _ = _load(path, data, strict=strict)
    for journal in journals:
        merge_into(held, journal.entries)
    return Stored(list(held.values()), pins)


def save_entries(
    path: AnyPath,
    entries: Iterable[Entry],
    *,
    pins: Iterable[Pin] = (),
    withdrawn: Withdrawn = (),
    lock_timeout_s: float = LOCK_TIMEOUT_S,
) -> None:
    """Merge `entries`, `pins` and the journals beside the file into the file. Raises CacheError if it can't."""
    file, entries, pins = resolve(path), list(entries), list(pins)

    def merged(stored: Stored) -> Stored:
        held = {entry.storage_key: entry for entry in stored.entries}
        merge_into(held, entries)
        for storage_key, tuning_id in withdrawn:
            if storage_key in held and held[storage_key].tuning_id == tuning_id:
                del held[storage_key]
        return Stored(list(held.values()), Pins([*stored.pins, *pins]))

    with as_cache_error(file, "saved"):
        if entries or pins or file.parent.exists():
            _update(file, merged, lock_timeout_s, strict=False)


def revise(path: AnyPath, change: Change) -> None:
    """Replace what a cache holds with what `change` makes of it, which may be called again if the file changes.

    A missing or empty file holds nothing. A damaged one raises CacheError, and stays as it is.
    """
    file = resolve(path)
    with as_cache_error(file, "saved"):
        _status(file)  # refuses a device before a lock is made beside it
        _update(file, change, LOCK_TIMEOUT_S, strict=True)


def check_writable(path: AnyPath) -> None:
    """Raise CacheError if a save to `path` would fail. Makes the folders above it, and no file."""
    path = resolve(path)
    with as_cache_error(path, "written"):
        _make_folder(path)
        if status := _status(path):
            refuse_read_only(path, status)
            document.check_replaceable(path, path.read_bytes())
        try:
            probe = sidecars.create(path, "tmp")
        except FileNotFoundError:  # how /proc and its like refuse
            raise CacheError(f"{path}: can't be written: no file can be made in {path.parent}") from None
        try:
            probe.write(document.HEADER)  # a full disk may still grant an empty file
        except OSError as error:
            if error.errno != errno.ESTALE:  # a saver on another host took it for a temporary file
                raise
        finally:
            probe.remove()


def _update(path: Path, change: Change, lock_timeout_s: float, *, strict: bool) -> None:
    """An attempt fails if an editor changes the file meanwhile, or if a saver that no lock holds back overtakes it."""
    _make_folder(path)
    deadline = time.monotonic() + lock_timeout_s
    with locked(path, sidecars.beside(path, "lock"), lock_timeout_s):
        for number in range(_SAVE_ATTEMPTS):
            with sole_temporary(path, deadline) as temporary:
                started = time.monotonic()
                try:
                    if _try_update(path, temporary, change, strict):
                        return
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ESTALE):  # another saver removed the temporary file
                        raise
                now = time.monotonic()
            if now >= deadline:
                raise LockBusy(f"{path}: can't be saved: other jobs have kept saving it for {lock_timeout_s:g} s")
            # Savers that start again together would remove each other's temporary files again.
            time.sleep(min(_JITTER.uniform(0, (number + 1) * (now - started + POLL_S)), deadline - now))
    raise CacheError(f"{path}: can't be saved: another program keeps changing it")


def _try_update(path: Path, temporary: LockableFile, change: Change, strict: bool) -> bool:
    journals = read_journals(path)
    before = _status(path)
    data = _read(path)
    content = data if data and not data.isspace() else None
    held, pins, damaged = _load(path, content if strict else data, strict=strict, to_replace=True)
    absorbed = merge_into(held, (entry for journal in journals for entry in journal.entries))
    old = Stored(list(held.values()), pins)
    new = change(old)
    # Rendering is the slow part, and most saves of a rerun bring nothing new.
    may_differ = strict or absorbed or new != old or (damaged and (new.entries or new.pins))
    if may_differ and (text := _render(path, new, old.entries)) != data:
        if before is not None:
            refuse_read_only(path, before)
        if damaged and content:
            write_atomically(path, _aside(path, content), content, before)
        fill(temporary, text, before)
        if _stamp(_status(path)) != _stamp(before):
            return False
        move(temporary, path)
    for journal in journals:
        journal.remove_if_abandoned()
    return True


def _aside(path: Path, damaged: bytes) -> Path:
    return sidecars.beside(path, f"damaged-{sidecars.short_digest(damaged)}")


def _load(
    path: Path, data: bytes | None, *, strict: bool = False, to_replace: bool = False
) -> tuple[dict[StorageKey, Entry], Pins, bool]:
    """The entries and pins in `data`, and whether it is damaged."""
    held: dict[StorageKey, Entry] = {}
    if data is None:
        return held, Pins(), False
    with gc_paused():
        entries, pins, damage, is_conflicted = document.parse(path, data, to_replace=to_replace)
    if damage and strict:
        raise CacheError(f"{path}: {damage}")
    if is_conflicted:
        warn_once(
            f"{path}: only {counted(len(entries), 'whole entry', 'whole entries')} of it can be used, as {damage}"
        )
    elif damage:
        kept = f"; when it is replaced, it is kept as {_aside(path, data).name}" if data and not data.isspace() else ""
        warn_once(f"{path}: {damage}; good entries found in it: {len(entries):,}{kept}")
    merge_into(held, entries)
    return held, Pins(pins), damage is not None


def _render(path: Path, stored: Stored, loaded: list[Entry]) -> bytes:
    """The new text. It is checked as a reader would check it, so that a save never makes a file unreadable."""
    entries, pins = stored
    limits.check_count(path, len(entries) + len(pins))
    checked = set(map(id, loaded))
    lines = (entry_lines(e) if id(e) in checked else checked_lines(e) for e in sorted(entries, key=_order))
    try:
        text = document.render(lines, map(pin_line, pins))
    except ValueError as error:
        raise CacheError(f"{path}: {error}") from error
    limits.check_text(path, text)
    return text


def _order(entry: Entry) -> tuple[Any, ...]:
    """An op's buckets come together and in rising order."""
    key, rank = entry.key, -1 if entry.rank is None else entry.rank
    return key.op, entry.environment, key.runners, key.inputs, key.options, key.shapes, entry.group_size or 0, rank


def _status(path: Path) -> os.stat_result | None:
    if status := status_of_file(path):
        limits.check_size(path, status.st_size)
    return status


def _stamp(status: os.stat_result | None) -> tuple[int, int, int] | None:
    return None if status is None else (status.st_ino, status.st_size, status.st_mtime_ns)


def _read(path: Path) -> bytes | None:
    return None if _status(path) is None else path.read_bytes()


def _make_folder(path: Path) -> None:
    nearest = next(parent for parent in path.parents if parent.exists())
    if not nearest.is_dir():
        raise CacheError(f"{path}: can't be written: {nearest} is not a folder")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CacheError(f"{path}: can't be written: no folder can be made in {nearest}: {error.strerror}") from error
