"""A miss that a rank starts on by itself. Others join in if they come, or take over the picks if they come too late."""

import math
import random
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from disttune.cache import Entry
from disttune.comm import Channel, Meeting
from disttune.log import logger
from disttune.measure.reports import BucketInfo
from disttune.selection.participant import Participant
from disttune.selection.plan import Plan
from disttune.selection.scheduler import SLOW_LAUNCH_S
from disttune.serving.call import Candidate
from disttune.spec import DistributedTuningStrategy as Strategy
from disttune.spec.identity import digest
from disttune.spec.space import Bucket


class _Offer(NamedTuple):
    """How a bucket ended, for the ranks that weren't there."""

    entry: Entry | None
    given_up_because: str | None
    budget_s: float | None  # of the block

    def holds_under(self, budget_s: float | None) -> bool:
        """What is unfinished stays so for the whole group, but a block with another budget may finish it."""
        is_finished = self.given_up_because is None and self.entry is not None and self.entry.complete
        return is_finished or budget_s == self.budget_s


def describe_miss(participant: Participant, missing: Sequence[Bucket]) -> tuple[str, str]:
    """A subject that is equal on ranks with the same miss, and the same in words."""
    keys = [participant.lookup_key(bucket)[0] for bucket in missing]
    details = " ".join(filter(None, (keys[-1].inputs, keys[-1].options, *keys[-1].runners)))
    return digest(repr(keys)), f"tuning {participant.call.op!r} at {keys[-1].shapes} ({details})"


def expect_other_picks(participant: Participant, buckets: Sequence[Bucket]) -> None:
    """Not the whole group tunes these, so it comes to one pick for each when the block ends."""
    session = participant.scope.session
    if ranks := session.ranks_of(participant.group):
        session.lone.tuned.update((participant.lookup_key(bucket), ranks) for bucket in buckets)


def check_first_picks(participant: Participant, buckets: Sequence[Bucket]) -> None:
    """Where ranks have raced apart, each also checks the first of their picks, while it still has the inputs."""
    session, retune = participant.scope.session, participant.scope.settings.retune
    ranks, keys = session.ranks_of(participant.group), {bucket: participant.lookup_key(bucket) for bucket in buckets}
    entries = ((key, participant.entry_at(key)) for key in keys.values())
    own = {
        (key, retune): e for key, e in entries if e and len(e.evidence.ranks) < len(ranks) and not e.evidence.no_pick
    }
    if own:
        firsts = session.meetings(session.comm).firsts(ranks, own, f"tuning {participant.call.op!r}")
        for bucket, key in keys.items():
            if (key, retune) in firsts:
                participant.also_check(bucket, firsts[key, retune])


class OpenMiss:
    def __init__(self, participant: Participant, buckets: list[Bucket]) -> None:
        self._participant, self.buckets = participant, buckets
        comm = participant.scope.session.comm_for(participant.call.config)
        self._meetings = participant.scope.session.meetings(comm)
        self._group = sorted(comm.rank_of[process] for process in participant.group)
        self._compiled: list[Candidate] = []
        self._meeting: Meeting | None = None  # after an error, the one that it cut short

    @property
    def channel(self) -> Channel | None:
        """The ranks that may be waiting for this one."""
        return None if self._meeting is None else self._meeting.channel

    def settle(self, carry_out: Callable[[Plan], None]) -> None:
        """Races come before the checks of other ranks' picks, as those ranks may be about to meet for the rest."""
        left = self.buckets
        while left:
            if to_race := self._without_offers(left):
                done = self._meet(to_race, carry_out)
            else:
                done = [bucket for bucket in left if self._take_offer(bucket)]
            left = [bucket for bucket in left if bucket not in done]

    def _without_offers(self, buckets: list[Bucket]) -> list[Bucket]:
        self._meetings.mailbox.poll()
        offers = {bucket: self._meetings.results.get(self._name(bucket)) for bucket in buckets}
        budget_s = self._participant.scope.settings.budget_s
        return [bucket for bucket, offer in offers.items() if offer is None or not offer.holds_under(budget_s)]

    def _take_offer(self, bucket: Bucket) -> bool:
        entry, given_up_because, _ = self._meetings.results.pop(self._name(bucket))
        if given_up_because is None:
            return self._participant.take_over(bucket, entry)
        self._participant.give_up([bucket], given_up_because, 0, [bucket] if entry is None else [])
        return True

    def _offer(self, bucket: Bucket) -> _Offer | None:
        participant, scope = self._participant, self._participant.scope
        entry = participant.entry_at(lookup_key := participant.lookup_key(bucket))
        if entry is not None and scope.is_settled(lookup_key, entry, participant.rounding):
            return _Offer(entry, None, scope.settings.budget_s)
        if lookup_key in scope.given_up:
            return _Offer(entry, scope.session.summary.untuned[participant.call.op], scope.settings.budget_s)
        return None

    def _name(self, bucket: Bucket) -> Hashable:
        """A block that tunes again has no use for what the block around it has picked."""
        return self._participant.lookup_key(bucket), self._participant.scope.settings.retune

    def _meet(self, buckets: list[Bucket], carry_out: Callable[[Plan], None]) -> list[Bucket]:
        """Returns the buckets that this rank has tuned there."""
        participant, budget = self._participant, self._participant.scope.budget
        with self._meetings.attend(self._group, *describe_miss(participant, buckets)) as meeting:
            self._meeting = meeting
            notes = meeting.gather(
                lambda: self._first_launches(buckets),
                lambda candidates: self._launch(buckets[0], candidates, meeting),
                lambda: (budget.left_s, self._compiled),
            )
            done = []
            if notes is not None:
                self._note_members(meeting, buckets)
                budget_s = min((left_s for left_s, _ in notes.values()), default=budget.left_s)
                compiled_on = {candidate: rank for rank, (_, compiled) in notes.items() for candidate in compiled}
                participant.meeting, participant.postponed = meeting, ()
                try:
                    carry_out(Plan(meeting.channel, buckets, budget_s, compiled_on))
                finally:
                    participant.meeting = None
                done = [bucket for bucket in buckets if bucket not in participant.postponed]
            for bucket in done:
                self._meetings.results.pop(self._name(bucket), None)
                if offer := self._offer(bucket):
                    meeting.results[self._name(bucket)] = offer
        self._meeting = None
        return done

    def _note_members(self, meeting: Meeting, buckets: list[Bucket]) -> None:
        participant, op = self._participant, self._participant.call.op
        if len(meeting.channel.members) < len(self._group):
            expect_other_picks(participant, buckets)
        if len(meeting.channel.members) == 1:
            participant.scope.state.stats.of(op).tuned_alone += 1
            if not meeting.is_listed:
                message = "rank %d tunes %r alone: rank %d, which brings the group together, doesn't answer"
                participant.scope.notices.warn(("alone", op), message, participant.rank, op, self._group[0])
            logger.debug("rank %d tunes %r before any other rank has come", participant.rank, op)

    def _first_launches(self, buckets: list[Bucket]) -> list[Candidate]:
        """Under a budget or a limit there are none to share, as launches and samples must take turns."""
        participant, scope = self._participant, self._participant.scope
        if participant.strategy is not Strategy.PARALLEL or scope.budget.left_s < math.inf or scope.settings.max_trials:
            return []
        if scope.session.stages.tuned_earlier([participant.lookup_key(buckets[0])], f"tuning {participant.call.op!r}"):
            return []
        listed = self._open(buckets[0])
        # A space is usually a product, and the slowest to compile shouldn't all come last.
        return random.Random(0).sample(listed, len(listed))

    def _open(self, bucket: Bucket) -> list[Candidate]:
        """The candidates that are worth launching before the race. A failure is reported when the race starts."""
        info = self._participant.open_early(bucket)
        if not isinstance(info, BucketInfo) or info.held or info.pinned:
            return []
        if self._participant.prepare(dict.fromkeys(candidate.runner for candidate in info.listed)):
            return []
        # As in a race, the default runs first: it is the reference, and may set up what the others use.
        self._participant.warm([candidate for candidate in info.listed if candidate.is_fallback], math.inf)
        return [candidate for candidate in info.listed if not candidate.is_fallback]

    def _launch(self, bucket: Bucket, candidates: Iterator[Candidate], meeting: Meeting) -> None:
        participant, taken = self._participant, list[Candidate]()
        listed = set(participant.evaluator.tactics if meeting.is_host else self._open(bucket))

        def taking() -> Iterator[Candidate]:
            for candidate in filter(listed.__contains__, candidates):  # the race deals any other to a rank that has it
                taken.append(candidate)
                yield candidate

        started = time.monotonic()
        if listed:
            participant.evaluator.warm_each(taking())
        # Quick ones are dealt anew, or the rank that came first would have to time most of them.
        if time.monotonic() - started > SLOW_LAUNCH_S * len(taken):
            self._compiled += taken
