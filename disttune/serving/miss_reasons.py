"""Why a call has no entry. This searches the whole table, so it runs only for a miss that is about to be shown."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from disttune.cache import Environment, Shapes
from disttune.cache.pins import class_of
from disttune.cache.text import layouts_in_words, one_line, shapes_text
from disttune.comm import name_ranks
from disttune.serving.call import LookupKey
from disttune.serving.table import EntryTable, lookup_key_of

NO_ENTRY = "it has no entry"  # stands in until `MissExplainer` is asked

_DTYPE = re.compile(r"\b(?:b?float\d\w*|u?int\d+|complex\d+|bool)\b")
_LAYOUT = re.compile(r" (order \d|sparse_|with gaps)")


class _Terms(NamedTuple):
    """All of a place but its op and its shapes."""

    runners: tuple[str, ...]
    inputs: str
    options: str
    environment: Environment
    group_size: int | None

    @classmethod
    def of(cls, lookup_key: LookupKey) -> "_Terms":
        key, environment, group_size = lookup_key
        return cls(key.runners, key.inputs, key.options, environment, group_size)


class MissExplainer:
    def __init__(self, table: EntryTable) -> None:
        self._table = table
        self._index: tuple[object, dict[str, dict[_Terms, set[Shapes]]]] = None, {}

    def explain(self, miss: str, lookup_keys: Sequence[LookupKey]) -> str:
        """`lookup_keys` are where the call looked: one for each way in which the op's sizes have been rounded."""
        return one_line(self._against_nearest(lookup_keys) if miss == NO_ENTRY and lookup_keys else miss)

    def _against_nearest(self, lookup_keys: Sequence[LookupKey]) -> str:
        op, wanted = lookup_keys[0][0].op, _Terms.of(lookup_keys[0])
        tuned = self._tuned().get(op)
        if not tuned and op in self._table.owners:
            return f"never tuned for this rank: only {name_ranks(self._table.owners[op])} tuned it, independently"
        if not tuned:
            return "never tuned: the cache has no entry for this op"

        def has_bucket(terms: _Terms) -> bool:
            return any(key.shapes in tuned[terms] for key, _, _ in lookup_keys)

        def distance(terms: _Terms) -> tuple[int, bool, bool, int]:
            count = sum(ours != theirs for ours, theirs in zip(wanted, terms, strict=True))
            is_elsewhere = terms.environment.device != wanted.environment.device
            # Where the call's own terms were tuned, only its size is new, whatever other terms have that size.
            return count, not has_bucket(terms), is_elsewhere, len(_words(terms) ^ _words(wanted))

        nearest = min(tuned, key=distance)
        reasons = list(_differences(wanted, nearest))
        if not has_bucket(nearest):
            reasons.append(_size_reason(lookup_keys[0][0].shapes, tuned[nearest]))
        return "; ".join(reasons) or "it wasn't tuned yet at the time of the call"

    def _tuned(self) -> dict[str, dict[_Terms, set[Shapes]]]:
        generation, tuned = self._index
        if generation is not self._table.generation:
            generation, tuned = self._table.generation, defaultdict(lambda: defaultdict(set))
            for entry in self._table.all():
                tuned[entry.key.op][_Terms.of(lookup_key_of(entry))].add(entry.key.shapes)
            self._index = generation, tuned
        return tuned


def _words(terms: _Terms) -> set[str]:
    return set(f"{terms.inputs} {terms.options}".split())


def differences(wanted: LookupKey, other: LookupKey, verb: str) -> list[str]:
    """In all but the shapes. `verb` says what was done with `other`."""
    return list(_differences(_Terms.of(wanted), _Terms.of(other), verb))


def _differences(wanted: _Terms, tuned: _Terms, verb: str = "tuned for") -> Iterator[str]:
    def told(what: str, theirs: object, ours: object) -> str:
        return f"{what}: {verb} {theirs or 'none'}, not {ours or 'none'}"

    if wanted.environment.device != tuned.environment.device:
        yield told("another device", tuned.environment.device, wanted.environment.device)
    elif wanted.environment != tuned.environment:
        yield told("another library version", tuned.environment.libraries, wanted.environment.libraries)
    if wanted.group_size != tuned.group_size:
        yield told("another group size", tuned.group_size, wanted.group_size)
    if wanted.runners != tuned.runners:
        if len(tuned.runners) == 1 and list(map(class_of, tuned.runners)) == ["Triton"]:  # its identity is a digest
            yield "changed candidates: the kernel's configurations, or the values that it closes over, have changed"
        else:
            yield told("changed candidates", " and ".join(tuned.runners), " and ".join(wanted.runners))
    for theirs, ours in (tuned.inputs, wanted.inputs), (tuned.options, wanted.options):
        if theirs != ours:
            yield told(
                _kind_of_change(theirs, ours), *(text and f"({layouts_in_words(text)})" for text in (theirs, ours))
            )


def _kind_of_change(theirs: str, ours: str) -> str:
    def layouts(text: str) -> list[str]:
        return [item.partition(" ")[2] for item in text.split(", ")]

    old, new = _DTYPE.findall(theirs), _DTYPE.findall(ours)
    # An optional tensor changes their number, and that is a flag.
    if old and new and (old != new if len(old) == len(new) else set(old) != set(new)):
        return "another dtype"
    if _LAYOUT.search(f"{theirs} {ours}") and layouts(theirs) != layouts(ours):
        return "other strides"
    return "never tuned for this Triton key" if ours.startswith("key='") else "other flags"


def _size_reason(bucket: Shapes, tuned: set[Shapes]) -> str:
    sizes = [size for shape in bucket for size in shape]

    def pairs(shapes: Shapes) -> list[tuple[int, int]]:
        theirs = (size for shape in shapes for size in shape)
        return [(ours, size) for ours, size in zip(sizes, theirs, strict=True) if ours != size]

    def gap(shapes: Shapes) -> tuple[int, float, Shapes]:
        ratios = [abs(math.log(max(ours, 1)) - math.log(max(size, 1))) for ours, size in pairs(shapes)]
        return len(ratios), sum(ratios), shapes

    alike = [shapes for shapes in tuned if list(map(len, shapes)) == list(map(len, bucket))]
    if not alike:
        return "never tuned for inputs with these numbers of dimensions"
    nearest = min(alike, key=gap)
    is_beyond = all(ours > size for ours, size in pairs(nearest)) and nearest == max(alike)
    return f"never tuned at this size: the {'largest' if is_beyond else 'nearest'} bucket is {shapes_text(nearest)}"
