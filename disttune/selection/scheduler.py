"""`PARALLEL`: each candidate is compiled and raced on one rank, and a few finalists meet on all."""

import math
import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from disttune.measure import progress
from disttune.measure.budget import Deadline
from disttune.measure.reports import Banned, Failure, Screening
from disttune.search import Measurement
from disttune.selection.acceptance import Acceptance
from disttune.selection.group_race import GroupRace
from disttune.selection.kernel_transfer import send_kernels
from disttune.selection.member import Member
from disttune.selection.rank_group import RankGroup
from disttune.serving.call import Candidate

Item = TypeVar("Item")

FINALISTS = 3
_SCREENING_SHARE = 0.75  # of what is left of the budget
_CHALLENGE_BELOW = 0.85  # of the leader's time
_CHALLENGES = 2
SLOW_LAUNCH_S = 0.05  # above this mean, a first launch is worth a message, and not worth repeating on another rank


def deal(timed_by: Mapping[Item, Sequence[int]], owners: dict[Item, int]) -> set[Item]:
    """Give an owner to the candidates that have none, and return them."""
    kept = {candidate: owners[candidate] for candidate, ranks in timed_by.items() if owners.get(candidate) in ranks}
    load = Counter(kept.values())
    # A space is usually a product, so dealing in order would give one rank all that are slow to compile.
    for candidate in random.Random(0).sample(list(timed_by), len(timed_by)):
        if candidate not in kept:
            owners[candidate] = min(timed_by[candidate], key=load.__getitem__)
            load[owners[candidate]] += 1
    return timed_by.keys() - kept.keys()


def warm_share(member: Member[Any], kept: list[Candidate], new: list[Candidate]) -> list[Candidate]:
    """If the `new` prove slow, the rest of them go in the group's queue. Returns those that this rank has taken."""
    taken: list[Candidate] = []

    def taking() -> Iterator[Candidate]:
        assert member.queue is not None
        started = time.monotonic()
        for count, candidate in enumerate(new, 1):
            taken.append(candidate)
            yield candidate
            if time.monotonic() - started > SLOW_LAUNCH_S * (count + 1):
                for pulled in member.queue.items(new[count:]):
                    taken.append(pulled)
                    yield pulled
                return

    member.warm(kept, math.inf)
    member.evaluator.warm_each(taking())
    return taken


def screen(member: Member[Any], share: Sequence[Candidate], banned: Banned, limit_s: float, top_k: int) -> Screening:
    """Race one rank's share, alone. Called again, it goes on without the `banned`."""
    if member.local_race is None:
        alone = RankGroup(Member(member.rank, member.evaluator), member.rank)
        member.local_race = Acceptance(GroupRace(alone, Deadline(0), top_k=top_k))
    race = member.local_race.race
    race.deadline = Deadline(limit_s)
    race.enter(dict.fromkeys(share, (member.rank,)))
    for candidate in banned.keys() & set(share):
        if (failure := banned[candidate]) is None:  # it was set aside
            race.withdraw(candidate)
        else:
            race.disqualify(candidate, failure)
    # The finals verify anyway. Doing it here too pays once a finalist has failed, or if time may run out.
    if banned or limit_s < math.inf:
        member.local_race.decide()
    else:
        race.run()
    # A default that was kept for want of a check is no part of the share.
    measurements = [measurement for measurement in race.measurements() if measurement.config in share]
    return Screening(measurements, race.failures, race.complete, race.graph)


class ParallelScheduler:
    """Fills the finals. `owners` remembers who compiled what, so that the next bucket is dealt the same way."""

    def __init__(
        self, acceptance: Acceptance, timed_by: Mapping[Candidate, Sequence[int]], owners: dict[Candidate, int]
    ) -> None:
        self._acceptance, self._finals, self._timed_by, self._owners = acceptance, acceptance.race, timed_by, owners
        self._rank_group, self._default = self._finals.rank_group, self._finals.default
        self._places = max(FINALISTS, self._finals.top_k)
        self.screened: dict[Candidate, Measurement] = {}
        self.failures: dict[Candidate, Failure] = {}
        self.tried: set[Candidate] = set()

    def run(self) -> None:
        # The default runs on every rank anyway, as the reference.
        dealt = [candidate for candidate in self._timed_by if candidate != self._default]
        if len(dealt) <= FINALISTS:
            self._finals.enter(self._timed_by)
            return
        new, winner = deal({candidate: self._timed_by[candidate] for candidate in dealt}, self._owners), None
        if self._finals.deadline.left_s == math.inf:
            # No rank times while another still compiles or loads, on cores or a GPU that they may share.
            self._warm(self._shares(dealt), new)
        shares = self._shares(dealt)
        while True:
            dropped_before = self._finals.dropped
            self._screen(shares)
            hurried = self._finals.deadline.passed() or not self._finals.complete
            leaders = sorted(self.screened, key=lambda c: self.screened[c].median_us)[: 1 if hurried else self._places]
            equivalent = self._acceptance.terms.default_equivalent
            exempt = self._default, equivalent if equivalent in self.screened and not hurried else None
            winner = self._promote([*filter(None, exempt), *leaders])
            # A finalist that was dropped may have knocked out better ones at home.
            if self._finals.dropped == dropped_before:
                break
            if self._finals.deadline.passed():
                self._finals.complete = False
                break
        if winner is None and self.screened.keys() - self._finals.tried:
            self._finals.complete = False
        for _ in range(_CHALLENGES):
            if winner is None or self._finals.deadline.passed() or not (challengers := self._challengers(winner)):
                break
            winner = self._promote(challengers)

    def _shares(self, candidates: list[Candidate]) -> dict[int, list[Candidate]]:
        shares = defaultdict(list)
        for candidate in candidates:
            shares[self._owners[candidate]].append(candidate)
        progress.listener.expect(shares.get(self._rank_group.rank, ()), among=len(candidates))
        return shares

    def _warm(self, shares: dict[int, list[Candidate]], new: set[Candidate]) -> None:
        """Only a `new` candidate may move to another rank: the others are compiled where they are."""
        assert self._rank_group.queue is not None
        with self._rank_group.queue.served(lambda rank, candidate: rank in self._timed_by[candidate]) as is_served:
            movable = new if is_served else set()
            orders = {
                rank: ([c for c in share if c not in movable], [c for c in share if c in movable])
                for rank, share in shares.items()
            }
            for rank, taken in self._rank_group.ask(warm_share, orders).items():
                self._owners.update(dict.fromkeys(taken, rank))

    def _screen(self, shares: dict[int, list[Candidate]]) -> None:
        limit_s = self._finals.deadline.left_s * _SCREENING_SHARE
        banned = {**dict.fromkeys(self._finals.set_aside), **self._finals.failures}
        orders = {rank: (share, banned, limit_s, self._finals.top_k) for rank, share in shares.items()}
        self.screened = {}
        for screening in self._rank_group.ask(screen, orders).values():
            self.screened.update((measurement.config, measurement) for measurement in screening.measurements)
            self.failures.update(screening.failures)
            self.tried.update(self.screened, screening.failures)
            self._finals.complete &= screening.complete
            if not screening.graph:
                self._finals.insist_on_events()

    def _promote(self, candidates: Sequence[Candidate]) -> Candidate | None:
        new = [c for c in candidates if c in self.screened and c not in self._finals.timed_by]
        send_kernels(self._rank_group, {candidate: self._owners[candidate] for candidate in new}, self._timed_by)
        self._finals.enter({candidate: self._timed_by[candidate] for candidate in candidates}, whatever_it_takes=True)
        return self._acceptance.decide()

    def _challengers(self, winner: Candidate) -> list[Candidate]:
        """Candidates that lost only because their rank is slow, or because the finalists are slow on another."""
        slowness = self._slowness()
        slowest = max(slowness.values(), default=1.0)
        bar_us = _CHALLENGE_BELOW * max(self._finals.rank_times_us(winner).values())
        hoped_us = {
            candidate: measurement.median_us * slowest / slowness.get(self._owners[candidate], slowest)
            for candidate, measurement in self.screened.items()
            if candidate not in self._finals.timed_by
        }
        return sorted((c for c in hoped_us if hoped_us[c] < bar_us), key=hoped_us.__getitem__)[:FINALISTS]

    def _slowness(self) -> dict[int, float]:
        """How long each rank takes over the finalists, relative to the others."""
        ratios = defaultdict(list)
        for measurement in self._finals.measurements():
            times_us = self._finals.rank_times_us(measurement.config)
            if len(times_us) == len(self._rank_group.ranks) and min(times_us.values()) > 0:
                typical_us = statistics.geometric_mean(times_us.values())
                for rank, time_us in times_us.items():
                    ratios[rank].append(time_us / typical_us)
        return {rank: statistics.median(values) for rank, values in ratios.items()}
