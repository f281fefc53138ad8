"""Which ranks are slow in more buckets than chance explains."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from disttune.cache import Environment
from disttune.cli.report.comparisons import Comparison

_FALSE_ALARM = 0.005  # over all ranks; and again over all ranks and ops
_LEAST_CHANCE = 0.01  # that noise makes a rank look slow in a bucket
_LEAST_SHARE = 0.25  # of all buckets: a throttled GPU keeps up in the small ones, where the launch takes the time
_LEAST_BUCKETS = 3


class RankSummary(NamedTuple):
    rank: int
    ratio: float  # the median, over its buckets, of its time over the typical rank's
    buckets: int
    slow_buckets: int


class Straggler(NamedTuple):
    rank: int
    ratio: float  # the median over the buckets in which it is slow
    buckets: int
    slow_buckets: int
    ops: tuple[str, ...]  # empty, unless it is slow only in these; the counts are then theirs


class DeviceRanks(NamedTuple):
    """The ranks on one kind of device. Rank 2 of another is another GPU."""

    environment: Environment
    buckets: int
    summaries: list[RankSummary]
    stragglers: list[Straggler]


def judge_ranks(comparisons: Iterable[Comparison]) -> list[DeviceRanks]:
    by_environment = defaultdict(list)
    for comparison in {comparison.result.entry.storage_key: comparison for comparison in comparisons}.values():
        if not comparison.caveat:
            by_environment[comparison.result.entry.environment].append(comparison)
    return [_on_device(environment, buckets) for environment, buckets in sorted(by_environment.items())]


def _on_device(environment: Environment, buckets: Sequence[Comparison]) -> DeviceRanks:
    by_rank = defaultdict(list)
    for bucket in buckets:
        for rank in bucket.ratios:
            by_rank[rank].append(bucket)
    summaries = [
        RankSummary(rank, statistics.median(b.ratios[rank] for b in own), len(own), sum(rank in b.slow for b in own))
        for rank, own in sorted(by_rank.items())
    ]
    # Ranks that are slow most of the time say nothing about the noise, and would hide each other.
    ordinary = {summary.rank: summary for summary in summaries if 2 * summary.slow_buckets <= summary.buckets}
    slow, seen = sum(s.slow_buckets for s in ordinary.values()), sum(s.buckets for s in ordinary.values())
    stragglers = []
    for summary in summaries:
        own = ordinary.get(summary.rank, RankSummary(summary.rank, 1.0, 0, 0))
        others_slow, others_seen = slow - own.slow_buckets, seen - own.buckets
        # A few buckets can't show that noise is rare, so the count is taken at the top of its range.
        chance = min(max(_LEAST_CHANCE, (others_slow + math.sqrt(others_slow) + 0.5) / (others_seen + 1)), 0.5)
        if summary.slow_buckets and (found := _straggler(summary, by_rank[summary.rank], chance, len(summaries))):
            stragglers.append(found)
    return DeviceRanks(environment, len(buckets), summaries, sorted(stragglers, key=lambda straggler: -straggler.ratio))


def _straggler(summary: RankSummary, buckets: Sequence[Comparison], chance: float, ranks: int) -> Straggler | None:
    rank = summary.rank
    seen = Counter(bucket.result.entry.key.op for bucket in buckets)
    slow = Counter(bucket.result.entry.key.op for bucket in buckets if rank in bucket.slow)

    def stands_out(hits: int, trials: int, share: float, tests: int) -> bool:
        return hits >= max(_LEAST_BUCKETS, share * trials) and _tail(hits, trials, chance) * tests < _FALSE_ALARM

    ops: set[str] = set()
    always = summary.slow_buckets == summary.buckets
    if not always and not stands_out(summary.slow_buckets, summary.buckets, _LEAST_SHARE, ranks):
        ops = {op for op in slow if stands_out(slow[op], seen[op], 0.5, ranks * len(seen))}
        if not ops:
            return None
        buckets = [bucket for bucket in buckets if bucket.result.entry.key.op in ops]
    ratios = [bucket.ratios[rank] for bucket in buckets if rank in bucket.slow]
    return Straggler(rank, statistics.median(ratios), len(buckets), len(ratios), tuple(sorted(ops)))


def _tail(hits: int, trials: int, chance: float) -> float:
    """The probability of at least `hits` in `trials`."""
    log_factorial = math.lgamma(trials + 1)
    return sum(
        math.exp(
            log_factorial
            - math.lgamma(k + 1)
            - math.lgamma(trials - k + 1)
            + k * math.log(chance)
            + (trials - k) * math.log1p(-chance)
        )
        for k in range(hits, trials + 1)
    )
