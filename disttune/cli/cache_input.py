"""A cache file that a command is given to read."""

from disttune.cache import Entry, read_cache
from disttune.cache.store import AnyPath


def open_cache(path: AnyPath) -> list[Entry]:
    """Its entries, and those of the journals beside it. Never changes or makes a file.

    Raises CacheError unless all of it is sound: an answer from a part of a file would mislead.
    """
    return read_cache(path, strict=True)
