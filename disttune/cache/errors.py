"""How the cache reports trouble."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from disttune.cache.text import one_line
from disttune.log import Notices

_notices = Notices()


class CacheError(Exception):
    """A cache file can't be read or saved. The message is one line, with the path and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))


def warn_once(message: str) -> None:
    _notices.warn(message, "%s", one_line(message))


@contextmanager
def as_cache_error(path: Path, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CacheError(f"{path}: can't be {action}: {error.strerror or error}") from error
