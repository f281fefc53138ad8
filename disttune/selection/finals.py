"""After an exploration: each bucket's best candidates are raced and checked, as a short list would be."""

import math
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import Any

from disttune.cache.trials import pack
from disttune.measure.budget import Deadline, now_s
from disttune.measure.reports import Failure, Look
from disttune.selection.coordinator import OUT_OF_TIME, Search
from disttune.selection.exploration import Exploration
from disttune.selection.participant import Participant
from disttune.selection.scheduler import FINALISTS
from disttune.serving.call import Candidate
from disttune.spec.space import Bucket

_MOST = 12  # in a race, apart from the default
_WITHIN = 1.5  # times the best one's time
_LAUNCHES_EACH = 12  # what a close race may take
_GRACE = 0.05  # of a budget: a bucket that got no pick would lose its trials too
_FAILURES_KEPT = 32  # with their messages, after a guided search. Its trials name the others


def decide_each(exploration: Exploration) -> Iterator[Bucket]:
    """Settles the explored buckets, and yields each one before it starts on it."""
    coordinator, buckets = exploration.coordinator, list(exploration.opened)
    if exploration.rules.is_guided:  # its checks have seen few candidates, and shouldn't bind the last one
        coordinator.rank_group.ask_all(Participant.close)
    grace_s = _GRACE * exploration.budget_s
    last = Deadline(max(exploration.deadline.left_s, 0) + grace_s)
    shares = {bucket: exploration.least_race_s(bucket) for bucket in buckets}
    even = sum(shares.values()) / len(buckets) or 1.0
    started_s = min(opened.started for opened in exploration.opened.values())
    each_s = (now_s() - started_s) / len(buckets)
    for position, bucket in enumerate(buckets):
        if position and last.passed():
            coordinator.give_up(buckets[position:], OUT_OF_TIME)
            return
        yield bucket
        # A run that has only races left finishes some, where equal shares might never finish any.
        later = [b for b in buckets[position + 1 :] if exploration.has_news or not exploration.ledger.ranking(b)]
        share = (shares[bucket] + even) / sum(shares[b] + even for b in (bucket, *later))
        for_races_s = exploration.deadline.left_s - sum(map(exploration.check_s, (bucket, *later)))
        limit_s = max(share * for_races_s, min(shares[bucket], share * last.left_s))
        _decide(exploration, bucket, Deadline(limit_s), each_s)


def _decide(exploration: Exploration, bucket: Bucket, deadline: Deadline, explored_s: float) -> None:
    coordinator, ledger = exploration.coordinator, exploration.ledger
    opened = exploration.opened[bucket]._replace(started=now_s() - explored_s)
    ranking, times_us = ledger.ranking(bucket), dict(ledger.times_us[bucket])
    previous, is_cut_short = {info.previous for info in opened.infos.values()}, False
    while True:
        finalists = _finalists(exploration, bucket, ranking, deadline)
        if isinstance(timed_by := exploration.reopen(bucket, finalists), Failure):
            coordinator.give_up([bucket], f"building its inputs again failed: {timed_by}")
            return
        search = coordinator.search_among(opened._replace(timed_by=timed_by), deadline, ledger.owners)
        winner, race = search.acceptance.decide(), search.acceptance.race
        failures = search.failures | race.failures
        outcomes = {m.config: m.median_us for m in race.measurements()} | failures
        ledger.tell(Look(candidate, bucket, outcome) for candidate, outcome in outcomes.items())
        # A finalist that was dropped may have kept better ones than the winner out of the race.
        dropped = {*failures, *race.set_aside, *(c for c in finalists if c not in timed_by)}
        ranking = [candidate for candidate in ranking if candidate not in dropped]
        next_us = next((times_us[c] for c in ranking if c not in finalists), math.inf)
        if not dropped or next_us >= (math.inf if winner is None else times_us.get(winner, math.inf)):
            break
        if deadline.passed():
            is_cut_short = True
            # However late it is, a rerun doesn't give up an earlier pick for the default without a race.
            ranking = [c for c in ranking if c in previous and c not in race.tried and not c.is_fallback]
            if not ranking or (winner is not None and not winner.is_fallback):
                break
    race.complete &= exploration.is_finished and not is_cut_short
    failures = _sample_of(ledger.failures[bucket]) if ledger.is_guided else ledger.failures[bucket]
    notes = _notes(exploration, bucket, is_complete=race.complete)
    search = Search(search.acceptance, failures, ledger.tried_in(bucket), notes, ledger.times_us[bucket])
    coordinator.conclude(opened, search, winner)


def _finalists(
    exploration: Exploration, bucket: Bucket, ranking: list[Candidate], deadline: Deadline
) -> list[Candidate]:
    times_us, default = exploration.ledger.times_us[bucket], exploration.default_of(bucket)
    rivals = [candidate for candidate in ranking if not candidate.is_fallback]
    best_us = times_us[rivals[0]] if rivals else 0.0
    close = max(sum(times_us[candidate] <= _WITHIN * best_us for candidate in rivals), FINALISTS)
    affordable = deadline.left_s / (_LAUNCHES_EACH * best_us / 1e6 + 1e-9)
    count = max(int(min(close, affordable, _MOST if exploration.is_finished else FINALISTS)), 1)
    equivalent = exploration.coordinator.terms(bucket).default_equivalent
    has_default = (default.is_fallback or not rivals) and times_us.get(default) != math.inf
    chosen = [default] * has_default + rivals[:count] + [c for c in rivals if c == equivalent]
    return list(dict.fromkeys(chosen))


def _sample_of(failures: dict[Candidate, Failure]) -> dict[Candidate, Failure]:
    """Some of every kind, as a crash must stay on record."""
    kinds = dict.fromkeys(failure.kind for failure in failures.values())
    by_kind = ([c for c, failure in failures.items() if failure.kind == kind] for kind in kinds)
    kept = set(list(filter(None, chain.from_iterable(zip_longest(*by_kind))))[:_FAILURES_KEPT])
    return {candidate: failure for candidate, failure in failures.items() if candidate in kept}


def _notes(exploration: Exploration, bucket: Bucket, *, is_complete: bool) -> dict[str, Any]:
    ledger, notes = exploration.ledger, dict[str, Any]()
    if ledger.offers[bucket].listing.spaces:
        notes["listed"] = None
    if ledger.is_at_limit:
        notes["max_trials"] = exploration.coordinator.participant.scope.settings.max_trials
    if not is_complete and bucket in exploration.extended:
        notes["extends"] = True
    if ledger.is_guided or not is_complete:
        notes["trials"] = pack(ledger.trials(bucket, will_go_on=not is_complete))
    return notes
