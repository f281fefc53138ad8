"""The `report` command. It writes its page over nothing but an older page."""

import os
import re
from pathlib import Path

from disttune.cache import CacheError
from disttune.cache.atomic import refuse_read_only, status_of_file, write_atomically
from disttune.cache.errors import as_cache_error
from disttune.cache.store import resolve
from disttune.cache.text import counted
from disttune.cli.cache_input import open_stored
from disttune.cli.options import Parser
from disttune.cli.report.page import render
from disttune.cli.terminal import say
from disttune.collector import gc_paused

_PAGE_START = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", re.IGNORECASE)


def main(arguments: list[str], prog: str) -> int:
    description = "Write a cache file's picks, ranks and failures as one HTML page, which needs no network."
    parser = Parser(prog=prog, description=description, allow_abbrev=False)
    parser.add_cache()
    parser.add_argument(
        "-o", "--output", metavar="OUT.html", default="disttune-report.html", help="default: %(default)s"
    )
    options = parser.parse_args(arguments)
    target = resolve(options.output)
    with gc_paused(), as_cache_error(target, "written"):
        cache = open_stored(options.cache)
        older = _older_page(target, resolve(options.cache))
        write_atomically(target, target, render(cache, os.path.basename(options.cache)).encode(), older)
    say(f"wrote {options.output}, with {counted(len(cache.entries), 'entry', 'entries')}")
    return 0


def _older_page(target: Path, cache: Path) -> os.stat_result | None:
    """The status of the page at `target`, if there is one. Raises CacheError if writing could lose anything else."""
    status = status_of_file(target)
    if target == cache or (status and cache.exists() and target.samefile(cache)):
        raise CacheError(f"{target}: is the cache itself: give -o another name")
    if status:
        with target.open("rb") as file:
            start = file.read(1024)
        if start and not _PAGE_START.match(start):
            raise CacheError(f"{target}: exists and isn't an HTML page, so it is left alone: give -o another name")
        refuse_read_only(target, status)
    # By name too, since a cache that a job has yet to save is missing or empty.
    if target.suffix.lower() not in (".html", ".htm"):
        raise CacheError(f"{target}: the report's name must end in .html")
    return status
