"""The headline figures, for the whole cache or for one op."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from disttune.cli.report.results import Result, searches


class Totals(NamedTuple):
    entries: int
    buckets: int  # entries that were tuned together are one
    with_default: int  # the buckets behind the gains
    gain: float | None  # their geometric mean
    best_gain: float | None
    default_kept: int
    with_clock: int  # the buckets behind the times
    tuning_s: float  # their sum
    busiest_rank_s: float | None  # where several ranks searched on their own, side by side
    failed: int
    rejected: int
    unfinished: int
    unverified: int
    pinned: int


def totals_of(results: Sequence[Result]) -> Totals:
    buckets = searches(results)
    gains = [bucket.gain for bucket in buckets if bucket.gain]
    failures = [failure for bucket in buckets for failure in bucket.entry.evidence.failures]
    rejected = sum(failure.is_rejection for failure in failures)
    spent: dict[int | None, float] = defaultdict(float)
    for bucket in buckets:
        spent[bucket.entry.rank] += bucket.entry.evidence.tuning_s or 0
    shared_s = spent.pop(None, 0)
    return Totals(
        entries=len(results),
        buckets=len(buckets),
        with_default=len(gains),
        gain=statistics.geometric_mean(gains) if gains else None,
        best_gain=max(gains, default=None),
        default_kept=sum(bucket.pick.is_default for bucket in buckets if bucket.gain and not bucket.entry.pin),
        with_clock=sum(bucket.entry.evidence.tuning_s is not None for bucket in buckets),
        tuning_s=shared_s + sum(spent.values()),
        busiest_rank_s=shared_s + max(spent.values()) if len(spent) > 1 else None,
        failed=len(failures) - rejected,
        rejected=rejected,
        unfinished=sum(bucket.is_unfinished for bucket in buckets),
        unverified=sum(bucket.is_unverified for bucket in buckets),
        pinned=sum(bucket.entry.pin is not None for bucket in buckets),
    )
