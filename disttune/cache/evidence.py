"""Why an entry's pick won: the typed view of its "evidence" object.

A file can hold anything there. A member that makes no sense reads as a missing one, and the object is saved as it
was read, with any keys that this release doesn't know. Each member is parsed at its first use, since serving reads
few of them and a cache can have 500,000 entries.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

from disttune.cache.tactics import is_encoded_tactic
from disttune.cache.trials import unpack

T = TypeVar("T")


@dataclass(frozen=True)
class _Object:
    data: dict[str, Any] = field(default_factory=dict)  # as it is in the file


class _Member(Generic[T]):
    """An attribute that `parse` makes of the object's member of the same name."""

    def __init__(self, parse: Callable[[Any], T]) -> None:
        self._parse = parse

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: _Object, owner: type) -> T:
        if instance is None:  # asked of the class, as by `help`
            return self
        value = vars(instance)[self._name] = self._parse(instance.data.get(self._name))
        return value


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and type(value) is not bool and 0 <= value < 1e18 else None


def _time(value: Any) -> float | None:
    """Large enough to divide by."""
    return number if (number := _number(value)) and number > 1e-9 else None


def _count(value: Any) -> int | None:
    return int(number) if (number := _number(value)) is not None and number.is_integer() else None


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _is_true(value: Any) -> bool:
    return value is True


def _list(value: Any) -> list[Any]:
    return value if type(value) is list else []


def _dict(value: Any) -> dict[str, Any]:
    return value if type(value) is dict else {}


def _times_by_rank(value: Any) -> dict[int, float]:
    times = {rank: _time(item) for rank, item in _dict(value).items() if rank.isdecimal() and len(rank) < 10}
    return {int(rank): time_us for rank, time_us in times.items() if time_us}


def _ranges(value: Any) -> list[tuple[int, int]] | None:
    ranges: list[Any] = [tuple(map(_count, _list(pair))) for pair in _list(value)]
    return ranges if type(value) is list and all(len(pair) == 2 and None not in pair for pair in ranges) else None


class _Timed(_Object):
    time_us = _Member(_time)  # the median
    margin_us = _Member(_number)
    samples = _Member(_count)


class Trial(_Timed):
    """One candidate of the search, with its times or its failure."""

    runner = _Member(_text)  # as `name_among` calls it
    tactic: _Member[Any] = _Member(lambda value: value)  # as `encode_tactic` gives it
    rank_us = _Member(_times_by_rank)
    rank = _Member(_count)  # the first that reported the failure
    kind = _Member(_text)  # the class of the error
    message = _Member(_text)

    @property
    def is_rejection(self) -> bool:
        """It ran, but its result differed from the default's."""
        return self.kind == "VerificationError"


def _trials(value: Any) -> list[Trial]:
    """The items that name a candidate. None is a tactic too."""
    items = map(_dict, _list(value))
    return [Trial(i) for i in items if isinstance(i.get("runner"), str) and is_encoded_tactic(i.get("tactic", ...))]


class TimerInfo(_Object):
    name = _Member(_text)
    cold_l2 = _Member(_is_true)


class Evidence(_Timed):
    """Its own times are the winner's."""

    default_us = _Member(_time)
    typical_us = _Member(_time)  # the median candidate's, where there is no default
    timer = _Member(lambda value: TimerInfo(_dict(value)))
    tuning_s = _Member(_number)
    ranks = _Member(lambda value: [rank for rank in map(_count, _list(value)) if rank is not None])
    listed = _Member(_count)  # how many candidates there were
    tried = _Member(_count)
    trials = _Member(unpack)  # of a guided search, or of one that the budget ended
    max_trials = _Member(_count)  # if that ended the search
    extends = _Member(_is_true)  # it is unfinished, but goes on from a search that a lower limit had ended
    no_pick = _Member(_is_true)  # no candidate has worked so far, and the entry only keeps the trials

    verified = _Member(lambda value: value if type(value) is bool else None)
    unverified_because = _Member(_text)
    kept_default = _Member(_is_true)  # because the check couldn't be made
    one_list = _Member(_is_true)  # the runners listed the same tactics for all sizes that were tried
    sizes = _Member(_ranges)  # the lowest and highest size tried, for each dynamic dimension

    finalists = _Member(_trials)
    failures = _Member(_trials)
    set_aside = _Member(_trials)  # leaders that lost to the default on fewer rows
    others = _Member(_trials)  # the remaining candidates, if the list was short

    @cached_property
    def named_default(self) -> tuple[Any, ...]:
        """The tactic that -1 stands for in a tunable function, or nothing. None is a tactic too."""
        default = self.data.get("default_tactic", ...)
        return (default,) if is_encoded_tactic(default) else ()

    @property
    def gain(self) -> float | None:
        """The default's time over the winner's."""
        return self.default_us / self.time_us if self.time_us and self.default_us else None

    @property
    def failure_kinds(self) -> list[str]:
        """Also of the failures that don't name their candidate."""
        return [Trial(item).kind for item in _list(self.data.get("failures")) if type(item) is dict]

    @property
    def unreadable(self) -> int:
        """How many finalists and failures were left out."""
        stored = [self.data.get(part) for part in ("finalists", "failures")]
        count = sum(len(items) if type(items) is list else bool(items) for items in stored)
        return count - len(self.finalists) - len(self.failures)

    def pinned(self, finalist: Trial | None) -> "Evidence":
        """For a pinned tactic in the winner's place. It has times only if it was a `finalist`."""
        figures = {name: finalist and finalist.data.get(name) for name in ("time_us", "margin_us", "samples")}
        return Evidence(self.data | figures | {"verified": False, "unverified_because": "it is pinned"})
