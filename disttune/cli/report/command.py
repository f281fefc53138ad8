"""The `report` command."""

import os

from disttune.cache.text import counted
from disttune.cli.cache_input import open_stored
from disttune.cli.options import Parser
from disttune.cli.report.output import check_output, write_page
from disttune.cli.report.page import render
from disttune.cli.terminal import say
from disttune.collector import gc_paused


def main(arguments: list[str], prog: str) -> int:
    description = "Write a cache file's picks, ranks and failures as one HTML page, which needs no network."
    parser = Parser(prog=prog, description=description, allow_abbrev=False)
    parser.add_argument("cache", metavar="CACHE", help="the cache file")
    parser.add_argument("-o", "--output", metavar="OUT.html", required=True, help="the page to write")
    options = parser.parse_args(arguments)
    with gc_paused():
        cache = open_stored(options.cache)
        target = check_output(options.output, options.cache)
        write_page(target, render(cache, os.path.basename(options.cache)))
    say(f"wrote {options.output}, with {counted(len(cache.entries), 'entry', 'entries')}")
    return 0
