"""The leader's steps in tuning a bucket, whatever the strategy."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from disttune.cache import Entry, Evidence, StorageKey, merge_into
from disttune.comm import DistributedError
from disttune.comm.errors import list_by_state
from disttune.measure.budget import Deadline, now_s
from disttune.measure.reports import BucketInfo, Failure, Outcome
from disttune.selection.acceptance import Acceptance, Terms, joint_check
from disttune.selection.evidence import evidence_of, typical
from disttune.selection.group_race import GroupRace
from disttune.selection.kernel_transfer import send_kernels
from disttune.selection.participant import Participant
from disttune.selection.rank_group import RankGroup
from disttune.selection.scheduler import FINALISTS, ParallelScheduler
from disttune.serving.call import Candidate
from disttune.spec import FALLBACK, DistributedTuningStrategy
from disttune.spec.space import Bucket
from disttune.verify.state import CannotRestoreError

OUT_OF_TIME = "the budget ran out"


class OpenBucket(NamedTuple):
    bucket: Bucket
    infos: dict[int, BucketInfo]  # by rank
    timed_by: dict[Candidate, Sequence[int]]  # the candidates in the order to try them, with the ranks that time each
    started: float


class Search(NamedTuple):
    acceptance: Acceptance  # of the race that decides
    failures: dict[Candidate, Failure]  # of candidates that never reached it
    tried: int
    notes: Mapping[str, Any] = {}  # for the evidence
    earlier_us: Mapping[Candidate, float] = {}  # the times that were taken before that race


class Coordinator:
    def __init__(
        self, rank_group: RankGroup, participant: Participant, deadline: Deadline, compiled_on: Mapping[Candidate, int]
    ) -> None:
        self.rank_group, self.participant, self.deadline = rank_group, participant, deadline
        self._compiled_on = compiled_on
        self._deals = participant.strategy is DistributedTuningStrategy.PARALLEL and len(rank_group.ranks) > 1

    def adopt_from_earlier_stages(self, buckets: Sequence[Bucket]) -> None:
        """They count as loaded entries, so every rank checks them before it keeps them."""
        participant, op = self.participant, self.participant.call.op
        if participant.call.config.collective or participant.strategy is DistributedTuningStrategy.INDEPENDENT:
            return
        lookup_keys = list(map(participant.lookup_key, buckets))
        if entries := participant.scope.session.stages.tuned_earlier(lookup_keys, f"tuning {op!r}"):
            self.rank_group.ask_all(Participant.adopt, entries)

    def makes_way(self, buckets: Sequence[Bucket]) -> bool:
        """If more ranks have come for this miss, `buckets` are left to a new meeting, which has those ranks too."""
        is_partial = len(self.rank_group.ranks) < len(self.participant.group) and self.participant.meeting is not None
        if not is_partial or not any(self.rank_group.ask_all(Participant.is_awaited).values()):
            return False
        self.rank_group.ask_all(Participant.postpone, buckets)
        return True

    def open(self, bucket: Bucket) -> OpenBucket | None:
        """None if the bucket is pinned, or has been given up."""
        started = now_s()
        replies = self.rank_group.ask_all(Participant.open, bucket)
        infos = {rank: reply for rank, reply in replies.items() if isinstance(reply, BucketInfo)}
        if failure := _first_failure(replies):
            is_barred = failure.kind == CannotRestoreError.__name__
            unbuilt = f"building its inputs or listing its tactics failed: {failure}"
            self.give_up([bucket], f"its trials couldn't be undone: {failure.message}" if is_barred else unbuilt)
        elif self.participant.lockstep and any(info.pinned for info in infos.values()):
            self._agree_on_pin(bucket, infos)
        elif obstacle := self._prepare(infos, timed_by := self._candidates(infos)):
            self.give_up([bucket], obstacle)
        else:
            return OpenBucket(bucket, infos, timed_by, started)
        return None

    def conclude(self, opened: OpenBucket, search: Search, winner: Candidate | None) -> None:
        bucket, race = opened.bucket, search.acceptance.race
        failures = search.failures | race.failures
        if winner is None and not race.complete:
            if "trials" in search.notes and not self._with_one_pick([bucket]):  # or the next run would start over
                self._record(opened, search._replace(failures=failures), None)
            self.give_up([bucket], OUT_OF_TIME, len(failures))
        elif winner is None:
            candidate, cause = next(iter(failures.items()))
            self.give_up([bucket], f"all its candidates failed: {candidate}: {cause}", len(failures), keep=False)
        elif not race.complete and self.participant.scope.settings.retune and self._with_one_pick([bucket]):
            self.give_up([bucket], f"{OUT_OF_TIME}: it keeps its earlier pick", len(failures))
        else:
            self._record(opened, search._replace(failures=failures), winner)

    def _prepare(self, infos: dict[int, BucketInfo], timed_by: dict[Candidate, Sequence[int]]) -> str | None:
        """Returns why the bucket can't be raced, if it can't."""
        if not timed_by:
            some = any(info.listed for info in infos.values())
            return "its ranks have no tactic in common" if some else "its runners list no tactic"
        held = {info.held for info in infos.values()}
        if self.deadline.passed() and (None in held or len(held) > 1):
            return OUT_OF_TIME
        runners = list(dict.fromkeys(candidate.runner for candidate in timed_by))
        failure = _first_failure(self.rank_group.ask_all(Participant.prepare, runners))
        return failure and f"preparing it failed: {failure}"

    def _agree_on_pin(self, bucket: Bucket, infos: dict[int, BucketInfo]) -> None:
        if len({info.pinned for info in infos.values()}) > 1:
            uses = {rank: str(info.pinned or "no pin that it can use") for rank, info in infos.items()}
            raise DistributedError(
                f"the ranks of the collective op {self.participant.call.op!r} aren't pinned alike in bucket "
                f"{bucket}, so they would run different tactics: pin the whole op, or unpin it. {list_by_state(uses)}"
            )
        self.rank_group.ask_all(Participant.keep_pin)

    def give_up(self, buckets: Sequence[Bucket], reason: str, failures: int = 0, *, keep: bool = True) -> None:
        # Ranks with different entries must not be left with them. Equal ones are better than the fallback.
        kept = self._with_one_pick(buckets) if keep else set()
        self.rank_group.ask_all(Participant.give_up, buckets, reason, failures, [b for b in buckets if b not in kept])

    def _with_one_pick(self, buckets: Sequence[Bucket]) -> set[Bucket]:
        views = zip(*self.rank_group.ask_all(Participant.served_picks, buckets).values(), strict=True)
        return {bucket for bucket, seen in zip(buckets, views, strict=True) if None not in seen and len(set(seen)) == 1}

    def _candidates(self, infos: dict[int, BucketInfo]) -> dict[Candidate, Sequence[int]]:
        listers: dict[Candidate, list[int]] = {}
        for rank, info in infos.items():
            if self.participant.strategy is not DistributedTuningStrategy.BROADCAST or rank == self.rank_group.rank:
                for candidate in info.listed:
                    listers.setdefault(candidate, []).append(rank)
        common = {candidate: ranks for candidate, ranks in listers.items() if len(ranks) == len(infos)}
        entered = common if common or self.participant.lockstep else listers
        # If the budget ends the search early, it should at least have compared these.
        previous = {info.previous for info in infos.values()}
        order = sorted(entered, key=lambda candidate: (not candidate.is_fallback, candidate not in previous))
        return {candidate: entered[candidate] for candidate in order}

    def reuse(self, opened: OpenBucket) -> bool:
        """Where the ranks that have an entry agree, and the others have none, that pick is tried on all."""
        _, infos, timed_by, _ = opened
        picks = {info.held or info.previous for info in infos.values()} - {None}
        holders = [rank for rank, info in infos.items() if info.held]
        if not holders or len(picks) > 1 or any(o.previous and not o.held for o in infos.values()):
            return False
        pick = infos[holders[0]].held
        assert pick is not None
        if len(holders) == len(infos):
            checked = joint_check(self.rank_group, pick, lockstep=self.participant.lockstep)
            if not all(self.rank_group.ask_all(Participant.uphold, checked).values()):
                return False
            self.rank_group.ask_all(Participant.keep)
            return True
        if pick not in timed_by:
            return False
        race = GroupRace(self.rank_group, self.deadline, lockstep=self.participant.lockstep)
        race.enter({pick: timed_by[pick]})
        if (acceptance := Acceptance(race)).decide() != pick:
            return False
        self._record(opened, Search(acceptance, {}, 1), pick, holders)
        return True

    def search(self, opened: OpenBucket) -> Search:
        return self._search(self._acceptance(opened, self.deadline), opened.timed_by, self._compiled_on)

    def search_among(self, opened: OpenBucket, deadline: Deadline, compiled_on: Mapping[Candidate, int]) -> Search:
        """For an exploration's finalists, best first. However late it is, the best one meets the default."""
        acceptance, timed_by = self._acceptance(opened, deadline), opened.timed_by
        rivals = [candidate for candidate in timed_by if candidate != acceptance.race.default]
        if self._deals and len(rivals) > FINALISTS:
            return self._search(acceptance, timed_by, compiled_on)
        if self._deals:
            send_kernels(self.rank_group, {c: compiled_on[c] for c in rivals if c in compiled_on}, timed_by)
        acceptance.race.enter(
            {c: ranks for c, ranks in timed_by.items() if c not in rivals[1:]}, whatever_it_takes=True
        )
        if deadline.passed() and rivals[1:]:
            acceptance.race.complete, timed_by = False, {}
        return self._search(acceptance, timed_by, compiled_on)

    def _acceptance(self, opened: OpenBucket, deadline: Deadline) -> Acceptance:
        default = next((candidate for candidate in opened.timed_by if candidate.is_fallback), None)
        race = GroupRace(self.rank_group, deadline, default, lockstep=self.participant.lockstep)
        return Acceptance(race, self.terms(opened.bucket))

    def _search(
        self, acceptance: Acceptance, timed_by: Mapping[Candidate, Sequence[int]], compiled_on: Mapping[Candidate, int]
    ) -> Search:
        race = acceptance.race
        if not self._deals:
            race.enter(timed_by)
            return Search(acceptance, {}, len(race.tried))
        owners = self.participant.scope.session.owners.setdefault((self.participant.call.op, race.rank_group.ranks), {})
        owners.update(compiled_on)
        scheduler = ParallelScheduler(acceptance, timed_by, owners)
        scheduler.run()
        screened_us = {candidate: measurement.median_us for candidate, measurement in scheduler.screened.items()}
        return Search(acceptance, scheduler.failures, len(scheduler.tried | race.tried), {}, screened_us)

    def terms(self, bucket: Bucket) -> Terms:
        call = self.participant.call
        if not call.traits.is_ready_made:
            return Terms()
        terms = Terms(
            call.traits.min_gain(bucket, call.device.type), Candidate.of(call.names[0], call.traits.default_equivalent)
        )
        if len(bucket) != 1:
            return terms
        # Not below half: those who name buckets far apart run few counts between them.
        below = max([bucket[0] // 2, *(size for size in self.participant.space.axes()[0] if size < bucket[0])])
        return terms._replace(small_size=below + 1) if below + 1 < bucket[0] else terms

    def _record(
        self, opened: OpenBucket, search: Search, winner: Candidate | None, holders: Sequence[int] = ()
    ) -> None:
        (bucket, infos, _, started), (acceptance, failures, tried, notes, earlier_us) = opened, search
        # Ranks with the same key and device make the same entry, and the first of them journals it.
        writers = {info.storage_key: rank for rank, info in reversed(infos.items()) if rank not in holders}
        listed = dict.fromkeys(candidate for info in infos.values() for candidate in info.listed)
        evidence = evidence_of(acceptance, winner, failures, listed, all_are_finalists=self._deals) | {
            "ranks": list(self.rank_group.ranks),
            "timer": self.participant.evaluator.describe_timer(),
            "tried": tried,
            "tuning_s": round(now_s() - started, 4),
        }
        evidence |= notes
        if not holders:  # or only their pick was timed
            evidence |= typical({**earlier_us, **{m.config: m.median_us for m in acceptance.race.measurements()}})
        if bucket:
            evidence["sizes"] = list(map(list, self.participant.space.extent(bucket)))
        if named := self.participant.evaluator.named_default():
            evidence["default_tactic"] = named[0]
        outcome = Outcome(
            winner or Candidate.of(self.participant.call.names[0], FALLBACK),
            self.participant.strategy.value,
            acceptance.race.complete and not acceptance.checked.may_pass,  # so that the next run tries again
            {str(rank): info.digest for rank, info in infos.items()},
            self.participant.scope.stamp_after(max(info.previous_at_us for info in infos.values())),
            uuid.uuid4().hex[:16],
            len(writers),
            Evidence(evidence),
        )
        orders = {rank: (outcome, rank in writers.values(), rank in holders) for rank in infos}
        inner: dict[StorageKey, Entry] = {}
        for entries in self.rank_group.ask(Participant.record, orders).values():
            merge_into(inner, entries)
        if inner and len(infos) > 1:
            self.rank_group.ask_all(Participant.adopt, list(inner.values()))


def _first_failure(replies: dict[int, Any]) -> Failure | None:
    return next((reply for reply in replies.values() if isinstance(reply, Failure)), None)
