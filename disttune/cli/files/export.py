"""`export`: one op's picks, in a form that a program can use without disttune."""

import argparse
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from disttune.cache import Entry, Stored, describe_tactic, tactic_text
from disttune.cache.pins import name_among
from disttune.cache.text import one_line
from disttune.cli import rows
from disttune.cli.cache_input import as_served, chosen_ops, listing, open_stored, ops_in
from disttune.cli.options import Parser
from disttune.cli.output import write_lines
from disttune.cli.report.families import Family, families_of
from disttune.cli.report.results import read_result
from disttune.cli.terminal import UsageError, say
from disttune.collector import gc_paused

_CONFIG_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")  # the arguments of triton.Config
_KEYED_SIZE = re.compile(r"(?<==)\d{1,18}(?=[ '])")  # in a Triton kernel's key, such as key='M=64 N=4096 float16'
_CLOSE = 1.01  # a configuration covers a bucket in which it takes at most this many times as long as the pick


def main(arguments: list[str], prog: str) -> int:
    parser = Parser(prog=prog, description="Print the picks of one op, for use without disttune.", allow_abbrev=False)
    add = parser.add_argument
    parser.add_cache()
    add("--op", help="the op, or a pattern with * that fits one; needed if the file has several")
    add("--format", choices=("json", "triton"), default="json", help="a table by size (default), or triton.Configs")
    add("--device", help="if the op has several: any part of its name, or of its libraries' versions")
    add("--key", help="if the op has several: any part of one, as they are listed without this option")
    options = parser.parse_args(arguments)
    with gc_paused():
        entries = _entries(open_stored(options.cache), options)
        write_lines(list(_json(entries, options.key) if options.format == "json" else _triton(entries, options.key)))
    return 0


def _entries(stored: Stored, options: argparse.Namespace) -> list[Entry]:
    """Those of one op on one device, with the pinned tactics as their picks."""
    ops = chosen_ops([] if options.op is None else [options.op], ops_in(stored), options.cache)
    if len(ops) > 1:
        raise UsageError(f"which op? Give --op with one of: {listing(sorted(ops))}")
    entries = [as_served(entry, stored) for entry in stored.entries if entry.key.op in ops]
    if not entries:
        raise UsageError(f"{options.cache} has no entries{''.join(f' for {op}, only pins' for op in ops)}")
    if not (entries := [entry for entry in entries if entry.pin or not entry.evidence.no_pick]):
        raise UsageError("the op has no picks yet, as the budget ran out before any candidate had worked")
    by_device = _grouped(entries, lambda entry: rows.environment_text(entry.environment))
    return by_device[_one_of(list(by_device), options.device, "device")]


def _grouped(entries: Sequence[Entry], name_of: Callable[[Entry], str]) -> dict[str, list[Entry]]:
    groups = defaultdict(list)
    for entry in sorted(entries, key=rows.row_order):
        groups[name_of(entry)].append(entry)
    return groups


def _matching(names: list[str], typed: str | None, noun: str) -> list[str]:
    def plain(text: str) -> str:
        return one_line(text).lower()

    exact = [name for name in names if one_line(name) == typed]
    if matches := exact or [name for name in names if plain(typed or "") in plain(name)]:
        return matches
    raise UsageError(f"the op has no {noun} {typed!r}. It has {listing(names)}")


def _one_of(names: list[str], typed: str | None, noun: str) -> str:
    if len(matches := _matching(names, typed, noun)) > 1:
        raise UsageError(f"which {noun}? Give --{noun} with a part of one of: {listing(matches)}")
    return matches[0]


def _keys(entries: list[Entry]) -> dict[str, Family]:
    """The sets of buckets that differ only in their size. A name has the runners only where it needs them."""
    keys = {}
    several_runners = len({entry.key.runners for entry in entries}) > 1
    owners = _grouped(entries, lambda entry: "" if entry.rank is None else f"rank {entry.rank}")
    for owner, owned in owners.items():
        for family in families_of([read_result(_with_keyed_sizes(entry)) for entry in owned]):
            entry = family.results[0].entry
            group = "" if entry.group_size is None else f"group of {entry.group_size}"
            runners = f"for {' and '.join(entry.key.runners)}" if several_runners else ""
            shapes, options = family.shapes.replace("\u00d7", "x"), entry.key.options
            if _is_triton(entry):
                shapes, options = "", options.format(*shapes.split(", "))
            parts = shapes, entry.key.inputs, options, owner, group, runners
            keys[" ".join(filter(None, parts))] = family
    return keys


def _is_triton(entry: Entry) -> bool:
    return entry.key.op.startswith("triton::")


def _with_keyed_sizes(entry: Entry) -> Entry:
    """A Triton kernel has no shapes. The numbers in its key take their place, and leave `{}` behind."""
    if not _is_triton(entry):
        return entry
    text = entry.key.options.replace("{", "{{").replace("}", "}}")
    shapes = tuple((int(size),) for size in _KEYED_SIZE.findall(text))
    return entry._replace(key=entry.key._replace(shapes=shapes, options=_KEYED_SIZE.sub("{}", text)))


def _json(entries: list[Entry], typed_key: str | None) -> Iterator[str]:
    keys = _keys(entries)
    family = keys[_one_of(list(keys), typed_key, "key")]
    served = [result.entry for result in family.results]
    if len(runners := {name_among(entry.runner, entry.key.runners) for entry in served}) > 1:
        raise UsageError(
            f"a table of tactics can't say which runner each is for: the picks use {listing(sorted(runners))}"
        )
    sizes = list(map(str, family.sizes)) or [str(_only_size(served[0]))]
    yield "{"
    for size, entry in zip(sizes, served, strict=True):
        yield f'  "{size}": {json.dumps(_plain(_tactic(entry, entry.tactic)))}{"" if entry is served[-1] else ","}'
    yield "}"
    _note_doubts(served, sizes)


def _only_size(entry: Entry) -> int | str:
    """With no other bucket to compare, the dynamic size is the one that lies in the range that was tuned."""
    sizes = [size for shape in entry.key.shapes for size in shape]
    match entry.evidence.sizes:
        case [(least, greatest)]:
            return next(
                (size for size in (greatest, least, *sizes) if size in sizes and least <= size <= greatest), "*"
            )
    return "*"


def _triton(entries: list[Entry], typed_key: str | None) -> Iterator[str]:
    """Triton chooses among the configurations for each key itself, so one list serves all keys."""
    keys = _keys(entries)
    served = [result.entry for name in _matching(list(keys), typed_key, "key") for result in keys[name].results]
    configs = _cover(served)
    _note_doubts(served, list(map(_bucket_text, served)))
    yield from ("[", *(f"    {config}," for config in configs), "]")


def _cover(entries: list[Entry]) -> list[str]:
    """Few picks, among which each bucket has one that is about as fast as its own. The most useful comes first."""
    picks = {_identity(entry, entry.tactic): _config(entry) for entry in entries}
    covered: dict[str, set[int]] = {pick: set() for pick in picks}
    for number, entry in enumerate(entries):
        limit_us = 0 if entry.pin else _CLOSE * (entry.evidence.time_us or 0)
        close = [trial.tactic for trial in entry.evidence.finalists if (trial.time_us or math.inf) <= limit_us]
        for tactic in entry.tactic, *close:
            covered.get(_identity(entry, tactic), set()).add(number)
    left, chosen = set(range(len(entries))), []
    while left:
        chosen.append(max(covered, key=lambda pick: len(covered[pick] & left)))
        left -= covered[chosen[-1]]
    return list(dict.fromkeys(picks[pick] for pick in chosen))


def _identity(entry: Entry, tactic: Any) -> str:
    return tactic_text(_tactic(entry, tactic))


def _config(entry: Entry) -> str:
    match tactic := _tactic(entry, entry.tactic):
        case {"dict": dict(items)} | {"fields": dict(items)} if tactic != rows.OWN_MINUS_ONE:
            pass
        case _:
            pick = rows.tactic_label(entry, entry.tactic)
            raise UsageError(f"the pick for {_bucket_text(entry)} is {pick}, but a triton.Config needs named values")
    # "#" tells apart configurations that differ only in their hooks.
    values = {name: _literal(value) for name, value in items.items() if name != "#"}
    options = [f"{name}={values.pop(name)}" for name in _CONFIG_OPTIONS if name in values]
    constants = ", ".join(f"{json.dumps(name)}: {value}" for name, value in values.items())
    return f"triton.Config({', '.join([f'{{{constants}}}', *options])})"


def _literal(encoded: Any) -> str:
    """Python source that runs nothing, whatever the file holds."""
    match encoded:
        case {"tuple": items}:
            return f"({', '.join(map(_literal, items))}{',' if len(items) == 1 else ''})"
    return ascii(_plain(encoded))


def _tactic(entry: Entry, tactic: Any) -> Any:
    """With a tunable function's default in place of the -1 that stands for it."""
    return next(iter(entry.evidence.named_default), tactic) if tactic == -1 else tactic


def _plain(encoded: Any) -> Any:
    """Without the tags that keep a tactic's types in the cache."""
    match encoded:
        case rows.OWN_MINUS_ONE:
            return -1
        case list(items) | {"tuple": items}:
            return list(map(_plain, items))
        case {"dict": dict(items)} | {"fields": dict(items)}:
            return {name: _plain(item) for name, item in items.items()}
        case {"float": text} if math.isfinite(float(text)):
            return float(text)
        case {"int": text} if len(text) < 1000:
            return int(text, 16)
        case {"member": member}:
            return member
        case dict():
            raise UsageError(f"a pick holds {describe_tactic(encoded)}, which has no plain form")
    return encoded


def _bucket_text(entry: Entry) -> str:
    if _is_triton(entry):
        return entry.key.options.format(*(size for (size,) in entry.key.shapes))
    return rows.bucket_text(entry)


def _note_doubts(entries: list[Entry], names: list[str]) -> None:
    """The output has no place for what `show` notes."""
    measured = [(name, entry) for name, entry in zip(names, entries, strict=True) if not entry.pin]
    for state, doubted in (
        ("unfinished", [name for name, entry in measured if not entry.complete]),
        ("unverified", [name for name, entry in measured if entry.evidence.verified is False]),
    ):
        if doubted:
            say(one_line(f"{state}: the picks for {listing(doubted)}"))
