"""Reading and saving a cache file, safely beside other jobs."""

import os
import stat
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from disttune.cache import document, limits, sidecars
from disttune.cache.entry import Entry, Slot, merge_into
from disttune.cache.errors import CacheError, as_cache_error, warn_once
from disttune.cache.journal import read_journals
from disttune.cache.locks import locked
from disttune.cache.records import checked_lines, entry_lines
from disttune.collector import gc_paused

AnyPath = str | os.PathLike[str]
Withdrawn = Collection[tuple[Slot, str]]  # entries to remove, unless another tuning has taken the slot since

LOCK_TIMEOUT_S = 120.0
_SAVE_ATTEMPTS = 50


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
    """The entries of the file and of the journals beside it. Never writes.

    A missing file has no entries, and a damaged one gives a warning and its good entries. With `strict`, both raise.
    """
    path = resolve(path)
    with as_cache_error(path, "read"):
        # Journals come first: a save removes one only after the file has its entries.
        journals = read_journals(path)
        data = _read(path)
    if strict and data is None and not journals:
        raise CacheError(f"{path}: no such file")
    held, _ = _load(path, data, strict=strict)
    for journal in journals:
        merge_into(held, journal.entries)
    return list(held.values())


def save_entries(
    path: AnyPath, entries: Iterable[Entry], *, withdrawn: Withdrawn = (), lock_timeout_s: float = LOCK_TIMEOUT_S
) -> None:
    """Merge `entries`, and those of the journals beside the file, into the file. Raises CacheError if it can't."""
    path, entries = resolve(path), list(entries)
    with as_cache_error(path, "saved"):
        if not entries and not path.parent.exists():
            return
        _make_folder(path)
        with locked(path, sidecars.beside(path, "lock"), lock_timeout_s):
            for temporary in sidecars.find(path, "tmp"):
                sidecars.remove_if_abandoned(temporary)
            if not any(_try_save(path, entries, withdrawn) for _ in range(_SAVE_ATTEMPTS)):
                raise CacheError(f"{path}: can't be saved: another program keeps changing it")


def check_writable(path: AnyPath) -> None:
    """Raise CacheError if a save to `path` would fail. Makes the folders above it, and no file."""
    path = resolve(path)
    with as_cache_error(path, "written"):
        _make_folder(path)
        if status := _status(path):
            _refuse_read_only(path, status)
            with path.open("rb") as file:
                is_ours = file.read(len(document.HEADER)) == document.HEADER
            if not is_ours:
                document.parse(path, path.read_bytes())
        try:
            probe = sidecars.create(path, "tmp")
        except FileNotFoundError:  # how /proc and its like refuse
            raise CacheError(f"{path}: can't be written: no file can be made in {path.parent}") from None
        try:
            probe.write(document.HEADER)  # a full disk may still grant an empty file
        finally:
            probe.remove()


def _try_save(path: Path, entries: list[Entry], withdrawn: Withdrawn) -> bool:
    """False if the file changed meanwhile, which takes an editor, or a file system whose locks don't hold."""
    journals = read_journals(path)
    before = _status(path)
    data = _read(path)
    held, damaged = _load(path, data)
    absorbed = merge_into(held, (entry for journal in journals for entry in journal.entries))
    added = merge_into(held, entries)
    removed = [held.pop(slot) for slot, tuning_id in withdrawn if slot in held and held[slot].tuning_id == tuning_id]
    if absorbed or added or removed or (damaged and held):
        if before is not None:
            _refuse_read_only(path, before)
        text = _render(path, held, added)
        if damaged and data and not data.isspace():
            aside = sidecars.beside(path, f"damaged-{sidecars.short_digest(data)}")
            _write_atomically(path, aside, data, before, lambda: True)
            warn_once(f"{path}: the damaged file is kept as {aside.name}")
        if not _write_atomically(path, path, text, before, lambda: _stamp(_status(path)) == _stamp(before)):
            return False
    for journal in journals:
        journal.remove_if_abandoned()
    return True


def _load(path: Path, data: bytes | None, *, strict: bool = False) -> tuple[dict[Slot, Entry], bool]:
    """The entries in `data`, and whether it is damaged."""
    held: dict[Slot, Entry] = {}
    if data is None:
        return held, False
    with gc_paused():
        entries, damage = document.parse(path, data)
    if damage and strict:
        raise CacheError(f"{path}: {damage}")
    if damage:
        warn_once(f"{path}: {damage}; good entries found in it: {len(entries):,}")
    merge_into(held, entries)
    return held, damage is not None


def _render(path: Path, held: dict[Slot, Entry], added: list[Entry]) -> bytes:
    """The new text. It is checked as a reader would check it, so that a save never makes a file unreadable."""
    limits.check_count(path, len(held))
    unchecked = set(map(id, added))
    ordered = sorted(held.values(), key=_order)
    try:
        text = document.render(checked_lines(e) if id(e) in unchecked else entry_lines(e) for e in ordered)
    except ValueError as error:
        raise CacheError(f"{path}: {error}") from error
    limits.check_text(path, text)
    return text


def _order(entry: Entry) -> tuple[Any, ...]:
    """An op's buckets come together and in rising order."""
    key, rank = entry.key, -1 if entry.rank is None else entry.rank
    return key.op, entry.environment, key.runners, key.inputs, key.options, key.shapes, entry.group_size or 0, rank


def _write_atomically(
    path: Path, target: Path, data: bytes, like: os.stat_result | None, is_still_wanted: Callable[[], bool]
) -> bool:
    temporary = sidecars.create(path, "tmp")
    try:
        if like is not None:
            # Only root may set the owner, and some file systems have neither owners nor modes.
            for owner in (like.st_uid, -1), (-1, like.st_gid):
                with suppress(OSError):
                    os.fchown(temporary.fd, *owner)
            with suppress(OSError):
                os.fchmod(temporary.fd, stat.S_IMODE(like.st_mode))
        temporary.write(data)
        os.fsync(temporary.fd)
        if not is_still_wanted():
            return False
        os.replace(temporary.path, target)
    finally:
        temporary.remove()
    with suppress(OSError):  # not every file system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    return True


def _status(path: Path) -> os.stat_result | None:
    """None if there is no file. Raises CacheError for what must not be read or replaced, such as a device."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISDIR(status.st_mode):
        raise CacheError(f"{path}: is a folder, not a file")
    if not stat.S_ISREG(status.st_mode):
        raise CacheError(f"{path}: not a regular file")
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


def _refuse_read_only(path: Path, status: os.stat_result) -> None:
    # A rename would replace the file whatever its mode, and root passes every access check.
    if not status.st_mode & 0o222 or not os.access(path, os.W_OK):
        raise CacheError(f"{path}: can't be written: the file is read-only")
