"""The leader's record of an exploration: what has been tried in which bucket, and what is to be tried next."""

import math
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from disttune.cache import Evidence, tactic_text
from disttune.cache.trials import Row, Trials
from disttune.measure.reports import Failure, Look
from disttune.selection.explorer import Work
from disttune.selection.sources import Source
from disttune.serving.call import Candidate
from disttune.serving.listing import Listing, line_of
from disttune.spec.space import Bucket


class Offer(NamedTuple):
    """The candidates of one bucket."""

    listed: Collection[Candidate]  # those that the group has in common
    listing: Listing  # the leader's, for its spaces

    def has(self, candidate: Candidate) -> bool:
        return candidate in self.listed or (candidate not in self.listing.tactics and candidate in self.listing)

    def in_stored_order(self) -> list[Candidate]:
        return sorted(self.listing.tactics, key=line_of)


class Ledger:
    def __init__(self, offers: Mapping[Bucket, Offer], sources: Sequence[Source], max_trials: int | None) -> None:
        self.offers, self._max_trials = offers, max_trials or math.inf
        self._sources = deque(sources)
        self.is_guided = any(source.is_guided for source in sources)
        self.has_stalled = self.is_at_limit = False
        self.times_us: dict[Bucket, dict[Candidate, float]] = {bucket: {} for bucket in offers}  # inf for a failure
        self.failures: dict[Bucket, dict[Candidate, Failure]] = {bucket: {} for bucket in offers}
        self.best_us: dict[Bucket, float] = {}
        self.owners: dict[Candidate, int] = {}  # who has compiled it
        self._done: dict[Bucket, set[Candidate]] = {bucket: set() for bucket in offers}  # some have lost their times
        self._numbers: dict[Candidate, int] = {}
        self._total = 0  # of the numbers given, also to trials that earlier runs didn't store
        self.counted: dict[Candidate, None] = {}  # towards the limit
        self._out: Work = {}  # all that were handed out, with the buckets that have yet to report
        self._first: deque[Candidate] = deque()

    def resume(self, earlier: Mapping[Bucket, Evidence]) -> None:
        """Take in the trials of earlier runs, which the sources learn from in their old order."""
        rows = [(row, bucket) for bucket, evidence in earlier.items() for row in evidence.trials.rows]
        for row, bucket in sorted(rows, key=lambda item: item[0].number):
            if self.offers[bucket].has(candidate := Candidate(row.runner, tactic_text(row.tactic), row.tactic)):
                self._numbers.setdefault(candidate, row.number)
                self._note(candidate, bucket, row.time_us)
        self._total = max([len(self._numbers), *(evidence.trials.total for evidence in earlier.values())])
        for bucket, evidence in earlier.items():
            offer, trials = self.offers[bucket], evidence.trials
            if trials.listing == offer.listing.digest:
                self._done[bucket].update(
                    c for c, done in zip(offer.in_stored_order(), trials.done, strict=False) if done
                )
            for failed in evidence.failures:
                if (candidate := Candidate(failed.runner, tactic_text(failed.tactic), failed.tactic)) in self._done[
                    bucket
                ]:
                    self.failures[bucket][candidate] = Failure(failed.rank or 0, failed.kind, failed.message, ())

    def count(self, candidates: Iterable[Candidate]) -> None:
        """The op has tried these for other calls. They count towards its limit, and so cost no more of it here."""
        self.counted.update(dict.fromkeys(filter(self.is_offered, candidates)))

    def begin_with(self, candidates: Iterable[Candidate]) -> None:
        """After them come those that have been tried in some buckets only."""
        self._first.extend([*candidates, *self.counted])

    def is_offered(self, candidate: Candidate) -> bool:
        return any(offer.has(candidate) for offer in self.offers.values())

    def take(self, count: int) -> Work:
        work: Work = {}
        while len(work) < count and (candidate := self._next()) is not None:
            if candidate in self._out or not self._may_try(candidate):
                continue
            offered = [bucket for bucket, offer in self.offers.items() if offer.has(candidate)]
            if buckets := [bucket for bucket in offered if candidate not in self._done[bucket]]:
                self.counted[candidate] = None
                work[candidate], self._out[candidate] = buckets, list(buckets)
                for bucket in self.offers.keys() - offered:  # or that bucket's turns would keep leading there
                    self._teach(candidate, bucket, math.inf)
        return work

    def tell(self, looks: Iterable[Look], rank: int | None = None) -> None:
        for candidate, bucket, outcome in looks:
            if bucket not in self.offers:
                continue
            if candidate not in self._numbers:
                self._numbers[candidate], self._total = self._total, self._total + 1
            if rank is not None:
                self.owners[candidate] = rank
            if isinstance(outcome, Failure):
                self.failures[bucket][candidate] = outcome
            if bucket in self._out.get(candidate, ()):
                self._out[candidate].remove(bucket)
            self._note(candidate, bucket, math.inf if isinstance(outcome, Failure) else outcome)

    def is_finished(self) -> bool:
        """Ask once, when the ranks have stopped."""
        return self.has_stalled or not (any(self._out.values()) or self.take(1))

    def ranking(self, bucket: Bucket) -> list[Candidate]:
        times_us = self.times_us[bucket]
        return sorted((c for c, time_us in times_us.items() if time_us < math.inf), key=times_us.__getitem__)

    def tried_in(self, bucket: Bucket) -> int:
        return len(self._done[bucket])

    def trials(self, bucket: Bucket, *, will_go_on: bool) -> Trials:
        offer, times_us = self.offers[bucket], self.times_us[bucket]
        rows = [Row(self._numbers[c], c.runner, c.tactic, time_us) for c, time_us in times_us.items()]
        done = [candidate in self._done[bucket] for candidate in offer.in_stored_order()] if will_go_on else []
        return Trials(rows, self._total, offer.listing.digest, done)

    def _next(self) -> Candidate | None:
        if self._first:
            return self._first.popleft()
        while self._sources and not self.is_at_limit:
            self._sources.rotate(-1)
            if (candidate := self._sources[-1].propose()) is not None:
                return candidate
            self.has_stalled = self._sources.pop().has_stalled and not self._sources
        return None

    def _may_try(self, candidate: Candidate) -> bool:
        unknown = self._total - len(self._numbers)
        if candidate in self.counted or len(self.counted) + unknown < self._max_trials:
            return True
        self.is_at_limit = True
        return False

    def _note(self, candidate: Candidate, bucket: Bucket, time_us: float) -> None:
        self.counted[candidate] = None
        self._done[bucket].add(candidate)
        self.times_us[bucket][candidate] = time_us
        self.best_us[bucket] = min(self.best_us.get(bucket, math.inf), time_us)
        self._teach(candidate, bucket, time_us)

    def _teach(self, candidate: Candidate, bucket: Bucket, time_us: float) -> None:
        for source in self._sources:
            source.learn(candidate, bucket, time_us)
