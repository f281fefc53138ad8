"""The "trials" of an entry's evidence: what a search has tried in that bucket, as a compact table."""

import base64
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from disttune.cache.tactics import is_encoded_tactic, tactic_text

MAX_ROWS = 512
_WHOLE = ""  # the name of the column for tactics that aren't dicts
_ABSENT, _FAILED = "-", "x"


class Row(NamedTuple):
    number: int  # its place among the search's candidates, from 0, which is the same in all the buckets
    runner: str
    tactic: Any  # as `encode_tactic` gives it
    time_us: float  # infinite for a failure


class Trials(NamedTuple):
    rows: Sequence[Row] = ()  # by number
    total: int = 0  # the distinct candidates of the search, in all its buckets, with those that have no row
    listing: str = ""  # the digest of the list that `done` is about
    done: Sequence[bool] = ()  # for each listed candidate, in sorted order, whether it has been tried


def pack(trials: Trials, limit: int = MAX_ROWS) -> dict[str, Any]:
    """Beyond `limit` rows, half are the fastest, and the others are spread evenly over the search."""
    by_time = sorted(trials.rows, key=lambda row: row.time_us)
    rest, room = sorted(by_time[limit // 2 :]), limit - limit // 2
    spread = rest if len(rest) <= room else [rest[n * len(rest) // room] for n in range(room)]
    rows = sorted([*by_time[: limit // 2], *spread])
    runners = list(dict.fromkeys(row.runner for row in rows))
    cells = [_cells(row.tactic) for row in rows]
    columns: dict[str, dict[str, tuple[int, Any]]] = {name: {} for own in cells for name in own}

    def position(name: str, value: Any) -> int:
        return columns[name].setdefault(tactic_text(value), (len(columns[name]), value))[0]

    lines = []
    for row, own in zip(rows, cells, strict=True):
        positions = (position(name, own[name]) if name in own else _ABSENT for name in columns)
        time_us = _FAILED if row.time_us == math.inf else f"{row.time_us:.5g}"
        lines.append(" ".join(map(str, (row.number, time_us, runners.index(row.runner), *positions))))
    packed = {
        "total": trials.total,
        "runners": runners,
        "names": list(columns),
        "values": [[value for _, value in column.values()] for column in columns.values()],
        "rows": ";".join(lines),
    }
    if any(trials.done):
        bits = "".join("01"[is_done] for is_done in trials.done)
        data = int(bits[::-1], 2).to_bytes((len(bits) + 7) // 8, "little")
        packed |= {"listing": trials.listing, "done": base64.b64encode(data).decode()}
    return packed


def unpack(packed: Any) -> Trials:
    """A table that makes no sense reads as an empty one. `done` may have spare places at its end."""
    try:
        runners, total, listing = packed["runners"], packed["total"], packed.get("listing", "")
        columns = dict(zip(packed["names"], packed["values"], strict=True))
        rows = sorted((_row(line, runners, columns) for line in packed["rows"].split(";") if line), key=lambda r: r[0])
        done = [bool(byte >> bit & 1) for byte in base64.b64decode(packed.get("done", "")) for bit in range(8)]
        return Trials(rows, max(int(total), len(rows)), str(listing), done)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return Trials()


def _cells(tactic: Any) -> dict[str, Any]:
    items = tactic.get("dict") if type(tactic) is dict else None
    return items if type(items) is dict and items and _WHOLE not in items else {_WHOLE: tactic}


def _row(line: str, runners: list[Any], columns: dict[Any, Any]) -> Row:
    number, time_us, runner, *positions = line.split()
    pairs = zip(columns, positions, strict=True)
    cells = {name: columns[name][int(position)] for name, position in pairs if position != _ABSENT}
    tactic = cells.get(_WHOLE, {"dict": cells})
    row = Row(int(number), runners[int(runner)], tactic, math.inf if time_us == _FAILED else float(time_us))
    is_named = isinstance(row.runner, str) and all(isinstance(name, str) for name in cells)
    if not (is_named and row.number >= 0 and row.time_us >= 0 and is_encoded_tactic(tactic)):
        raise ValueError(line)
    return row
