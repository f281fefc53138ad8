"""One race among candidates, run by a group: first launches, and timed rounds."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from disttune.measure.budget import Deadline
from disttune.measure.reports import Failure
from disttune.search import Measurement, Race
from disttune.search.budget import run_within
from disttune.selection.member import Member
from disttune.selection.rank_group import RankGroup
from disttune.serving.call import Candidate


class GroupRace:
    """Each candidate is timed by its own set of ranks, and scored by their sample-wise maximum."""

    def __init__(
        self,
        rank_group: RankGroup,
        deadline: Deadline,
        default: Candidate | None = None,
        *,
        lockstep: bool = False,
        top_k: int = 1,
    ) -> None:
        self.rank_group, self.deadline, self.default = rank_group, deadline, default
        self.lockstep, self.top_k = lockstep, top_k
        self.timed_by: dict[Candidate, Sequence[int]] = {}
        self.failures: dict[Candidate, Failure] = {}
        self.set_aside: dict[Candidate, Measurement] = {}  # leaders that didn't keep their lead
        self.complete = True
        self.graph = True
        self._indexes: dict[Candidate, int] = {}
        self._samples_us: dict[Candidate, dict[int, list[float]]] = {}
        self._race = Race(0)

    def enter(self, timed_by: Mapping[Candidate, Sequence[int]], *, whatever_it_takes: bool = False) -> None:
        """Launch new candidates once, in order, for as long as the budget lasts."""
        waiting = [candidate for candidate in timed_by if candidate not in self.timed_by]
        self.timed_by.update(timed_by)
        while waiting:
            # Half, because each candidate that is launched needs a timed sample too.
            limit_s = math.inf if whatever_it_takes else self.deadline.left_s / 2
            # In lockstep no rank may stop by its own clock.
            one_by_one = self.lockstep and limit_s < math.inf
            self._admit(waiting[:1] if one_by_one else waiting, math.inf if one_by_one else limit_s)
            waiting = [c for c in waiting if c not in self._indexes and c not in self.failures]
            if waiting:
                self._race.run(self._sample, lambda: True)
                if self.deadline.passed():
                    self.complete = False
                    return

    def run(self) -> None:
        if self.deadline.left_s == math.inf:
            self._race.run(self._sample)
        else:
            self._race.run(self._sample, lambda: True)  # whatever was launched gets its first sample
            self.complete &= run_within(self._race, self._sample, lambda: self.deadline.left_s)

    def sample_in_turns(self, first: Candidate, second: Candidate, pairs: int) -> bool:
        """`False` if the budget ended it. A batch can't be interrupted, so under a budget each turn is one."""
        turn = [self._indexes[c] for c in (first, second, second, first)]  # each follows both equally often
        for batch in [turn * (pairs // 2)] if self.deadline.left_s == math.inf else [turn] * (pairs // 2):
            if self.deadline.passed():
                self.complete = False
                return False
            self._race.record(batch, self._sample(batch))
            if first in self.failures or second in self.failures:
                break
        return True

    def look_at(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        """One sample of each that hasn't failed, which doesn't count in the race."""
        live = [candidate for candidate in candidates if candidate not in self.failures]
        outcomes = self._sample([self._indexes[candidate] for candidate in live]) if live else []
        return {c: outcome for c, outcome in zip(live, outcomes, strict=True) if isinstance(outcome, float)}

    def disqualify(self, candidate: Candidate, failure: Failure) -> None:
        self.failures.setdefault(candidate, failure)
        if candidate in self._indexes:
            self._race.disqualify(self._indexes[candidate], RuntimeError(failure))

    def withdraw(self, candidate: Candidate) -> None:
        """It leaves the race, but is no failure: nothing is wrong with it."""
        if candidate in self._indexes:
            self._race.disqualify(self._indexes[candidate], RuntimeError("set aside"))

    def insist_on_events(self) -> None:
        """Times taken with and without graphs can't be compared, so the race starts over."""
        if self.graph:
            self.graph = False
            self._restart()

    def ranking(self) -> list[Candidate]:
        """Those that have samples and are still in the race, best first."""
        candidates = list(self._indexes)
        return [candidates[index] for index in self._race.ranking()]

    def measurement(self, candidate: Candidate) -> Measurement:
        """Its `config` is the candidate."""
        return self._race.measurement(self._indexes[candidate], candidate)

    def measurements(self) -> list[Measurement]:
        return list(map(self.measurement, self.ranking()))

    def clearly_faster(self, first: Candidate, second: Candidate) -> bool:
        return self._race.clearly_faster(self._indexes[first], self._indexes[second])

    def rank_times_us(self, candidate: Candidate) -> dict[int, float]:
        return {rank: statistics.median(times) for rank, times in self._samples_us[candidate].items()}

    @property
    def dropped(self) -> int:
        return len(self.failures) + len(self.set_aside)

    @property
    def tried(self) -> set[Candidate]:
        return {*self._indexes, *self.failures}

    def _admit(self, candidates: Sequence[Candidate], limit_s: float) -> None:
        shares = self._shares(candidates)
        replies = self.rank_group.ask(Member.warm, {rank: (share, limit_s) for rank, share in shares.items()})
        known = len(self._indexes)
        for candidate in candidates:
            results = [replies[rank].results for rank in self.timed_by[candidate]]
            if failure := next(filter(None, (result.get(candidate) for result in results)), None):
                self.failures[candidate] = failure
            elif all(candidate in result for result in results):
                self._indexes[candidate] = len(self._indexes)
        if known:
            self._race.add(len(self._indexes) - known)
        else:
            self._restart()
        if not all(reply.graph for reply in replies.values()):
            self.insist_on_events()

    def _restart(self) -> None:
        default = None if self.default is None else self._indexes.get(self.default)
        self._race = Race(len(self._indexes), top_k=self.top_k, default=default)
        self._samples_us = defaultdict(lambda: defaultdict(list))
        for candidate, failure in self.failures.items():
            self.disqualify(candidate, failure)
        for candidate in self.set_aside:
            self.withdraw(candidate)

    def _shares(self, candidates: Sequence[Candidate]) -> dict[int, list[Candidate]]:
        shares = defaultdict(list)
        for candidate in candidates:
            for rank in self.timed_by[candidate]:
                shares[rank].append(candidate)
        return shares

    def _sample(self, indexes: list[int]) -> list[float | BaseException]:
        candidates = list(self._indexes)
        batch = [candidates[index] for index in indexes]
        replies = self.rank_group.ask(
            Member.sample, {rank: (share, self.graph) for rank, share in self._shares(batch).items()}
        )
        streams = {rank: iter(reply) for rank, reply in replies.items()}
        return [self._reduce(c, {rank: next(streams[rank]) for rank in self.timed_by[c]}) for c in batch]

    def _reduce(self, candidate: Candidate, results: dict[int, Any]) -> float | BaseException:
        for result in results.values():
            if isinstance(result, Failure):
                return RuntimeError(self.failures.setdefault(candidate, result))
        for rank, time_us in results.items():
            self._samples_us[candidate][rank].append(time_us)
        return float(max(results.values()))
