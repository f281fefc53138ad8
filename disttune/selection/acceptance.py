"""May a race's leader replace the default? It must be clearly faster, match the default, and keep its lead."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from disttune.comm import DistributedError, name_ranks
from disttune.measure.reports import CheckResult, Failure
from disttune.selection.group_race import GroupRace
from disttune.selection.member import Member
from disttune.selection.rank_group import RankGroup
from disttune.serving.call import Candidate
from disttune.spec.traits import MinGain

_MARGIN_ROUNDS = (24, 48, 96)  # further samples of each of the two, while a lead is in doubt
_SAFE_MARGINS = 3  # A few samples can all fall in a slow mode, which their error doesn't show.
_MARGIN_ROUNDS_BELOW_US = 200.0
_EQUIVALENT_SLACK = 1.03  # noise can hide its lead, but a larger loss means that the default runs another routine

_DECISIVE_SCORE = 3  # pairs won less pairs lost. Counting them makes a first launch, or a delay, just one lost pair.
_MAX_PAIRS = 15
_TIE = 1.02  # or chance would decide between a tie at the small size and the gain above it


class Terms(NamedTuple):
    """What a ready-made op asks of a leader besides."""

    min_gain: MinGain = MinGain()
    default_equivalent: Candidate | None = None
    small_size: int | None = None  # a bucket is raced at its largest size, and the leader must not lose at this one


_NO_TERMS = Terms()


class Acceptance:
    def __init__(self, race: GroupRace, terms: Terms = _NO_TERMS) -> None:
        self.race, self.terms = race, terms
        self.checked = CheckResult(None)  # on the winner, or on the leader that the default was kept against
        self._verified: dict[Candidate, CheckResult] = {}
        self._confirmed: set[Candidate] = set()
        # By `race.graph`, since a race starts over when that changes.
        self._margin_rounds: dict[bool, list[int]] = defaultdict(lambda: list(_MARGIN_ROUNDS))

    def decide(self) -> Candidate | None:
        """The best candidate that passes on every rank. A leader that fails lets those it had beaten back in."""
        while True:
            self.race.run()
            self._settle_margin()
            if (leader := self._leader()) is None:
                return None
            if self._matches(leader):
                self.checked = self._verified[leader]
                if self.checked.default is not None:
                    return self._keep(self.checked.default)
                if self._stays_ahead(leader):
                    return leader

    def _leader(self) -> Candidate | None:
        race, default, equivalent = self.race, self.race.default, self.terms.default_equivalent
        if not (ranking := race.ranking()):
            return None
        if default is None or default not in ranking or self._beats(ranking[0], default):
            return ranking[0]
        if equivalent is None or equivalent not in ranking:
            return default
        is_as_fast = race.measurement(equivalent).median_us <= _EQUIVALENT_SLACK * race.measurement(default).median_us
        return equivalent if is_as_fast else default

    def _beats(self, leader: Candidate, default: Candidate) -> bool:
        if not self.race.clearly_faster(leader, default):
            return False
        if not any(self.terms.min_gain):
            return True
        lead_us, error_us, margin_us = self._lead(leader, default)
        return lead_us - error_us > margin_us

    def _lead(self, leader: Candidate, default: Candidate) -> tuple[float, float, float]:
        """With its error, and the margin that it must pass."""
        fast, slow = self.race.measurement(leader), self.race.measurement(default)
        margin_us = max(self.terms.min_gain.us, self.terms.min_gain.share * fast.median_us)
        return slow.median_us - fast.median_us, math.hypot(fast.error_margin_us, slow.error_margin_us), margin_us

    def _settle_margin(self) -> None:
        """The race ends once the leader is faster, which may be before it is known by how much."""
        race, default, min_gain = self.race, self.race.default, self.terms.min_gain
        rounds = self._margin_rounds[race.graph]
        while any(min_gain) and default is not None and rounds and default in (ranking := race.ranking())[1:]:
            lead_us, error_us, margin_us = self._lead(ranking[0], default)
            is_in_doubt = margin_us - error_us < lead_us < _SAFE_MARGINS * margin_us + error_us
            is_cheap = race.measurement(default).median_us < _MARGIN_ROUNDS_BELOW_US
            if not (is_in_doubt and is_cheap and race.clearly_faster(ranking[0], default)):
                return
            if not race.sample_in_turns(ranking[0], default, rounds.pop(0)):
                return
            race.run()

    def _matches(self, candidate: Candidate) -> bool:
        if candidate not in self._verified:
            checked = joint_check(self.race.rank_group, candidate, lockstep=self.race.lockstep)
            if checked.failure is not None:
                self.race.disqualify(candidate, checked.failure)
                return False
            self._verified[candidate] = checked
        return True

    def _keep(self, default: Candidate) -> Candidate | None:
        """No candidate can be checked, so none replaces the default. It needn't have been listed."""
        race = self.race
        race.enter({default: race.timed_by.get(default, race.rank_group.ranks)}, whatever_it_takes=True)
        race.run()
        return None if default in race.failures else default

    def _stays_ahead(self, leader: Candidate) -> bool:
        race, default, size = self.race, self.race.default, self.terms.small_size
        if size is None or default is None or default not in race.ranking():
            return True
        if leader in (default, self.terms.default_equivalent, *self._confirmed):
            return True
        outcome = self._wins_at(size, leader, default)
        if isinstance(outcome, Failure):
            race.disqualify(leader, outcome)
        elif outcome:
            self._confirmed.add(leader)
        else:
            race.set_aside[leader] = race.measurement(leader)
            race.withdraw(leader)
        return leader in self._confirmed

    def _wins_at(self, size: int, leader: Candidate, default: Candidate) -> bool | Failure:
        race, score = self.race, 0
        for count in range(_MAX_PAIRS):
            if count and race.deadline.passed():
                race.complete = False
                return True
            pair = [leader, default] if count % 2 else [default, leader]
            replies = race.rank_group.ask(Member.sample_at, dict.fromkeys(race.timed_by[leader], (pair, size))).values()
            if None in replies:
                return True
            leader_us, default_us = (_slowest([reply[c] for reply in replies if reply]) for c in (leader, default))
            if isinstance(leader_us, Failure):
                return leader_us
            if isinstance(default_us, Failure):
                return True
            score += 1 if leader_us < _TIE * default_us else -1
            if abs(score) == _DECISIVE_SCORE:
                break
        return score > 0


def joint_check(rank_group: RankGroup, candidate: Candidate, *, lockstep: bool) -> CheckResult:
    """Every rank checks it. The worst of their results stands."""
    variants = None
    if lockstep:
        own, *others = rank_group.ask_all(Member.variants_for, candidate).values()
        variants = [variant for variant in own if all(variant in theirs for theirs in others)]
    checks = rank_group.ask_all(Member.verify, candidate, variants)
    if lockstep and (raised := [rank for rank, checked in checks.items() if checked.fallback_raised]):
        if len(raised) < len(checks):
            cause = checks[raised[0]].skipped_because
            raise DistributedError(f"a collective op's ranks are out of step: on {name_ranks(raised)} only, {cause}")
        checks = rank_group.ask_all(Member.verify, candidate, variants)  # now that all know that it has no fallback
    worst = max(checks.values(), key=lambda v: (bool(v.failure), bool(v.default), not v.may_pass))
    return worst._replace(has_one_list=all(checked.has_one_list for checked in checks.values()))


def _slowest(results: Sequence[float | Failure]) -> float | Failure:
    failure = next((result for result in results if isinstance(result, Failure)), None)
    return failure or max(result for result in results if not isinstance(result, Failure))
