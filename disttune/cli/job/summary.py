"""The closing table."""

import io
import sys

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from disttune.cache import Entry
from disttune.cache.text import counted, one_line
from disttune.cli.rows import bucket_text, duration_text, gain_text, notes, pick_text, row_order
from disttune.cli.terminal import is_terminal, write
from disttune.session.summary import RunSummary

_COLUMNS = ("op", "bucket", "pick", "time", "gain", "notes")
_MAX_ROWS = 200
_PIPE_WIDTH = 400  # wide enough that nothing wraps in a log


def print_summary(summary: RunSummary, cache: str, ranks: int) -> None:
    entries = sorted((summary.entries | summary.pinned).values(), key=row_order)
    # Open MPI makes a rank's stdout a terminal even when the job's output goes to a log, but not its stderr.
    on_terminal = is_terminal(sys.stdout) and is_terminal(sys.stderr)
    page = io.TextIOWrapper(io.BytesIO(), getattr(sys.stdout, "encoding", None) or "utf-8", "replace")
    console = Console(file=page, force_terminal=on_terminal, width=None if on_terminal else _PIPE_WIDTH)
    if entries:
        console.print(_table(entries, summary))
    for op, reason in sorted(summary.untuned.items()):
        console.print(Text(one_line(f"{op} has untuned buckets, because {reason}")))
    console.print(Text(one_line(_closing_line(summary, cache, ranks))))
    page.seek(0)
    write(sys.stdout, "".join(f"{line.rstrip()}\n" for line in page))


def _table(entries: list[Entry], summary: RunSummary) -> Table:
    rows = [_cells(entry, summary) for entry in entries[:_MAX_ROWS]]
    # Tight, and without an empty column of notes, so that most rows fit a terminal of 80 columns.
    names = _COLUMNS if any(row[-1] for row in rows) else _COLUMNS[:-1]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name in names:
        table.add_column(name, justify="right" if name in ("time", "gain") else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(one_line(cell)) for cell in row[: len(names)]))
    if len(entries) > _MAX_ROWS:
        table.add_row(f"… and {len(entries) - _MAX_ROWS} more")
    return table


def _cells(entry: Entry, summary: RunSummary) -> tuple[str, ...]:
    time = duration_text(entry.evidence.time_us)
    remarks = notes(entry, cached=entry.storage_key not in summary.tuned and not entry.pin)
    return entry.key.op, bucket_text(entry), pick_text(entry), time, gain_text(entry), ", ".join(remarks)


def _closing_line(summary: RunSummary, cache: str, ranks: int) -> str:
    tuned, reused = len(summary.tuned), len(summary.entries.keys() - summary.tuned - summary.pinned.keys())
    pinned = f" Left {counted(len(summary.pinned), 'pinned bucket')} alone." if summary.pinned else ""
    if not tuned:
        line = f"Nothing was timed: {counted(reused, 'bucket')} came from {cache}." if reused else "Nothing was tuned."
        return line + pinned
    line = f"Tuned {counted(tuned, 'bucket')} on {counted(ranks, 'rank')} in {summary.tuning_s:.1f} s"
    return f"{line}{f', and reused {reused}' if reused else ''}.{pinned} Saved to {cache}."
