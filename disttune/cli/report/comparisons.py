"""How the ranks compare in one bucket."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from disttune.cache import StorageKey
from disttune.cli.report.results import Finalist, Result

_LEAST_GAP = 0.10
_MARGINS_IN_A_GAP = 2  # both times are uncertain
_LEAST_SAMPLES = 3  # the fewest whose median survives an outlier


class Spread(NamedTuple):
    """One candidate on several ranks."""

    rank_us: dict[int, float]
    typical_us: float
    slow: frozenset[int]  # the ranks that took longer than noise explains
    is_firm: bool  # whether it had enough samples to tell


class Comparison(NamedTuple):
    result: Result  # one of the bucket's
    ratios: dict[int, float]  # each rank's time over the typical one: the median of the finalists
    slow: frozenset[int]  # the ranks that were slow with most finalists
    caveat: str  # why a slow rank would mean nothing here, if so


def spread_of(finalist: Finalist) -> Spread | None:
    return _spread(finalist.rank_us, [finalist])


def compare_ranks(results: Iterable[Result]) -> dict[StorageKey, Comparison]:
    """For each entry whose bucket was timed on several ranks. Entries that ranks tuned on their own share one."""
    found: dict[StorageKey, Comparison | None] = {}
    own = defaultdict(list)
    for result in results:
        entry = result.entry
        if entry.rank is None:
            found[entry.storage_key] = _compare(result, map(spread_of, result.finalists))
        else:
            own[entry.key, entry.environment, entry.group_size, entry.runner_versions].append(result)
    for bucket in own.values():
        found |= dict.fromkeys(
            (result.entry.storage_key for result in bucket), _compare(bucket[0], _own_spreads(bucket))
        )
    return {storage_key: comparison for storage_key, comparison in found.items() if comparison is not None}


def _own_spreads(bucket: Sequence[Result]) -> list[Spread | None]:
    """By the candidates that every rank kept as finalists, or else by each rank's best."""
    by_name: dict[str, dict[int, Finalist]] = defaultdict(dict)
    picks = {}
    for result in bucket:
        rank = result.entry.rank or 0
        picks[rank] = result.pick
        for finalist in result.finalists:
            by_name[finalist.name][rank] = finalist
    common = [timed for timed in by_name.values() if len(timed) == len(bucket)]
    return [
        _spread({rank: f.time_us for rank, f in timed.items() if f.time_us}, timed.values())
        for timed in common or [picks]
    ]


def _spread(rank_us: dict[int, float], sources: Iterable[Finalist]) -> Spread | None:
    if len(rank_us) < 2:
        return None
    noise, is_firm = 0.0, True
    for source in sources:
        if source.margin_us and source.time_us:
            noise = max(noise, source.margin_us / source.time_us)
        is_firm &= source.samples is None or source.samples >= _LEAST_SAMPLES
    # The lower median, so that of two ranks the faster is typical, and up to half can be slow.
    typical_us = statistics.median_low(rank_us.values())
    bar_us = typical_us * (1 + max(_LEAST_GAP, _MARGINS_IN_A_GAP * noise))
    slow = frozenset(rank for rank, time_us in rank_us.items() if is_firm and time_us > bar_us)
    return Spread(rank_us, typical_us, slow, is_firm)


def _compare(result: Result, spreads: Iterable[Spread | None]) -> Comparison | None:
    timed = [spread for spread in spreads if spread is not None]
    if not timed:
        return None
    firm = [spread for spread in timed if spread.is_firm]
    ratios, votes = defaultdict(list), defaultdict[int, int](int)
    for spread in firm or timed:
        for rank, time_us in spread.rank_us.items():
            ratios[rank].append(time_us / spread.typical_us)
        for rank in spread.slow:
            votes[rank] += 1
    caveat = _caveat(result) or ("" if firm else "it has too few samples")
    slow = frozenset(rank for rank, times in votes.items() if not caveat and 2 * times > len(ratios[rank]))
    return Comparison(result, {rank: statistics.median(ratios[rank]) for rank in sorted(ratios)}, slow, caveat)


def _caveat(result: Result) -> str:
    if result.entry.parts > 1:
        return "its ranks had different shapes or devices"
    return "in a collective op the ranks wait for each other" if result.entry.group_size else ""
