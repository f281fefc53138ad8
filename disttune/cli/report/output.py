"""Writing the page, over nothing but an older page."""

import os
import re
import stat
from pathlib import Path

from disttune.cache import CacheError
from disttune.cache.atomic import write_atomically
from disttune.cache.errors import as_cache_error
from disttune.cache.store import resolve

_PAGE_START = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", re.IGNORECASE)


def check_output(output: str, cache: str) -> Path:
    """The file to write, with links followed. Raises CacheError if writing it could lose anything but a page."""
    target, source = resolve(output), resolve(cache)
    with as_cache_error(target, "written"):
        exists = os.path.lexists(target)  # also a link in a loop, which the checks below refuse
        if target == source or (exists and source.exists() and target.samefile(source)):
            raise CacheError(f"{output}: is the cache itself: give -o another name")
        if exists:
            _check_replaceable(target)
        # By name too, since a cache that a job has yet to save is missing or empty.
        if target.suffix.lower() not in (".html", ".htm"):
            raise CacheError(f"{target}: the report's name must end in .html")
    return target


def _check_replaceable(target: Path) -> None:
    status = target.stat()
    if not stat.S_ISREG(status.st_mode):
        raise CacheError(f"{target}: {'is a folder, not a file' if target.is_dir() else 'not a regular file'}")
    with target.open("rb") as file:
        start = file.read(1024)
    if start and not _PAGE_START.match(start):
        raise CacheError(f"{target}: exists and isn't an HTML page, so it is left alone: give -o another name")
    # A rename would replace the file whatever its mode, and root passes every access check.
    if not status.st_mode & 0o222 or not os.access(target, os.W_OK):
        raise CacheError(f"{target}: can't be written: the file is read-only")


def write_page(target: Path, page: str) -> None:
    with as_cache_error(target, "written"):
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, target, page.encode(), target.stat() if target.exists() else None)
