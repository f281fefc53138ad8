"""What the samples so far say about each candidate, and about the noise.

Comparisons are made on the logarithms of latencies, so a gap of 0.05 means about 5%.
"""

import statistics

import numpy as np
from numpy.typing import NDArray

from disttune.search.result import Measurement

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

WIDE = 0.10
"""A median that may be off by more than this isn't described by a bell curve: there are outliers, or two modes."""

CLEAR_Z = 3.3
"""Standard errors in a clear gap. It is well above the usual 2, because a winner was picked partly for its luck."""

_ZERO_US = 1e-12  # stands in for a latency of zero, which has no logarithm
_UNSEEN_NOISE = 0.10  # assumed until some candidate has been sampled twice
_NOISE_LEADERS = 12  # only the leaders tell the noise, as it varies with the latency
_POOL_WEIGHT = 8  # the shared noise counts for this many of a candidate's own samples
_INTERVAL_Z = 2.8
_CLEAR_GAP = 0.015
_CLEAR_CHANCE = 0.05
_CONFIRMED = 3  # the fewest samples whose median survives an outlier
_BOUNDED = 16  # the fewest samples whose `low` and `high` can be relied on


class SampleStats:
    """Statistics of a fixed set of samples, as arrays indexed by candidate.

    Attributes:
        counts: The number of samples. Where it is zero, the other arrays mean nothing.
        order: The live candidates that have samples, by rising median.
        center, error: The log median, and its standard error. Of two samples the faster is taken.
        fastest: The log of the fastest sample.
        low, high: Bounds on the log median that hold for any distribution, given enough samples.
        noise: The standard deviation of one log sample, outliers aside.
    """

    def __init__(self, owners: Ints, latencies_us: Floats, live: Mask) -> None:
        size = len(live)
        self.counts: Ints = np.bincount(owners, minlength=size)
        by_owner = np.lexsort((latencies_us, owners))
        starts = np.cumsum(self.counts) - self.counts
        # The extra element gives candidates without samples something to index.
        sorted_us = np.append(latencies_us[by_owner], 0.0)
        logs = np.log(np.maximum(sorted_us, _ZERO_US))
        n = np.maximum(self.counts, 1)

        self._median_us = _medians(sorted_us, starts, n)
        self._mean_us = np.bincount(owners, latencies_us / n[owners], minlength=size)
        measured = np.flatnonzero(live & (self.counts > 0))
        self.order: Ints = measured[np.argsort(self._median_us[measured], kind="stable")]

        self.fastest: Floats = logs[starts]
        self._middle = np.log(np.maximum(self._median_us, _ZERO_US))
        self.center: Floats = np.where(n == 2, self.fastest, self._middle)
        trimmed = np.maximum((n - _INTERVAL_Z * np.sqrt(n)) / 2 + 0.5, 0).astype(np.int64)
        self.low: Floats = logs[starts + trimmed]
        self.high: Floats = logs[starts + n - 1 - trimmed]

        owner_of = owners[by_owner]
        delays = logs[:-1] - logs[starts + (n - 1) // 4][owner_of]
        self._delays = np.sort(delays[(live & (n > 1))[owner_of]])

        leaders = self.order[n[self.order] > 1][:_NOISE_LEADERS]
        self.noise = _shared_noise([latencies_us[owners == leader] for leader in leaders])
        deviations = np.abs(logs[:-1] - self._middle[owner_of])
        deviations = np.append(deviations[np.lexsort((deviations, owner_of))], 0.0)
        # A normal sigma, from the median deviation.
        own_noise = 1.4826 * _medians(deviations, starts, n) * n / (n - 0.8)
        own_weight = np.where(n > 4, n - 1, 0)
        variance = (_POOL_WEIGHT * self.noise**2 + own_weight * own_noise**2) / (_POOL_WEIGHT + own_weight)
        self.error: Floats = np.sqrt(variance * np.where(n > 2, np.pi / 2 / (n + 0.5), 1.0))

    @property
    def repeats(self) -> int:
        """The number of samples behind `share_delayed`."""
        return len(self._delays)

    def share_delayed(self, gap: Floats) -> Floats:
        """Return the share of samples that came out at least `gap` slower than their candidate's fast ones."""
        seen = self.repeats - np.searchsorted(self._delays, gap)
        # The count runs low, as a candidate whose samples were all delayed shows no delay.
        return (seen + (seen > 0)) / (self.repeats + 1)

    def may_be_much_faster(self, index: Ints | int) -> Mask:
        return self._middle[index] - self.low[index] > WIDE

    def may_be_much_slower(self, index: Ints | int) -> Mask:
        return self.high[index] - self._middle[index] > WIDE

    def clearly_faster(self, a: int, b: int) -> bool:
        gap = self.center[b] - self._middle[a]
        if gap <= max(_CLEAR_GAP, CLEAR_Z * np.hypot(self.error[a], self.error[b])):
            return False
        reach = self._middle[a] + 2 * self.noise
        if min(self.counts[a], self.counts[b]) >= _BOUNDED:  # the noise of one sample never shrinks, but bounds do
            reach = min(reach, self.high[a])
        if self.may_be_much_faster(b) and self.low[b] < reach + _CLEAR_GAP:
            return False
        all_delayed = self.share_delayed(self.fastest[b] - self._middle[a]) ** self.counts[b]
        return bool(self.counts[b] >= _CONFIRMED or all_delayed < _CLEAR_CHANCE)

    def ranking(self) -> list[int]:
        """Return `order`, but let no barely sampled candidate take first place on a lead that may be luck."""
        ranking: list[int] = self.order.tolist()
        confirmed = np.flatnonzero(self.counts[self.order] >= _CONFIRMED)
        if len(confirmed) and not self.clearly_faster(ranking[0], ranking[confirmed[0]]):
            ranking.insert(0, ranking.pop(confirmed[0]))
        return ranking

    def measurement(self, index: int, config: object) -> Measurement:
        median_us = float(self._median_us[index])
        return Measurement(
            config=config,
            mean_us=float(self._mean_us[index]),
            median_us=median_us,
            error_margin_us=median_us * min(1.96 * float(self.error[index]), 1.0),
            num_samples=int(self.counts[index]),
        )


def _medians(values: Floats, starts: Ints, counts: Ints) -> Floats:
    """Return the median of each sorted run of `values`."""
    return values[starts + (counts - 1) // 2] / 2 + values[starts + counts // 2] / 2


def _shared_noise(series_us: list[Floats]) -> float:
    """Estimate the noise from the steps between successive samples, which even a pair of samples has."""
    if not series_us:
        return _UNSEEN_NOISE
    steps = np.concatenate([np.diff(np.log(np.maximum(series, _ZERO_US))) for series in series_us])
    # Not `np.median`, whose first call imports `numpy.ma`.
    return float(statistics.median(np.abs(steps).tolist())) / 0.954  # the median step of a standard normal series
