"""What to try next: the interface between a search and whatever compiles and times its candidates."""

import abc
import math
from collections.abc import Hashable
from numbers import Integral
from typing import Any

from disttune.search.engine import parse_outcome
from disttune.search.grid import Code, Grid
from disttune.search.history import History


class Proposer(abc.ABC):
    """Hands out each candidate once, and takes in results. The default, or a list's first, comes first.

    Results may come late, in any order, for some buckets only, or never. The same calls always get the same answers.
    `max_trials` limits the distinct candidates that are handed out or told of. Equal candidates count as one.
    """

    def __init__(self, grid: Grid, max_trials: int | None) -> None:
        if max_trials is not None:
            check_int(max_trials, "max_trials", 1)
        self._grid, self._max_trials = grid, max_trials or math.inf
        self._history = History()
        self._taken: dict[Code, None] = {}  # handed out or told of

    @property
    def trials(self) -> int:
        """How many distinct candidates have been handed out or told of."""
        return len(self._taken)

    def ask(self, count: int = 1) -> list[Any]:
        """Up to `count` new candidates. The search is over when there are none, and all results are in."""
        check_int(count, "count", 0)
        codes: list[Code] = []
        while len(codes) < count and self.trials < self._max_trials:
            if (code := self._choose() if self._grid.default in self._taken else self._grid.default) is None:
                break
            if code not in self._taken:
                self._take(code)
                codes.append(code)
        return [self._grid.candidate(code) for code in codes]

    def tell(self, candidate: Any, outcome: float | BaseException, bucket: Hashable = None) -> bool:
        """Take in one sample: a latency in µs, or a failure, which is final for that bucket.

        The candidate needn't have been handed out: a search goes on from the trials of an earlier one by being told
        them. Returns False, and does nothing, if it isn't in the space.
        """
        outcome = parse_outcome(outcome)
        if (code := self._grid.code_of(candidate)) is None:
            return False
        self._take(code)
        self._history.add(code, bucket, outcome)
        return True

    def _take(self, code: Code) -> None:
        self._taken[code] = None

    @abc.abstractmethod
    def _choose(self) -> Code | None: ...


def check_int(value: Any, name: str, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an int of at least {least}, got {value!r}")
