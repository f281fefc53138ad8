"""One race among candidates, run by a group: first launches, timed rounds, and a check of the leader."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from disttune.comm import DistributedError, name_ranks
from disttune.measure.budget import Deadline
from disttune.measure.reports import CheckResult, Failure, FirstLaunches
from disttune.search import Measurement, Race
from disttune.search.budget import run_within
from disttune.selection.rank_group import RankGroup
from disttune.serving.call import Candidate
from disttune.spec.traits import MinGain

ANY_GAIN = MinGain(0.0, 0.0)

# Asked once of a verified leader, with the ranks that time it. None says that the budget ran out.
LeadCheck = Callable[[Candidate, Sequence[int], Deadline], bool | Failure | None]

_MARGIN_ROUNDS = (24, 48, 96)  # further samples of each of the two, while a lead is in doubt
_SAFE_MARGINS = 3  # A few samples can all fall in a slow mode, which their error doesn't show.
_MARGIN_ROUNDS_BELOW_US = 200.0
_EQUIVALENT_SLACK = 1.03  # noise can hide its lead, but a larger loss means that the default runs another routine


class Evaluator(Protocol):
    """What a race needs of each rank."""

    def warm(self, candidates: Sequence[Candidate], limit_s: float) -> FirstLaunches: ...
    def sample(self, batch: Sequence[Candidate], graph: bool) -> list[float | Failure]: ...
    def variants_for(self, candidate: Candidate) -> list[str]: ...
    def verify(self, candidate: Candidate, variants: Sequence[str] | None = None) -> CheckResult: ...


def warm(evaluator: Evaluator, candidates: Sequence[Candidate], limit_s: float) -> FirstLaunches:
    return evaluator.warm(candidates, limit_s)


def sample(evaluator: Evaluator, batch: Sequence[Candidate], graph: bool) -> list[float | Failure]:
    return evaluator.sample(batch, graph)


def variants_for(evaluator: Evaluator, candidate: Candidate) -> list[str]:
    return evaluator.variants_for(candidate)


def verify(evaluator: Evaluator, candidate: Candidate, variants: Sequence[str] | None) -> CheckResult:
    return evaluator.verify(candidate, variants)


def joint_check(rank_group: RankGroup, candidate: Candidate, *, lockstep: bool) -> CheckResult:
    """Every rank checks it. The worst of their verdicts stands."""
    variants = None
    if lockstep:
        own, *others = rank_group.ask_all(variants_for, candidate).values()
        variants = [variant for variant in own if all(variant in theirs for theirs in others)]
    checks = rank_group.ask_all(verify, candidate, variants)
    if lockstep and (raised := [rank for rank, checked in checks.items() if checked.fallback_raised]):
        if len(raised) < len(checks):
            cause = checks[raised[0]].skipped_because
            raise DistributedError(f"a collective op's ranks are out of step: on {name_ranks(raised)} only, {cause}")
        checks = rank_group.ask_all(verify, candidate, variants)  # now that all know that it has no fallback
    worst = max(checks.values(), key=lambda v: (bool(v.failure), bool(v.default), not v.may_pass))
    return worst._replace(has_one_list=all(checked.has_one_list for checked in checks.values()))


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
        margin: MinGain = ANY_GAIN,
        default_equivalent: Candidate | None = None,
        keeps_lead: LeadCheck | None = None,
    ) -> None:
        self.deadline, self.top_k, self._margin = deadline, top_k, margin
        self.failures: dict[Candidate, Failure] = {}
        self.set_aside: dict[Candidate, Measurement] = {}  # leaders that didn't keep their lead
        self.complete = True
        self.graph = True
        self.checked = CheckResult(None)  # on the winner, or on the leader that the default was kept against
        self._rank_group, self._default, self._lockstep = rank_group, default, lockstep
        self.default_equivalent, self._keeps_lead = default_equivalent, keeps_lead
        self._confirmed: set[Candidate] = set()
        self._timed_by: dict[Candidate, Sequence[int]] = {}
        self._indexes: dict[Candidate, int] = {}
        self._verified: dict[Candidate, CheckResult] = {}
        self._samples_us: dict[Candidate, dict[int, list[float]]] = {}
        self._race = Race(0)
        self._margin_rounds: list[int] = []

    def enter(self, timed_by: Mapping[Candidate, Sequence[int]], *, whatever_it_takes: bool = False) -> None:
        """Launch new candidates once, in order, for as long as the budget lasts."""
        waiting = [candidate for candidate in timed_by if candidate not in self._timed_by]
        self._timed_by.update(timed_by)
        while waiting:
            # Half, because each candidate that is launched needs a timed sample too.
            limit_s = math.inf if whatever_it_takes else self.deadline.left_s / 2
            # In lockstep no rank may stop by its own clock.
            one_by_one = self._lockstep and limit_s < math.inf
            self._admit(waiting[:1] if one_by_one else waiting, math.inf if one_by_one else limit_s)
            waiting = [c for c in waiting if c not in self._indexes and c not in self.failures]
            if waiting:
                self._race.run(self._sample, lambda: True)
                if self.deadline.passed():
                    self.complete = False
                    return

    def run_race(self) -> None:
        if self.deadline.left_s == math.inf:
            self._race.run(self._sample)
        else:
            self._race.run(self._sample, lambda: True)  # whatever was launched gets its first sample
            self.complete &= run_within(self._race, self._sample, lambda: self.deadline.left_s)

    def decide(self) -> Candidate | None:
        """The best candidate that passes on every rank. A leader that fails lets those it had beaten back in."""
        while True:
            self.run_race()
            self._settle_margin()
            leader = self._leader()
            if leader is None:
                return None
            if self._passes(leader):
                self.checked = self._verified[leader]
                if self.checked.default is not None:
                    return self._keep(self.checked.default)
                if self._stays_ahead(leader):
                    return leader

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

    def measurements(self) -> list[Measurement]:
        """Best first. Each one's `config` is its candidate."""
        candidates = list(self._indexes)
        return [self._race.measurement(index, candidates[index]) for index in self._race.ranking()]

    def rank_times_us(self, candidate: Candidate) -> dict[int, float]:
        return {rank: statistics.median(times) for rank, times in self._samples_us[candidate].items()}

    @property
    def dropped(self) -> int:
        return len(self.failures) + len(self.set_aside)

    @property
    def tried(self) -> set[Candidate]:
        return {*self._indexes, *self.failures}

    def __contains__(self, candidate: Candidate) -> bool:
        return candidate in self._timed_by

    def _admit(self, candidates: Sequence[Candidate], limit_s: float) -> None:
        shares = self._shares(candidates)
        replies = self._rank_group.ask(warm, {rank: (share, limit_s) for rank, share in shares.items()})
        known = len(self._indexes)
        for candidate in candidates:
            results = [replies[rank].results for rank in self._timed_by[candidate]]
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

    def _default_index(self) -> int | None:
        return None if self._default is None else self._indexes.get(self._default)

    def _restart(self) -> None:
        default = self._default_index()
        self._race = Race(len(self._indexes), top_k=self.top_k, default=default)
        self._margin_rounds = [] if self._margin == ANY_GAIN else list(_MARGIN_ROUNDS)
        self._samples_us = defaultdict(lambda: defaultdict(list))
        for candidate, failure in self.failures.items():
            self.disqualify(candidate, failure)
        for candidate in self.set_aside:
            self.withdraw(candidate)

    def _shares(self, candidates: Sequence[Candidate]) -> dict[int, list[Candidate]]:
        shares = defaultdict(list)
        for candidate in candidates:
            for rank in self._timed_by[candidate]:
                shares[rank].append(candidate)
        return shares

    def _sample(self, indexes: list[int]) -> list[float | BaseException]:
        candidates = list(self._indexes)
        batch = [candidates[index] for index in indexes]
        replies = self._rank_group.ask(
            sample, {rank: (share, self.graph) for rank, share in self._shares(batch).items()}
        )
        streams = {rank: iter(reply) for rank, reply in replies.items()}
        return [self._reduce(c, {rank: next(streams[rank]) for rank in self._timed_by[c]}) for c in batch]

    def _reduce(self, candidate: Candidate, results: dict[int, Any]) -> float | BaseException:
        for result in results.values():
            if isinstance(result, Failure):
                return RuntimeError(self.failures.setdefault(candidate, result))
        for rank, time_us in results.items():
            self._samples_us[candidate][rank].append(time_us)
        return float(max(results.values()))

    def _leader(self) -> Candidate | None:
        ranking = self._race.ranking()
        if not ranking:
            return None
        default = self._default_index()
        if default is None or default not in ranking or self._beats(ranking[0], default):
            return list(self._indexes)[ranking[0]]
        return self.default_equivalent if self._is_equivalent_as_fast(default) else self._default

    def _is_equivalent_as_fast(self, default: int) -> bool:
        index = None if self.default_equivalent is None else self._indexes.get(self.default_equivalent)
        if index is None or index not in self._race.ranking():
            return False
        own_us, default_us = (self._race.measurement(entrant, None).median_us for entrant in (index, default))
        return own_us <= _EQUIVALENT_SLACK * default_us

    def _beats(self, leader: int, default: int) -> bool:
        if not self._race.clearly_faster(leader, default):
            return False
        if self._margin == ANY_GAIN:
            return True
        lead_us, error_us, margin_us = self._lead(leader, default)
        return lead_us - error_us > margin_us

    def _lead(self, leader: int, default: int) -> tuple[float, float, float]:
        """With its error, and the margin that it must pass."""
        fast, slow = (self._race.measurement(index, None) for index in (leader, default))
        margin_us = max(self._margin.us, self._margin.share * fast.median_us)
        return slow.median_us - fast.median_us, math.hypot(fast.error_margin_us, slow.error_margin_us), margin_us

    def _settle_margin(self) -> None:
        """The race ends once the leader is faster, which may be before it is known by how much."""
        default = self._default_index()
        while self._margin_rounds:
            ranking = self._race.ranking()
            if default not in ranking[1:]:
                return
            lead_us, error_us, margin_us = self._lead(ranking[0], default)
            is_in_doubt = margin_us - error_us < lead_us < _SAFE_MARGINS * margin_us + error_us
            is_cheap = self._race.measurement(default, None).median_us < _MARGIN_ROUNDS_BELOW_US
            if not (is_in_doubt and is_cheap and self._race.clearly_faster(ranking[0], default)):
                return
            if not self._sample_in_turns(ranking[0], default, self._margin_rounds.pop(0)):
                self.complete = False
                return
            self.run_race()

    def _sample_in_turns(self, leader: int, default: int, pairs: int) -> bool:
        """`False` if the budget ended it. A batch can't be interrupted, so under a budget each turn is one."""
        turn, turns = [leader, default, default, leader], pairs // 2  # each follows both equally often
        for batch in [turn * turns] if self.deadline.left_s == math.inf else [turn] * turns:
            if self.deadline.passed():
                return False
            self._race.record(batch, self._sample(batch))
            if leader in self._race.failures or default in self._race.failures:
                break
        return True

    def _passes(self, candidate: Candidate) -> bool:
        if candidate not in self._verified:
            checked = joint_check(self._rank_group, candidate, lockstep=self._lockstep)
            if checked.failure is not None:
                self.disqualify(candidate, checked.failure)
                return False
            self._verified[candidate] = checked
        return True

    def _keep(self, default: Candidate) -> Candidate | None:
        """No candidate can be checked, so none replaces the default. It needn't have been listed."""
        self.enter({default: self._timed_by.get(default, self._rank_group.ranks)}, whatever_it_takes=True)
        self.run_race()
        return None if default in self.failures else default

    def _stays_ahead(self, leader: Candidate) -> bool:
        has_rival = (
            leader not in (self._default, self.default_equivalent) and self._default_index() in self._race.ranking()
        )
        if self._keeps_lead is None or not has_rival or leader in self._confirmed:
            return True
        outcome = self._keeps_lead(leader, self._timed_by[leader], self.deadline)
        if isinstance(outcome, Failure):
            self.disqualify(leader, outcome)
        elif outcome is False:
            self.set_aside[leader] = self._race.measurement(self._indexes[leader], leader)
            self.withdraw(leader)
        else:
            self._confirmed.add(leader)
            self.complete &= outcome is not None
        return leader in self._confirmed
