"""The closing table."""

import sys

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from disttune.cache import Entry
from disttune.cli.rows import bucket_text, duration_text, figure, pick_text, row_order
from disttune.cli.terminal import printable
from disttune.tuner.ledger import Ledger

_COLUMNS = ("op", "bucket", "pick", "time", "gain", "notes")
_MAX_ROWS = 200
_PIPE_WIDTH = 400  # wide enough that nothing wraps in a log


def print_summary(ledger: Ledger, cache: str, ranks: int) -> None:
    entries = sorted(ledger.entries.values(), key=row_order)
    # Open MPI makes a rank's stdout a terminal even when the job's output goes to a log, but not its stderr.
    on_terminal = sys.stdout.isatty() and sys.stderr.isatty()
    console = Console(file=sys.stdout, force_terminal=on_terminal, width=None if on_terminal else _PIPE_WIDTH)
    with console.capture() as captured:
        if entries:
            console.print(_table(entries, ledger))
        for op, reason in sorted(ledger.untuned.items()):
            console.print(Text(printable(f"{op} has untuned buckets, because {reason}")))
        console.print(Text(printable(_closing_line(ledger, cache, ranks))))
    text = "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())
    sys.stdout.write(text.encode(console.encoding, "replace").decode(console.encoding))
    sys.stdout.flush()


def _table(entries: list[Entry], ledger: Ledger) -> Table:
    rows = [_cells(entry, ledger) for entry in entries[:_MAX_ROWS]]
    # Tight, and without an empty column of notes, so that most rows fit a terminal of 80 columns.
    names = _COLUMNS if any(row[-1] for row in rows) else _COLUMNS[:-1]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name in names:
        table.add_column(name, justify="right" if name in ("time", "gain") else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row[: len(names)]))
    if len(entries) > _MAX_ROWS:
        table.add_row(f"… and {len(entries) - _MAX_ROWS} more")
    return table


def _cells(entry: Entry, ledger: Ledger) -> tuple[str, ...]:
    time_us, default_us = figure(entry, "time_us"), figure(entry, "default_us")
    gain = f"{default_us / time_us:.2f}x" if time_us and default_us else "-"
    return entry.key.op, bucket_text(entry), pick_text(entry), duration_text(time_us), gain, _notes(entry, ledger)


def _notes(entry: Entry, ledger: Ledger) -> str:
    failures = entry.evidence.get("failures")
    kinds = [item.get("kind") for item in failures if isinstance(item, dict)] if isinstance(failures, list) else []
    rejected = kinds.count("VerificationError")
    notes = {
        f"rank {entry.rank}": entry.rank is not None,
        "cached": entry.slot not in ledger.tuned,
        "unfinished": not entry.complete,
        "unverified": not entry.evidence.get("verified"),
        f"{rejected} rejected": rejected > 0,
        f"{len(kinds) - rejected} failed": len(kinds) > rejected,
    }
    return ", ".join(note for note, applies in notes.items() if applies)


def _closing_line(ledger: Ledger, cache: str, ranks: int) -> str:
    tuned, reused = len(ledger.tuned), len(ledger.entries) - len(ledger.tuned)
    if not tuned:
        return f"Nothing was timed: {_count(reused, 'bucket')} came from {cache}." if reused else "Nothing was tuned."
    line = f"Tuned {_count(tuned, 'bucket')} on {_count(ranks, 'rank')} in {ledger.tuning_s:.1f} s"
    return f"{line}{f', and reused {reused}' if reused else ''}. Saved to {cache}."


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
