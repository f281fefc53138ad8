"""An op's buckets, in families that differ in one size: each family is one plot."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from disttune.cache import Entry
from disttune.cli.report.results import Result

_SMALL = 16  # ladders of buckets start at or below this, and few fixed widths do
_SIZES_TO_LINK = 3  # with fewer, any two dimensions that vary would seem to follow each other

Column = tuple[int, ...]  # one dimension's size in each entry


class Family(NamedTuple):
    shapes: str  # with `n` for the size that varies, and `*` for those that follow from others
    results: list[Result]  # by rising size
    sizes: list[int]  # `n` for each result; empty if there is only one bucket


def families_of(results: Sequence[Result]) -> list[Family]:
    alike = defaultdict(list)
    for result in results:
        alike[_all_but_sizes(result.entry)].append(result)
    return [family for _, group in sorted(alike.items()) for family in _split(group)]


def _all_but_sizes(entry: Entry) -> tuple[object, ...]:
    key, dimensions = entry.key, tuple(map(len, entry.key.shapes))
    is_own = entry.rank is not None
    return entry.environment, key.runners, key.inputs, key.options, dimensions, entry.group_size or 0, is_own


def _split(results: list[Result]) -> list[Family]:
    rows = [tuple(size for shape in result.entry.key.shapes for size in shape) for result in results]
    columns: list[Column] = list(zip(*rows, strict=True))
    axis = _axis(columns, {size for result in results for size in result.entry.round_up_to})
    marks = {} if axis is None else _marks(columns, axis)
    members = defaultdict(list)
    for row, result in zip(rows, results, strict=True):
        fixed = tuple(size for dim, size in enumerate(row) if dim not in marks)
        members[fixed].append((0 if axis is None else row[axis], result))
    return [_family(members[fixed], marks) for fixed in sorted(members)]


def _axis(columns: list[Column], buckets: set[int]) -> int | None:
    """A cache doesn't say which dimensions are dynamic. Take the one that looks most so and gives the fewest plots."""

    def unfitness(axis: int) -> tuple[bool, int]:
        marks, sizes = _marks(columns, axis), set(columns[axis])
        others = [column for dim, column in enumerate(columns) if dim not in marks]
        return min(sizes) > _SMALL and not sizes <= buckets, len(set(zip(*others, strict=True)))

    varying: dict[Column, int] = {}
    for dim, column in enumerate(columns):
        if 0 <= min(column) < max(column):
            varying.setdefault(column, dim)
    return min(varying.values(), key=unfitness, default=None)


def _marks(columns: list[Column], axis: int) -> dict[int, str]:
    """The dimensions that move with `axis`."""
    sizes, marks = len(set(columns[axis])), {}
    for dim, column in enumerate(columns):
        if column == columns[axis]:
            marks[dim] = "n"
        elif _SIZES_TO_LINK <= sizes == len(set(column)) == len(set(zip(column, columns[axis], strict=True))):
            marks[dim] = "*"
    return marks


def _family(members: list[tuple[int, Result]], marks: dict[int, str]) -> Family:
    members.sort(key=lambda member: (member[0], member[1].entry.rank or 0))
    sizes, results = [size for size, _ in members], [result for _, result in members]
    if sizes[0] == sizes[-1]:
        sizes, marks = [], {}
    texts, first = [], 0
    for shape in filter(None, results[0].entry.key.shapes):
        dims = enumerate(shape, first)
        texts.append("\u00d7".join(marks.get(dim) or ("*" if size < 0 else str(size)) for dim, size in dims))
        first += len(shape)
    return Family(", ".join(texts), results, sizes)
