"""The results that a proposer has been told, and what follows from them without a model."""

import math
import statistics
from collections.abc import Hashable, Iterable

import numpy as np

from disttune.search.grid import Code
from disttune.search.stats import Floats

_ZERO_US = 1e-12  # stands in for a latency of zero, which has no logarithm
_NEVER = 1e3  # above the logarithm of any float
_PROGRESS = 0.005  # a smaller gain, in the mean over the buckets, may be noise
_LEADERS = 16  # the last of them scores 1/e
_NARROWEST = 0.05  # but only if it is this far behind, in log time, or the scores would mostly tell of noise
_FAILURE = -0.1  # the score of one; the slowest point gets about 0


class History:
    def __init__(self) -> None:
        self.points: list[Code] = []  # in the order of their first results
        self.buckets: dict[Hashable, int] = {}  # with the row of each
        self._columns: dict[Code, int] = {}
        self._samples: dict[tuple[int, int], list[float]] = {}
        self._table = np.full((0, 64), np.nan)  # it always has a spare column

    def __contains__(self, point: Code) -> bool:
        return point in self._columns

    @property
    def _log_times(self) -> Floats:
        """By bucket and point. NaN where there is no result, and infinite for a failure."""
        return self._table[:, : len(self.points)]

    def add(self, point: Code, bucket: Hashable, outcome: float | BaseException) -> None:
        """As in a race, a failure is final, and of two samples the faster counts."""
        if point not in self._columns:
            self._columns[point] = len(self.points)
            self.points.append(point)
        cell = self.buckets.setdefault(bucket, len(self.buckets)), self._columns[point]
        rows, columns = self._table.shape
        if len(self.buckets) > rows or len(self.points) == columns:
            growth = (0, len(self.buckets) - rows), (0, max(2 * len(self.points) - columns, 0))
            self._table = np.pad(self._table, growth, constant_values=np.nan)
        samples = self._samples.setdefault(cell, [])
        samples.append(math.inf if isinstance(outcome, BaseException) else math.log(max(outcome, _ZERO_US)))
        self._table[cell] = math.inf if math.inf in samples else statistics.median_low(samples)

    def ranking(self, bucket: Hashable, count: int | None = None) -> list[Code]:
        times = self._times_in(bucket)
        return [self.points[n] for n in np.argsort(times, kind="stable")[: np.isfinite(times).sum()][:count]]

    def scores(self, points: Iterable[Code]) -> Floats:
        """By bucket and point: 1 for a bucket's best, falling towards 0, and NaN where there is no result.

        Scores tell the leaders apart, and level off behind them. On a GPU the best point often lies next to one that
        spills registers or doesn't fit, and how bad that one is should not count against it.
        """
        times = self._table[:, [self._columns.get(point, -1) for point in points]]
        best = self._log_times.min(axis=1, initial=_NEVER, where=np.isfinite(self._log_times))
        return np.where(np.isinf(times), _FAILURE, np.exp((best[:, None] - times) / self.spreads()[:, None]))

    def spreads(self) -> Floats:
        """For each bucket, how far its leaders lie apart, in log time."""
        spreads = np.full(len(self.buckets), _NARROWEST)
        for row, times in enumerate(self._log_times):
            if len(ran := np.sort(times[np.isfinite(times)])):
                spreads[row] = max(ran[min(_LEADERS, len(ran) // 2)] - ran[0], _NARROWEST)
        return spreads

    def last_progress(self) -> int | None:
        """After how many trials the best times were as good as they are now. None if nothing has succeeded."""
        times = self._log_times[np.isfinite(self._log_times).any(axis=1)]
        if not len(times):
            return None
        best = np.minimum.accumulate(np.where(np.isnan(times), np.inf, times), axis=1)
        return int(np.argmax((best - best[:, -1:]).mean(axis=0) <= _PROGRESS)) + 1

    def _times_in(self, bucket: Hashable) -> Floats:
        return self._log_times[self.buckets[bucket]] if bucket in self.buckets else np.full(len(self.points), np.nan)
