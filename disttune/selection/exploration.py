"""Trying candidates in all of a call's buckets before any is decided: for a large space, a limit or a budget."""

import math
from collections.abc import Sequence
from itertools import chain, islice

from disttune.cache import Entry
from disttune.measure import progress
from disttune.measure.budget import Deadline, now_s
from disttune.measure.reports import Failure, Look
from disttune.selection.acceptance import joint_check
from disttune.selection.coordinator import Coordinator, OpenBucket
from disttune.selection.explorer import GUIDED_BATCH, Answer, Question, Rules, Work, explore, reopen
from disttune.selection.group_race import GroupRace
from disttune.selection.hints import hints_for
from disttune.selection.ledger import Ledger, Offer
from disttune.selection.participant import Participant
from disttune.selection.sources import sources_of
from disttune.serving.call import Candidate
from disttune.spec import DistributedTuningStrategy as Strategy
from disttune.spec.space import Bucket

_MOST_HINTS = 32
_SURVEY_SHARE = 0.15  # of a budget. Buckets that are slower to open wait for a later exploration
_FINALS_SHARES = 0.1, 0.5  # the least and the most of a budget that is kept for the final races
_GUIDED_SHARES = 0.25, 0.93  # of a budget. What is left lets a later call leave an entry, which shows that it waits
_RACE_LAUNCHES = 4  # the least of the default, and of the leader, that tell them apart
_CHECK_LAUNCHES = 3  # of each, for each size
_CHECKED_SIZES = 3
_LATECOMERS_SHARE = 0.5  # of a budget, after which a new meeting isn't worth it


def is_worth_exploring(coordinator: Coordinator, opened: OpenBucket) -> bool:
    participant = coordinator.participant
    if participant.evaluator.listing.spaces or participant.scope.settings.max_trials is not None:
        return True
    is_timed = coordinator.deadline.left_s < math.inf
    return len(opened.timed_by) > 1 and (is_timed or _earlier(participant, opened.bucket) is not None)


class Exploration:
    """It takes over `first`, which is open, and as many of the `later` buckets as it has time to look at."""

    def __init__(self, coordinator: Coordinator, first: OpenBucket, later: Sequence[Bucket]) -> None:
        self.coordinator, self._group, self._participant = coordinator, coordinator.rank_group, coordinator.participant
        self.budget_s, started_s = coordinator.deadline.left_s, now_s()
        self.opened = {first.bucket: first}
        self.later = list(later)  # those that it leaves
        self._offers = {first.bucket: Offer(first.timed_by, self._participant.evaluator.listing)}
        self._survey()
        self._open_s = now_s() - first.started
        self._max_trials = self._participant.scope.settings.max_trials
        listed = list(dict.fromkeys(chain.from_iterable(opened.timed_by for opened in self.opened.values())))
        listings = [offer.listing for offer in self._offers.values()]
        call, tried = self._participant.call, self._participant.scope.tried.get(self._participant.call.op, ())
        sources = sources_of(call, listed, listings, self._max_trials, self.budget_s)
        self.ledger = Ledger(self._offers, sources, self._max_trials)
        earlier = {bucket: found for bucket in self.opened if (found := _earlier(self._participant, bucket))}
        self.ledger.resume({bucket: entry.evidence for bucket, entry in earlier.items()})
        self.extended = {bucket for bucket, entry in earlier.items() if entry.was_ever_finished}
        self.ledger.count(tried)
        # Only a limit brings a plain list here, and it may prove not to bind.
        self.is_needed = self.ledger.is_guided or self.budget_s < math.inf or bool(earlier)
        self._listed = listed
        self.budget_s *= self._share()
        self.deadline = Deadline(self.budget_s - (now_s() - started_s))
        self.rules = Rules(self.ledger.is_guided, self.budget_s)
        self._compile_s = 0.0  # for a winner: on the other ranks, or for the sizes that it is checked at
        self.has_news = self.is_finished = self._makes_way = False
        self._error: Exception | None = None

    def run(self) -> bool:
        """False if more ranks have come, and the buckets are left to a meeting with them."""
        count = None if self.ledger.is_guided else len(self._listed)
        progress.listener.exploring(min(filter(None, (count, self._max_trials)), default=None))
        for rank, looks in self._group.ask_all(_earlier_looks).items():
            self.ledger.tell(looks, rank)
            self.has_news |= bool(looks)
        self.ledger.begin_with(self._first_candidates())
        if ranks := self._independent_ranks():
            with self._participant.service.served(self._answer):
                self._group.ask(explore, dict.fromkeys(ranks, (list(self.opened), self.rules)))
            if self._error is not None:
                raise self._error
        else:
            self._run_in_step()
        if self._makes_way and self.coordinator.makes_way([*self.opened, *self.later]):
            return False
        self.is_finished = self.ledger.is_finished()
        return True

    def count_trials(self) -> None:
        """Every rank learns what the op has used of its limit, as any of them may lead its next call."""
        if self._max_trials is not None:
            self._group.ask_all(_count, list(self.ledger.counted) if self.is_needed else self._listed)

    def reopen(self, bucket: Bucket, candidates: Sequence[Candidate]) -> dict[Candidate, Sequence[int]] | Failure:
        """On all ranks. Returns those of `candidates` that can be raced, with the ranks that time each."""
        listed = self.opened[bucket].timed_by
        admitted = []
        for reply in self._group.ask_all(reopen, bucket, candidates).values():
            if isinstance(reply, Failure):
                return reply
            admitted.append(set(reply))
        runners = list(dict.fromkeys(candidate.runner for candidate in listed))
        if failure := next(filter(None, self._group.ask_all(Participant.prepare, runners).values()), None):
            return failure
        ranks = (self._group.rank,) if self._participant.strategy is Strategy.BROADCAST else self._group.ranks
        common = set.intersection(*admitted[: len(ranks)])
        return {c: listed.get(c, ranks) for c in candidates if c in listed or c in common}

    def default_of(self, bucket: Bucket) -> Candidate:
        return next(iter(self.opened[bucket].timed_by))

    def least_race_s(self, bucket: Bucket) -> float:
        return _RACE_LAUNCHES * self._duel_s(bucket)

    def check_s(self, bucket: Bucket) -> float:
        """An estimate of what a final takes besides its race."""
        launches = _CHECK_LAUNCHES * (_CHECKED_SIZES if bucket else 1)
        return self._open_s / len(self.opened) + self._compile_s + launches * self._duel_s(bucket)

    def _duel_s(self, bucket: Bucket) -> float:
        """One launch of the default, and one of the leader."""
        times_us = self.ledger.times_us[bucket].get(self.default_of(bucket), 0), self.ledger.best_us.get(bucket, 0)
        return sum(time_us for time_us in times_us if time_us < math.inf) / 1e6

    def _survey(self) -> None:
        """Phases 3 and 4 of the later buckets, which show their candidates."""
        coordinator, started_s = self.coordinator, now_s()
        while self.later and now_s() - started_s <= _SURVEY_SHARE * self.budget_s:
            if (opened := coordinator.open(self.later.pop(0))) is not None and not coordinator.reuse(opened):
                self.opened[opened.bucket] = opened
                self._offers[opened.bucket] = Offer(opened.timed_by, self._participant.evaluator.listing)

    def _share(self) -> float:
        """Of the budget. A list ends by itself, but a guided search could keep others waiting for many runs."""
        if not self.ledger.is_guided or self.budget_s == math.inf:
            return 1.0
        own = {self._participant.lookup_key(bucket) for bucket in self.opened}
        later = map(self._participant.lookup_key, self.later)
        waiting = {*later, *self._participant.scope.waiting(self._participant.call.environment)} - own
        return min(max(len(own) / (len(own) + len(waiting)), _GUIDED_SHARES[0]), _GUIDED_SHARES[1])

    def _first_candidates(self) -> list[Candidate]:
        participant, opened = self._participant, self.opened.values()
        previous = [info.previous for own in opened for info in own.infos.values() if info.previous]
        keys = [participant.lookup_key(bucket)[0] for bucket in self.opened]
        hints = filter(self.ledger.is_offered, hints_for(participant.call, keys, participant.scope.state.table.all()))
        most = min(_MOST_HINTS, (self._max_trials or 2 * _MOST_HINTS) // 2)
        return [*map(self.default_of, self.opened), *previous, *islice(hints, most)]

    def _independent_ranks(self) -> Sequence[int]:
        """Those that each time candidates of their own. There are none if every candidate must run on all."""
        strategy, ranks = self._participant.strategy, self._group.ranks
        if strategy is Strategy.BROADCAST or (len(ranks) == 1 and not self._participant.lockstep):
            return [self._group.rank]
        list_alike = all(len({info.digest for info in own.infos.values()}) == 1 for own in self.opened.values())
        return ranks if strategy is Strategy.PARALLEL and list_alike else []

    def _left_s(self) -> float:
        if self.budget_s == math.inf:
            return math.inf
        needed_s = sum(self.least_race_s(bucket) + self.check_s(bucket) for bucket in self.opened)
        least_s, most_s = (share * self.budget_s for share in _FINALS_SHARES)
        return self.deadline.left_s - min(max(needed_s, least_s), most_s)

    def _take(self, count: int, each_s: float) -> Work:
        """Until something has been learnt, there is always time for one, or a rerun might never get further."""
        if self._makes_way or (self._left_s() < each_s / 2 and self._has_tried_a_rival()):
            return {}
        return self.ledger.take(count)

    def _has_tried_a_rival(self) -> bool:
        return self.has_news or self.deadline.passed()

    def _tell(self, looks: list[Look], rank: int | None = None) -> None:
        self.ledger.tell(looks, rank)
        progress.listener.explored(looks)
        self.has_news |= any(look.candidate != self.default_of(look.bucket) for look in looks)

    def _answer(self, rank: int, question: Question) -> Answer:
        try:
            self._tell(question.looks, rank)
            if question.compiles_again or (len(self._group.ranks) > 1 and not question.shares_kernels):
                self._compile_s = question.launch_s or self._compile_s
            elif question.shares_kernels:
                self._compile_s = 0.0
            is_early = self.deadline.left_s >= _LATECOMERS_SHARE * self.budget_s
            self._makes_way |= question.is_awaited and is_early
            work = {} if self._error else self._take(question.wanted, question.launch_s)
        except Exception as error:  # of a space's `where`, perhaps on the thread that answers
            self._error, work = error, {}
        left_s = self._left_s() if self._has_tried_a_rival() else self.deadline.left_s
        is_over = self._makes_way or self._error is not None
        return Answer(work, 0 if is_over else left_s, dict(self.ledger.best_us), self.ledger.has_stalled)

    def _run_in_step(self) -> None:
        """All ranks launch the same batch, and each sample counts by the slowest of them."""
        started_s, done, each_s = now_s(), 0, 0.0
        while True:
            fits = self._left_s() / (2 * each_s + 1e-9) if done else 1
            if not (work := self._take(max(int(min(fits, GUIDED_BATCH, done)), 1), each_s)):
                return
            for bucket in self.opened:
                if self._left_s() <= 0 and self._has_tried_a_rival():
                    return
                if batch := [candidate for candidate, buckets in work.items() if bucket in buckets]:
                    self._tell([Look(c, bucket, outcome) for c, outcome in self._look_at(bucket, batch).items()])
            done += len(work)
            each_s = (now_s() - started_s) / done

    def _look_at(self, bucket: Bucket, batch: list[Candidate]) -> dict[Candidate, float | Failure]:
        if isinstance(timed_by := self.reopen(bucket, batch), Failure):
            return dict.fromkeys(batch, timed_by)
        lockstep = self._participant.lockstep
        race = GroupRace(self._group, self.deadline, lockstep=lockstep)
        race.enter(timed_by, whatever_it_takes=True)
        times_us, known_us = race.look_at(list(timed_by)), self.ledger.best_us.get(bucket, math.inf)
        best_us = min([known_us, *times_us.values()])
        again = [c for c, time_us in times_us.items() if self.rules.wants_second_sample(time_us, best_us)]
        times_us |= {c: min(time_us, times_us[c]) for c, time_us in race.look_at(again).items()}
        for candidate in sorted(times_us, key=times_us.__getitem__):
            if candidate in race.failures:
                continue
            if not self.rules.wants_check(times_us[candidate], known_us) or self._left_s() <= 0:
                break
            if (failure := joint_check(self._group, candidate, lockstep=lockstep).failure) is None:
                break
            race.disqualify(candidate, failure)
        unlisted = Failure(self._group.rank, "LookupError", "it isn't in the space of every rank", ())
        return {c: race.failures.get(c) or times_us.get(c, unlisted) for c in batch}


def _earlier(participant: Participant, bucket: Bucket) -> Entry | None:
    """Of a search that can go on. An entry that was tuned among other candidates has been withdrawn by now."""
    entry = participant.scope.state.table.find(participant.lookup_key(bucket))
    if entry is None or participant.scope.settings.retune or not entry.evidence.trials.rows:
        return None
    return entry


def _earlier_looks(participant: Participant) -> list[Look]:
    return participant.looks


def _count(participant: Participant, candidates: list[Candidate]) -> None:
    participant.scope.tried.setdefault(participant.call.op, {}).update(dict.fromkeys(candidates))
