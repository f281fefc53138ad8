"""`pin`: force a tactic for an op or a bucket, or stop forcing it."""

import argparse
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from disttune.cache import Entry, Pin, Pins, Stored, revise
from disttune.cache.pins import Scope
from disttune.cache.text import counted, layouts_in_words, one_line
from disttune.cli import rows
from disttune.cli.blocks import split_names
from disttune.cli.cache_input import known_choices, listing, open_stored, ops_in
from disttune.cli.files.known_tactics import Choice, KnownTactics
from disttune.cli.options import Parser
from disttune.cli.output import write_lines
from disttune.cli.terminal import UsageError, is_terminal, width_of, wrapped

_LATEST_US = 2**63 - 1  # that a file can hold


def main(arguments: list[str], prog: str) -> int:
    parser = Parser(
        prog=prog,
        usage="%(prog)s CACHE OP (TACTIC | --unpin) [--bucket BUCKET] [--device DEVICE] [--force]",
        description="Force a tactic for every bucket of an op, or for one. Tuning leaves a pin alone.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("cache", metavar="CACHE")
    add("op", metavar="OP")
    add("tactic", metavar="TACTIC", nargs="?", help="as show prints it, or default")
    add("--bucket", help="only this bucket: its row in show, or enough of its name")
    add("--device", help="only on this device: any part of its name")
    add("--unpin", action="store_true", help="remove the op's pins, or those that --bucket and --device name")
    add("--force", action="store_true", help="accept an op or a tactic that the file doesn't know, or that failed")
    options = parser.parse_intermixed_args(arguments)
    if options.unpin == (options.tactic is not None):
        parser.error("give either a TACTIC or --unpin")
    report: list[str] = []

    def change(stored: Stored) -> Stored:
        pins, report[:] = (_unpin if options.unpin else _pin)(stored, options)
        return Stored(stored.entries, stored.pins.replaced_by(pins))

    open_stored(options.cache)  # `revise` would make a file that is missing
    revise(options.cache, change)
    width = width_of(sys.stdout) if is_terminal(sys.stdout) else sys.maxsize
    write_lines(line for text in report for line in wrapped(one_line(text), width))
    return 0


def _pin(stored: Stored, options: argparse.Namespace) -> tuple[list[Pin], list[str]]:
    op, names = _op(stored, options), rows.BucketNames(stored)
    of_op = [entry for entry in stored.entries if entry.key.op == op]
    device = _device(options, {entry.environment.device for entry in of_op})
    entries = [entry for entry in of_op if device in (None, entry.environment.device)]
    scopes: dict[Scope, tuple[int, ...]] = {(op, None, device): ()}
    if options.bucket is not None:
        name = _bucket(options, names, entries)
        entries = _with_partners([entry for entry in entries if names.of(entry) == name], of_op, device)
        newest_last = sorted(entries, key=lambda entry: entry.tuned_at_us)
        scopes = {(op, e.key.bucket, device and e.environment.device): e.round_up_to for e in newest_last}
    elif len(_with_partners(entries, of_op, device)) > len(entries):
        raise UsageError(f"{op} is collective, and its ranks have several devices: pin it without --device")

    choice = KnownTactics(op, of_op).choice_for(options.tactic)
    known = KnownTactics(op, entries)
    if not options.force and (objection := known.objection_to(choice)):
        raise UsageError(f"{objection} (--force pins it anyway)")
    pins = [Pin(*scope, *choice, rounding, _stamp(stored.pins.at(scope))) for scope, rounding in scopes.items()]
    report = [f"Pinned {_where(pin, names)} to {rows.pin_text(pin)}." for pin in pins]
    if len({names.of(entry) for entry in entries}) > 1 and options.bucket is not None:
        report.append(
            "These buckets were tuned together by the ranks of a collective op, which must all use one tactic."
        )
    if not known.has(choice):
        report.append("The file doesn't show that the op has this tactic. The next tuning run checks it.")
    elif lacking := _devices_without(choice, op, entries):
        report.append(f"It also holds on {listing(lacking)}, where the file doesn't show this tactic: see --device.")
    narrower = [p for p in stored.pins.active() if p.op == op and p.scope not in scopes and _overrules(p, pins[0])]
    if narrower:
        places = listing(_where(pin, names) for pin in narrower)
        report.append(f"{counted(len(narrower), 'narrower pin')} still in force: {places}.")
    return pins, report


def _unpin(stored: Stored, options: argparse.Namespace) -> tuple[list[Pin], list[str]]:
    op, names = _op(stored, options), rows.BucketNames(stored)
    all_pins = pins = [pin for pin in stored.pins.active() if pin.op == op]
    if not pins:
        return [], [f"{op} has no pin."]
    of_op = [entry for entry in stored.entries if entry.key.op == op]
    if options.device is not None:
        device = _device(options, {pin.device for pin in pins if pin.device}, "pin")
        pins = [pin for pin in pins if pin.device == device]
    if options.bucket is not None:
        pinned = set(map(names.of, pins))
        name = _bucket(options, names, [*pins, *of_op])
        if name not in pinned:
            raise UsageError(f"{op} has no pin for {name} alone. Its pins are for {listing(sorted(pinned))}")
        pins = [pin for pin in pins if names.of(pin) == name]
    named = [entry for pin in pins if pin.bucket for entry in of_op if entry.key.bucket == pin.bucket]
    partners = {entry.key.bucket for entry in _with_partners(named, of_op, None) if entry.group_size}
    on_one_device = options.device is not None
    pins += [p for p in all_pins if p.bucket in partners and p not in pins and (p.device or not on_one_device)]
    lifted = [pin._replace(active=False, pinned_at_us=_stamp(pin)) for pin in pins]
    report = [f"Unpinned {_where(pin, names)}, from {rows.pin_text(pin)}." for pin in pins]
    if left := Pins(all_pins).replaced_by(lifted).active():
        report.append(f"Still pinned: {listing(_where(pin, names) for pin in left)}.")
    return lifted, report


def _op(stored: Stored, options: argparse.Namespace) -> str:
    ops = {one_line(op): op for op in ops_in(stored)}
    if op := ops.get(one_line(options.op)):
        return op
    if options.force and options.op:
        return str(options.op)
    remedy = "" if options.unpin else " (--force pins an op that isn't tuned yet)"
    raise UsageError(f"no op {options.op!r} in {options.cache}{known_choices(ops)}{remedy}")


def _device(options: argparse.Namespace, devices: set[str], noun: str = "entry") -> str | None:
    if (typed := options.device) is None:
        return None
    matches = [typed] if typed in devices else sorted(d for d in devices if typed.lower() in one_line(d).lower())
    absence = f"{options.op} has no {noun} for the device {typed!r}{known_choices(devices)}"
    return _only(matches, f"--device {typed!r}", absence)


def _bucket(options: argparse.Namespace, buckets: rows.BucketNames, items: Sequence[Entry | Pin]) -> str:
    """Spaces don't count. A row's part of a name will do, as will the start of the name, or any of its words."""

    def words(name: str) -> list[str]:
        return re.findall(r"[^ ,'\"]+", layouts_in_words(one_line(name)).replace("key='", "key= "))

    names = {buckets.of(item): rows.bucket_text(item) for item in items}
    typed = words(options.bucket)
    starting = sorted(n for n in names if typed and any(words(form)[: len(typed)] == typed for form in (n, names[n])))
    matches = [name for name in starting if name == options.bucket] or [n for n in starting if words(n) == typed]
    labels = zip(items, split_names(items, buckets)[1] if items else (), strict=True)
    matches = matches or sorted({buckets.of(item) for item, label in labels if typed and words(label) == typed})
    starting = starting or sorted(name for name in names if typed and not Counter(typed) - Counter(words(name)))
    absence = f"{options.op} has no bucket {options.bucket!r}{known_choices(names)}"
    return _only(matches or starting, f"--bucket {options.bucket!r}", absence)


def _only(matches: list[str], option: str, absence: str) -> str:
    if len(matches) != 1:
        raise UsageError(f"{option} fits several: {listing(matches)}" if matches else absence)
    return matches[0]


def _with_partners(entries: list[Entry], of_op: list[Entry], device: str | None) -> list[Entry]:
    """With the entries of the other ranks of a collective op, whose keys or devices may differ."""
    linked: dict[object, list[Entry]] = defaultdict(list)

    def links(entry: Entry) -> Iterator[object]:
        if entry.group_size is not None:
            yield entry.tuning_id
            yield entry.key.bucket, device and entry.environment.device  # one pin holds for all of these

    for entry in of_op:
        for link in links(entry):
            linked[link].append(entry)
    found = {entry.storage_key: entry for entry in entries}
    pending = list(entries)
    for entry in pending:
        for partner in (partner for link in links(entry) for partner in linked.pop(link, ())):
            if found.setdefault(partner.storage_key, partner) is partner and partner is not entry:
                pending.append(partner)
    return list(found.values())


def _devices_without(choice: Choice, op: str, entries: list[Entry]) -> list[str]:
    devices = sorted({entry.environment.device for entry in entries})
    return [d for d in devices if not KnownTactics(op, [e for e in entries if e.environment.device == d]).has(choice)]


def _overrules(pin: Pin, other: Pin) -> bool:
    if pin.device and other.device and pin.device != other.device:
        return False
    if pin.bucket == other.bucket:
        return pin.device is not None
    return other.bucket is None


def _where(pin: Pin, names: rows.BucketNames) -> str:
    return f"{pin.op} in {names.of(pin)}{f' on {pin.device}' if pin.device else ''}"


def _stamp(earlier: Pin | None) -> int:
    """Later than what it replaces, even if the clocks disagree."""
    return min(max(time.time_ns() // 1000, earlier.pinned_at_us + 1 if earlier else 0), _LATEST_US)
