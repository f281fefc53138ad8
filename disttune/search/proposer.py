"""What to try next: the interface between a search and whatever compiles and times its candidates."""

import abc
import math
from collections import deque
from collections.abc import Hashable, Iterable
from numbers import Integral
from typing import Any

from disttune.search.engine import parse_outcome
from disttune.search.grid import Code, Grid, ListGrid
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
        self._queue = deque([self._grid.default])

    @property
    def trials(self) -> int:
        """How many distinct candidates have been handed out or told of."""
        return len(self._taken)

    @property
    def pending(self) -> list[Any]:
        """The candidates that have been handed out, and have no result yet."""
        return [self._grid.candidate(code) for code in self._taken if code not in self._history]

    def ask(self, count: int = 1) -> list[Any]:
        """Up to `count` new candidates. The search is over when there are none, and none are `pending` either."""
        check_int(count, "count", 0)
        codes: list[Code] = []
        while len(codes) < count and self.trials < self._max_trials:
            if (code := self._queue.popleft() if self._queue else self._choose()) is None:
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

    def suggest(self, candidates: Iterable[Any]) -> None:
        """Hand these out first, after the default. Those that aren't in the space, or were tried, are passed over."""
        self._queue.extend(code for code in map(self._grid.code_of, candidates) if code is not None)

    def give_back(self, candidate: Any) -> None:
        """A `pending` candidate won't be tried after all, so it doesn't count, and is the next to be handed out."""
        code = self._grid.code_of(candidate)
        if code is not None and code in self._taken and code not in self._history:
            del self._taken[code]
            self._queue.appendleft(code)

    def ranking(self, bucket: Hashable = None) -> list[Any]:
        """The candidates that have succeeded in `bucket`, by rising median. Only a race can order the first few."""
        return [self._grid.candidate(code) for code in self._history.ranking(bucket)]

    def missing(self, bucket: Hashable) -> list[Any]:
        """The candidates that have succeeded elsewhere but have no result in `bucket`, the most promising first."""
        codes = self._history.missing(bucket)
        return [self._grid.candidate(code) for code in self._by_promise(codes, bucket)]

    def _take(self, code: Code) -> None:
        self._taken[code] = None

    @abc.abstractmethod
    def _choose(self) -> Code | None: ...

    def _by_promise(self, codes: list[Code], bucket: Hashable) -> list[Code]:
        return codes


class ListProposer(Proposer):
    """Goes through a list in order."""

    def __init__(self, candidates: Iterable[Any], *, max_trials: int | None = None) -> None:
        grid = ListGrid(list(candidates))
        super().__init__(grid, max_trials)
        self._rest = iter(grid.candidates)

    def _choose(self) -> Code | None:
        return next(self._rest, None)


def check_int(value: Any, name: str, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an int of at least {least}, got {value!r}")
