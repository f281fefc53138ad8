"""`diff`: what changed between two caches."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from disttune.cache import Entry, Pin, Pins, tactic_text
from disttune.cache.pins import class_of
from disttune.cache.tactics import without_modules
from disttune.cache.text import counted
from disttune.cli import rows
from disttune.cli.cache_input import as_served, chosen_ops, open_stored, ops_in
from disttune.cli.files.pairing import Pair, pair_up
from disttune.cli.options import Parser, number
from disttune.cli.output import table, write_lines
from disttune.collector import gc_paused

_COLUMNS = ("change", "op", "bucket", "pick", "time", "notes")
_TOTALS = {"pick": "with another pick", "slower": "slower", "faster": "faster", "added": "added", "removed": "removed"}


def main(arguments: list[str], prog: str) -> int:
    description = "Compare the picks and times of two cache files. Status: 0 the same, 1 different, 2 trouble."
    parser = Parser(prog=prog, description=description, allow_abbrev=False)
    add = parser.add_argument
    add("before", metavar="A")
    add("after", metavar="B")
    add("--op", action="append", default=[], help="only this op, or a pattern with *; may be repeated")
    add("--noise", metavar="PERCENT", type=number(float, 0), default=5.0, help="ignore smaller changes (default: 5)")
    options = parser.parse_args(arguments)
    with gc_paused():
        caches = open_stored(options.before), open_stored(options.after)
        ops = chosen_ops(options.op, ops_in(*caches), f"{options.before} or {options.after}")
        pairs = pair_up(*([as_served(e, cache) for e in cache.entries if e.key.op in ops] for cache in caches))
        changes = [(_change(pair, options.noise / 100), pair) for pair in pairs]
        pin_rows = list(_pin_changes(*(Pins(pin for pin in c.pins.active() if pin.op in ops) for c in caches)))
        write_lines(_lines(changes, pin_rows))
    return int(bool(pin_rows) or any(change for change, _ in changes))


def _change(pair: Pair, noise: float) -> str | None:
    before, after, is_extra = pair
    if before is None or after is None:
        return "added" if before is None else "removed"
    if not _has_same_pick(before, after):
        return "pick"
    old_us, new_us = before.evidence.time_us, after.evidence.time_us
    if old_us and new_us:
        # A margin is the spread within one run. Two runs differ by more, which is what `noise` is for.
        margin_us = sum(entry.evidence.margin_us or 0 for entry in (before, after))
        if abs(new_us - old_us) > max(margin_us, noise * min(old_us, new_us)):
            return "slower" if new_us > old_us else "faster"
    return "added" if is_extra else None


def _has_same_pick(before: Entry, after: Entry) -> bool:
    if (before.pin is None) != (after.pin is None):
        return False
    # A runner's identity changes with its attributes, and with a kernel's list of configurations.
    is_renamed = before.key.runners != after.key.runners and class_of(before.runner) == class_of(after.runner)
    if before.runner != after.runner and not (is_renamed and before.runner not in after.key.runners):
        return False
    tactics = [before.tactic, after.tactic]
    if before.evidence.named_default and after.evidence.named_default:
        tactics = [e.evidence.named_default[0] if e.tactic == -1 else e.tactic for e in (before, after)]
    return len({without_modules(tactic_text(tactic)) for tactic in tactics}) == 1


def _pin_changes(before: Pins, after: Pins) -> Iterator[tuple[str, ...]]:
    def pick(pin: Pin | None) -> object:
        return pin and (pin.runner, without_modules(tactic_text(pin.tactic)))

    for pin in before.replaced_by(after):
        old, new = before.at(pin.scope), after.at(pin.scope)
        if pick(old) != pick(new):
            change = "pinned" if old is None else "unpinned" if new is None else "repinned"
            tactics = " -> ".join(rows.pin_text(side) for side in (old, new) if side)
            yield change, pin.op, rows.bucket_text(pin), tactics, pin.device or ""


def _lines(changes: list[tuple[str | None, Pair]], pin_rows: list[tuple[str, ...]]) -> Iterator[str]:
    sections: dict[str, list[tuple[str | None, Pair]]] = defaultdict(list)
    for change, pair in changes:
        sections[_both([rows.environment_text(entry.environment) for entry in _sides(pair)])].append((change, pair))
    for heading, section in sorted(sections.items()):
        changed = [(change, pair) for change, pair in section if change]
        if changed:
            changed.sort(key=lambda item: rows.row_order(_sides(item[1])[-1]))
            yield heading
            yield from table(_COLUMNS, (_cells(*item) for item in changed))
            yield ""
        elif len({entry.environment for entry in _sides(section[0][1])}) > 1:
            yield from (heading, f"The same picks and times in {counted(len(section), 'entry', 'entries')}.", "")
    if pin_rows:
        yield from table(("change", "op", "bucket", "pin", "only on"), pin_rows)
        yield ""
    counts = Counter(change for change, _ in changes)
    totals = [f"{counts[change]:,} {words}" for change, words in _TOTALS.items() if counts[change]]
    if totals or pin_rows:
        pins = f"; {counted(len(pin_rows), 'pin')} changed" if pin_rows else ""
        yield f"Entries: {', '.join([*totals, f'{counts[None]:,} the same'])}{pins}."


def _cells(change: str, pair: Pair) -> tuple[str, ...]:
    sides = _sides(pair)
    first, last = sides[0], sides[-1]
    times = [entry.evidence.time_us for entry in sides]
    time = " -> ".join(map(rows.duration_text, times))
    if len(times) == 2 and times[0] and times[1]:
        time += f" ({times[1] / times[0] - 1:+.0%})"
    notes = {
        _both(["any rank" if e.rank is None else f"rank {e.rank}" for e in sides]): {first.rank, last.rank} != {None},
        f"group of {last.group_size}": last.group_size is not None,
        "other runners": first.key.runners != last.key.runners,
        "new version": first.key.runners == last.key.runners and first.runner_versions != last.runner_versions,
        "unfinished": not last.complete,
        "added beside the old entry": pair.is_extra,
    }
    picks = _both([rows.pick_text(entry) for entry in sides])
    return change, last.key.op, rows.bucket_text(last), picks, time, ", ".join(n for n, holds in notes.items() if holds)


def _sides(pair: Pair) -> list[Entry]:
    return [entry for entry in (pair.before, pair.after) if entry is not None]


def _both(texts: list[str]) -> str:
    return " -> ".join(dict.fromkeys(texts))
