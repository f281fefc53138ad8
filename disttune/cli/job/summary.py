"""The closing table."""

import contextlib
import sys

from disttune.cache import Entry, Pins, Stored
from disttune.cache.text import counted
from disttune.cli.blocks import Row, lines_of, row_of
from disttune.cli.output import write_lines
from disttune.cli.rows import BucketNames, notes, row_order
from disttune.cli.terminal import UsageError, width_of, wrapped
from disttune.comm import name_ranks
from disttune.session.summary import RunSummary

_MAX_ROWS = 200


def print_summary(summary: RunSummary, cache: str, ranks: int) -> None:
    entries = sorted((summary.entries | summary.pinned).values(), key=row_order)
    width, names = width_of(sys.stdout), BucketNames(Stored(entries, Pins()))
    rows = [_row(entry, summary) for entry in entries[:_MAX_ROWS]]
    table = ["", *lines_of(rows, names, width, "op, bucket and pick"), ""] if rows else []
    ending = [f"{len(entries) - _MAX_ROWS:,} more rows are left to disttune show."] * (len(entries) > _MAX_ROWS)
    ending += [f"{op} has untuned buckets, because {reason}" for op, reason in sorted(summary.untuned.items())]
    if summary.unshown:
        ending.append(f"The output of {name_ranks(sorted(summary.unshown))} isn't shown: see --all-output.")
    ending.append(_closing_line(summary, cache, ranks))
    with contextlib.suppress(UsageError, ValueError):  # the stream is full or closed, but the tuning is saved
        write_lines([*table, *(line for text in ending for line in wrapped(text, width))])


def _row(entry: Entry, summary: RunSummary) -> Row:
    return row_of(entry, notes(entry, cached=entry.storage_key not in summary.tuned and not entry.pin))


def _closing_line(summary: RunSummary, cache: str, ranks: int) -> str:
    tuned, reused = len(summary.tuned), len(summary.entries.keys() - summary.tuned - summary.pinned.keys())
    pinned = f" Left {counted(len(summary.pinned), 'pinned bucket')} alone." if summary.pinned else ""
    if not tuned:
        line = f"Nothing was timed: {counted(reused, 'bucket')} came from {cache}." if reused else "Nothing was tuned."
        return line + pinned
    line = f"Tuned {counted(tuned, 'bucket')} on {counted(ranks, 'rank')} in {summary.tuning_s:.1f} s"
    return f"{line}{f', and reused {reused}' if reused else ''}.{pinned} Saved to {cache}."
