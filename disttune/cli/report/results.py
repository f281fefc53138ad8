"""An entry with its evidence, checked. A file can hold anything there, and what makes no sense is None here."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from disttune.cache import Entry
from disttune.cache.pins import name_among
from disttune.cli.rows import gain, pick_text, positive


class Finalist(NamedTuple):
    name: str
    is_default: bool
    time_us: float | None
    margin_us: float | None
    samples: int | None
    rank_us: dict[int, float]


class Failure(NamedTuple):
    candidate: str
    rank: int | None  # the first that reported it
    kind: str
    message: str

    @property
    def is_rejection(self) -> bool:
        return self.kind == "VerificationError"


class Result(NamedTuple):
    entry: Entry
    finalists: list[Finalist]  # the pick is always there, and first
    failures: list[Failure]
    gain: float | None  # the default's time over the pick's
    tuning_s: float | None
    unreadable: int  # finalists and failures that aren't objects

    @property
    def pick(self) -> Finalist:
        return self.finalists[0]

    @property
    def is_unfinished(self) -> bool:
        return not self.entry.complete and not self.entry.pin

    @property
    def is_unverified(self) -> bool:
        return self.entry.evidence.get("verified") is False and not self.entry.pin


def read_result(entry: Entry) -> Result:
    """Under a pin, the pick is the pinned tactic, which has a time only if it was a finalist."""
    listed, failed = _items(entry.evidence.get("finalists")), _items(entry.evidence.get("failures"))
    records = [item for item in listed if type(item) is dict]
    failures = [_failure(entry, item) for item in failed if type(item) is dict]
    unreadable = len(listed) + len(failed) - len(records) - len(failures)

    tactic = -1 if entry.tactic in entry.named_default else entry.tactic
    runner = name_among(entry.runner, entry.key.runners)
    is_pick = (r.get("tactic", ...) == tactic and r.get("runner") in (runner, entry.runner) for r in records)
    place = next((place for place, found in enumerate(is_pick) if found), None)
    pick = entry.evidence | {"runner": runner, "tactic": tactic} if place is None else records.pop(place)
    finalists = [_finalist(entry, record) for record in (pick, *records)]
    return Result(entry, finalists, failures, gain(entry), _number(entry.evidence.get("tuning_s")), unreadable)


def searches(results: Iterable[Result]) -> list[Result]:
    """One result for each search. Ranks that differ in shape or device get an entry each, with the same evidence."""
    return list({_search(result.entry): result for result in results}.values())


def _search(entry: Entry) -> object:
    return (entry.key.op, entry.tuning_id) if entry.parts > 1 else entry.storage_key


def whole_number(value: Any) -> int | None:
    return int(value) if type(value) in (int, float) and 0 <= value < 1e15 and value == int(value) else None


def _number(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < 1e18 else None


def _items(value: Any) -> list[Any]:
    return value if type(value) is list else [value] if value else []


def _name(entry: Entry, item: dict[str, Any]) -> str:
    if "tactic" not in item:
        return "unknown"
    return pick_text(entry._replace(runner=str(item.get("runner")), tactic=item["tactic"], pin=None))


def _finalist(entry: Entry, item: dict[str, Any]) -> Finalist:
    by_rank = item.get("rank_us")
    rank_us = {
        int(rank): time_us
        for rank, value in (by_rank.items() if type(by_rank) is dict else ())
        if rank.isdecimal() and len(rank) < 10 and (time_us := positive(value))
    }
    figures = positive(item.get("time_us")), _number(item.get("margin_us")), whole_number(item.get("samples"))
    return Finalist(_name(entry, item), item.get("tactic") == -1, *figures, rank_us)


def _failure(entry: Entry, item: dict[str, Any]) -> Failure:
    kind, message = str(item.get("kind") or "unknown"), str(item.get("message") or "")
    return Failure(_name(entry, item), whole_number(item.get("rank")), kind, message)
