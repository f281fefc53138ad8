"""`merge`: several caches as one."""

from collections.abc import Iterator

from disttune.cache import Entry, Pins, StorageKey, Stored, revise, tactic_text
from disttune.cache.merging import merge_all
from disttune.cache.text import counted
from disttune.cli import rows
from disttune.cli.cache_input import open_stored
from disttune.cli.options import Parser
from disttune.cli.output import table, write_lines
from disttune.collector import gc_paused

_RULE = (
    "Of two entries for one bucket, device and set of libraries, the one tuned later is kept, except that an "
    "unfinished search never replaces the same one finished. A collective op's tuning is kept or dropped whole. "
    "Of two pins, the later is kept."
)
_COLUMNS = ("op", "bucket", "kept", "from", "dropped", "from ", "because", "on")

_Sources = list[tuple[str, Stored]]


def main(arguments: list[str], prog: str) -> int:
    parser = Parser(prog=prog, description=f"Join cache files. {_RULE}", allow_abbrev=False)
    parser.add_argument("inputs", metavar="CACHE", nargs="+")
    parser.add_argument("-o", "--output", metavar="OUT", required=True, help="if it exists, it is merged too")
    options = parser.parse_intermixed_args(arguments)
    report: list[str] = []

    def join(existing: Stored) -> Stored:
        sources = [*inputs, (options.output, existing)]
        held = merge_all(entry for _, stored in sources for entry in stored.entries)
        pins = Pins(pin for _, stored in sources for pin in stored.pins)
        report[:] = _report(sources, held, pins, options.output)
        return Stored(list(held.values()), pins)

    with gc_paused():
        inputs = [(path, open_stored(path)) for path in sorted(set(options.inputs))]
        revise(options.output, join)
    write_lines(report)
    return 0


def _report(sources: _Sources, held: dict[StorageKey, Entry], pins: Pins, output: str) -> Iterator[str]:
    conflicts = [*_entry_conflicts(sources, held), *_pin_conflicts(sources, pins)]
    if conflicts:
        yield from table(_COLUMNS, conflicts)
        yield ""
    total = counted(len(held), "entry", "entries") + (f" and {counted(len(pins.active()), 'pin')}" if pins.ops else "")
    yield f"{output} has {total}. {counted(len(conflicts), 'conflict') if conflicts else 'No conflicts'}."


def _entry_conflicts(sources: _Sources, held: dict[StorageKey, Entry]) -> Iterator[tuple[str, ...]]:
    kept_from: dict[StorageKey, str] = {}
    dropped: dict[tuple[StorageKey, str, str], tuple[Entry, str]] = {}
    for path, stored in sources:
        for entry in stored.entries:
            kept = held.get(entry.storage_key)
            if kept is not None and (kept is entry or (kept.tuning_id, kept.tactic) == (entry.tuning_id, entry.tactic)):
                kept_from.setdefault(entry.storage_key, path)
            else:
                dropped.setdefault((entry.storage_key, entry.tuning_id, tactic_text(entry.tactic)), (entry, path))
    for entry, path in sorted(dropped.values(), key=lambda item: rows.row_order(item[0])):
        kept = held.get(entry.storage_key)
        winner = (rows.pick_text(kept), kept_from[entry.storage_key]) if kept else ("nothing", "-")
        where = rows.environment_text(entry.environment) + ("" if entry.rank is None else f", rank {entry.rank}")
        yield entry.key.op, rows.bucket_text(entry), *winner, rows.pick_text(entry), path, _cause(entry, kept), where


def _cause(dropped: Entry, kept: Entry | None) -> str:
    if kept is not None and kept.tuned_at_us == dropped.tuned_at_us:
        return "a tie, broken by their text"
    if kept is not None and kept.tuned_at_us > dropped.tuned_at_us:
        return "older"
    if kept is not None and kept.was_ever_finished and not dropped.was_ever_finished:
        return "unfinished"
    return "another part of its collective tuning is replaced or missing"


def _pin_conflicts(sources: _Sources, pins: Pins) -> Iterator[tuple[str, ...]]:
    first_with = {(pin.scope, pin.precedence): (pin, path) for path, stored in sources[::-1] for pin in stored.pins}
    for pin, path in sorted(first_with.values(), key=lambda item: (item[0].op, item[0].precedence)):
        kept = pins.at(pin.scope)
        assert kept is not None
        winner, loser = (f"pin {rows.pin_text(side)}" if side.active else "no pin" for side in (kept, pin))
        if winner != loser:
            _, origin = first_with[kept.scope, kept.precedence]
            yield pin.op, rows.bucket_text(pin), winner, origin, loser, path, "older", pin.device or "any device"
