"""Joining whole caches. Unlike a save, this sees all the rivals at once, so their order doesn't matter."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from disttune.cache.entry import Entry, StorageKey
from disttune.cache.records import entry_lines

_Tuning = dict[StorageKey, Entry]  # one entry, or the parts of a collective op's tuning


def merge_all(entries: Iterable[Entry]) -> dict[StorageKey, Entry]:
    """The best tunings first, each with all its parts or with none."""
    tunings: dict[Hashable, _Tuning] = defaultdict(dict)
    for entry in entries:
        parts = tunings[entry.tuning_id, entry.key.op if entry.group_size and entry.parts > 1 else entry.storage_key]
        if (copy := parts.get(entry.storage_key)) is None or _is_later_copy(entry, copy):
            parts[entry.storage_key] = entry
    whole = filter(_is_whole, tunings.values())
    finished = {_search(entry) for parts in whole for entry in parts.values() if entry.was_ever_finished}

    def merit(parts: _Tuning) -> tuple[Any, ...]:
        gives_way = any(not entry.was_ever_finished and _search(entry) in finished for entry in parts.values())
        newest = max((entry.tuned_at_us, entry.tuning_id) for entry in parts.values())
        return _is_whole(parts), not gives_way, newest, len(parts)

    held: dict[StorageKey, Entry] = {}
    for parts in sorted(tunings.values(), key=merit, reverse=True):
        if not any(storage_key in held for storage_key in parts):
            held.update(parts)
    return held


def _is_later_copy(entry: Entry, other: Entry) -> bool:
    if entry.tuned_at_us != other.tuned_at_us:
        return entry.tuned_at_us > other.tuned_at_us
    return entry != other and entry_lines(entry) > entry_lines(other)  # one was edited by hand


def _is_whole(parts: _Tuning) -> bool:
    return all(entry.group_size is None or len(parts) >= entry.parts for entry in parts.values())


def _search(entry: Entry) -> Hashable:
    return entry.storage_key, entry.runner_versions, frozenset(entry.candidates.items())
