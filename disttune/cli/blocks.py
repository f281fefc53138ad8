"""Picks as one block for each op, within a width. The op's line has what its buckets share, and a row has the rest."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from disttune.cache import Entry, Pin
from disttune.cache.text import one_line, shapes_text
from disttune.cli import rows
from disttune.cli.output import Heading, cells_of
from disttune.cli.terminal import wrapped

_INDENT = _GAP = "  "
_TYPICAL = "* over the median candidate, since the op has no default"
_KEY = re.compile(r"""key=['"](.*?)['"]?""")  # a Triton kernel's. The end of a long one is cut off
_COMMA = re.compile(r", (?![^(\[{]*[)\]}])")  # outside brackets


class Row(NamedTuple):
    item: Entry | Pin
    pick: str
    notes: Sequence[str] = ()
    time: str = ""
    gain: str = ""


def row_of(entry: Entry, notes: Sequence[str]) -> Row:
    time = rows.duration_text(entry.evidence.time_us)
    return Row(entry, rows.pick_text(entry, rows.tactic_words), notes, time, rows.gain_text(entry))


def lines_of(table: Iterable[Row], names: rows.BucketNames, width: int, title: str) -> Iterator[str]:
    """`table` is sorted by op. Times and gains stand in one column for all blocks, under the `title`'s line."""
    blocks = [(op, list(own)) for op, own in itertools.groupby(table, lambda row: rows.place_of(row.item)[0])]
    times, gains = ([getattr(row, name) for _, own in blocks for row in own] for name in ("time", "gain"))
    has_typical = any(gain.endswith("*") for gain in gains)
    time_width, gain_width = (max([4, *(len(text.rstrip("*")) for text in texts)]) for texts in (times, gains))

    def figures(time: str, gain: str) -> str:
        return f"{_GAP}{time:>{time_width}}{_GAP}{gain:>{gain_width + gain.endswith('*')}}" if any(times) else ""

    room = width - len(figures("", "")) - has_typical
    laid_out = [(own, *_block(op, own, names, width, room)) for op, own in blocks]
    starts = (line for _, heading, body in laid_out for line in (*heading, *(row[0] for row in body)))
    edge = min(max([len(title), *map(cells_of, starts)]), room)
    yield (title.ljust(edge) + figures("time", "gain")).rstrip()
    for own, heading, body in laid_out:
        yield from heading
        for row, (first, *others) in zip(own, body, strict=True):
            yield (first + " " * (edge - cells_of(first)) + figures(row.time, row.gain)).rstrip()
            yield from others
    if has_typical:
        yield from wrapped(_TYPICAL, width)


def split_names(items: Sequence[Entry | Pin], names: rows.BucketNames) -> tuple[str, list[str]]:
    """What the names of one op's buckets have in common, and what is left of each."""
    shared, own = [], [list[str]() for _ in items]
    parts = [_parts(item, names) for item in items]
    for section, separator in enumerate((", ", ", ", ", ", " ", " ")):
        phrases = [sections[section] for sections in parts]
        is_aligned = len(set(map(len, phrases))) == 1
        same = [len(set(column)) == 1 for column in zip(*phrases, strict=True)] if is_aligned else []
        shared.append(separator.join(itertools.compress(phrases[0], same)))
        for kept, each in zip(own, phrases, strict=True):
            kept.append(separator.join(p for p, is_same in itertools.zip_longest(each, same) if not is_same))
    labels = [" ".join(filter(None, kept)) for kept in own]
    full = list(map(names.of, items))
    if len(set(labels)) < len(set(full)):
        return "", full
    return " ".join(filter(None, shared)), labels


def _parts(item: Entry | Pin, names: rows.BucketNames) -> tuple[Sequence[str], ...]:
    """Its shapes, its other inputs, its options, and the arguments and the dtypes in a Triton kernel's key."""
    name, (op, bucket) = names.of(item), rows.place_of(item)
    if bucket is None:
        return (), (), (name,), (), ()
    shapes, options = shapes_text(bucket[0]), bucket[2]
    inputs = "" if name == "-" else name.removeprefix(shapes).removesuffix(options).strip()
    key = _KEY.fullmatch(options) if op.startswith("triton::") else None
    words = key[1].split(" ") if key else []
    named = max((place + 1 for place, word in enumerate(words) if "=" in word), default=0)
    return _phrases(shapes), _phrases(inputs), () if key else _phrases(options), words[:named], words[named:]


def _phrases(text: str) -> list[str]:
    return _COMMA.split(text) if text else []


def _block(
    op: str, own: list[Row], names: rows.BucketNames, width: int, room: int
) -> tuple[list[str], list[list[str]]]:
    shared, labels = split_names([row.item for row in own], names)
    uses = Counter(note for row in own for note in set(row.notes))
    for_all = [note for note in own[0].notes if uses[note] == len(own) > 1]
    about = one_line((f"for {shared} " if shared else "") + (f"({', '.join(for_all)})" if for_all else "")).rstrip()
    heading: list[str] = [Heading(line) for line in wrapped(one_line(op), width)]
    if cells_of(f"{heading[-1]} {about}") <= width:
        heading[-1] = Heading(f"{heading[-1]} {about}".rstrip())
    elif about:
        heading += wrapped(_INDENT + about, width, 3 * _INDENT)
    notes = [", ".join(note for note in row.notes if note not in for_all) for row in own]
    columns = [list(map(one_line, cells)) for cells in (labels, [row.pick for row in own], notes) if any(cells)]
    return heading, _side_by_side(columns, room - len(_INDENT))


def _side_by_side(columns: list[list[str]], room: int) -> list[list[str]]:
    """The lines of each row. The widest column gives way first, and its cells go on in further lines."""
    widths = [max(map(cells_of, cells)) for cells in columns]
    least = [max(cells_of(word) for cell in set(cells) for word in cell.split(" ")) for cells in columns]
    room -= len(_GAP) * (len(columns) - 1)
    while sum(widths) > max(room, sum(least)):
        widths[max(range(len(widths)), key=lambda place: widths[place] * (widths[place] > least[place]))] -= 1

    def line(cells: Sequence[str]) -> str:
        padded = (cell + " " * (width - cells_of(cell)) for cell, width in zip(cells, widths, strict=True))
        return (_INDENT + _GAP.join(padded)).rstrip()

    def lines(row: Sequence[str]) -> list[str]:
        cells = (wrapped(cell, width, "") for cell, width in zip(row, widths, strict=True))
        return list(map(line, itertools.zip_longest(*cells, fillvalue="")))

    return list(map(lines, zip(*columns, strict=True)))
