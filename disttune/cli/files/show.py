"""`show`: a cache's picks, as a table or as JSON."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator

from disttune.cache import Entry, Environment, Pin, Stored
from disttune.cache.records import dump, entry_lines, pin_line
from disttune.cache.text import counted
from disttune.cli import rows
from disttune.cli.blocks import Row, lines_of, row_of
from disttune.cli.cache_input import as_served, chosen_ops, open_stored, ops_in
from disttune.cli.options import Parser
from disttune.cli.output import write_lines
from disttune.cli.terminal import width_of, wrapped
from disttune.collector import gc_paused


def main(arguments: list[str], prog: str) -> int:
    parser = Parser(prog=prog, description="List the picks of a cache file, device by device.", allow_abbrev=False)
    parser.add_cache()
    parser.add_argument("--json", action="store_true", help="print JSON, with all the evidence")
    parser.add_argument("--op", action="append", default=[], help="only this op, or a pattern with *; may be repeated")
    options = parser.parse_args(arguments)
    with gc_paused():
        stored = open_stored(options.cache)
        ops = chosen_ops(options.op, ops_in(stored), options.cache)
        entries = sorted((entry for entry in stored.entries if entry.key.op in ops), key=rows.row_order)
        pins = [pin for pin in stored.pins.active() if pin.op in ops]
        write_lines((_json if options.json else _tables)(entries, pins, stored))
    return 0


def _tables(entries: list[Entry], pins: list[Pin], stored: Stored) -> Iterator[str]:
    buckets, width = rows.BucketNames(stored), width_of(sys.stdout)
    by_environment: dict[Environment, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_environment[entry.environment].append(entry)
    for environment, measured in sorted(by_environment.items()):
        yield from wrapped(rows.environment_text(environment), width)
        names = [(entry.key.op, buckets.of(entry), entry.rank, entry.group_size) for entry in measured]
        uses = Counter(names)
        table = (_row(entry, stored, uses[name] > 1) for entry, name in zip(measured, names, strict=True))
        yield from lines_of(table, buckets, width, "op, bucket and pick")
        yield ""
    if pins:
        yield from lines_of(map(_pin_row, sorted(pins, key=lambda pin: pin.op)), buckets, width, "op, bucket and pin")
        yield ""
    total = f"{counted(len(entries), 'entry', 'entries')} for {counted(len({e.key.op for e in entries}), 'op')}"
    yield f"{total}, and {counted(len(pins), 'pin')}." if pins else f"{total}."


def _row(entry: Entry, stored: Stored, has_lookalike: bool) -> Row:
    served = as_served(entry, stored)
    notes = rows.notes(served)
    if served.pin is not None:
        notes.append(f"measured: {rows.pick_text(entry, rows.tactic_words)}")
    if has_lookalike:
        notes.append(f"for {' and '.join(entry.key.runners)}")
    return row_of(served, notes)


def _pin_row(pin: Pin) -> Row:
    return Row(pin, rows.pin_text(pin, rows.tactic_words), [f"only on {pin.device}"] if pin.device else [])


def _json(entries: list[Entry], pins: list[Pin], stored: Stored) -> Iterator[str]:
    """A record a line: what the table shows, and then the fields of the file."""
    buckets = rows.BucketNames(stored)

    def entry_record(entry: Entry) -> list[str]:
        served = as_served(entry, stored)
        shown = {
            "bucket": buckets.of(entry),
            "pick": rows.pick_text(served._replace(pin=None)),
            "pinned": served.pin is not None,
            "time_us": served.evidence.time_us,
            "gain": served.evidence.gain,
        }
        return [dump(shown)[1:-1], *entry_lines(entry)]

    def array(records: list[list[str]]) -> Iterator[str]:
        for number, members in enumerate(records, 1):
            yield f"    {{{', '.join(members)}}}{',' if number < len(records) else ''}"

    yield from ("{", '  "entries": [')
    yield from array(list(map(entry_record, entries)))
    yield from ("  ],", '  "pins": [')
    yield from array([[dump({"pick": rows.pin_text(pin)})[1:-1], pin_line(pin)] for pin in pins])
    yield from ("  ]", "}")
