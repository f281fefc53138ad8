"""How the cache reports trouble."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from disttune.cache.text import one_line

_log = logging.getLogger("disttune")
_said: set[str] = set()
_said_lock = threading.Lock()


class CacheError(Exception):
    """A cache file can't be read or saved. The message is one line, with the path and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))


def warn_once(message: str) -> None:
    with _said_lock:
        if message in _said:
            return
        _said.add(message)
    _log.warning("%s", one_line(message))


@contextmanager
def as_cache_error(path: Path, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CacheError(f"{path}: can't be {action}: {error.strerror or error}") from error
