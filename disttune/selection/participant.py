"""One rank's side of tuning a call: the orders that open, settle and record its buckets."""

import contextlib
import math
from collections.abc import Iterable, Sequence

from disttune import kernels
from disttune.cache import Entry, decode_tactic
from disttune.comm import Meeting
from disttune.isolation import stop_idle_worker
from disttune.measure import crashes
from disttune.measure.bucket_evaluator import BucketEvaluator, History
from disttune.measure.isolated_launcher import Isolation
from disttune.measure.reports import BucketInfo, CheckResult, Failure, Look, Outcome
from disttune.selection.member import Member
from disttune.selection.pin_check import PinCheck
from disttune.serving.call import Call, Candidate, LookupKey
from disttune.serving.lookup import is_unchecked
from disttune.serving.relisting import TacticTypeError
from disttune.session.scope import Scope
from disttune.session.shipping import pick_of
from disttune.spec import DistributedTuningStrategy
from disttune.spec.identity import digest
from disttune.spec.space import Bucket
from disttune.timing import DeviceLostError
from disttune.verify.state import CannotRestoreError

_FATAL = (DeviceLostError, TacticTypeError)


class Participant(Member[BucketEvaluator]):
    def __init__(self, call: Call, scope: Scope, strategy: DistributedTuningStrategy, group: Sequence[str]) -> None:
        self.call, self.scope, self.strategy, self.group = call, scope, strategy, group
        self.rounding = scope.settings.tuning_buckets if call.config.dynamic_tensor_specs else ()
        self.space = call.space(self.rounding)
        self._is_alone = strategy is DistributedTuningStrategy.INDEPENDENT or len(group) == 1
        super().__init__(scope.rank if self._is_alone else scope.session.comm_for(call.config).rank)
        self.lockstep = call.config.collective and len(group) > 1
        self._state = scope.state
        self._stats = scope.state.stats.of(call.op)
        self._history = History()
        self._pins = PinCheck(call, scope)
        self._lookup_key: LookupKey
        self._opened_early: BucketInfo | Failure | None = None
        self.meeting: Meeting | None = None  # the one that it is in, if ranks may have come too late for it
        self.looks: list[Look] = []  # its part of an exploration, which a later meeting goes on from
        self.postponed: Sequence[Bucket] = ()  # what that meeting has left for the next

    def lookup_key(self, bucket: Bucket) -> LookupKey:
        size = len(self.group) if self.call.config.collective else None
        return self.call.key(self.space, bucket), self.call.environment, size

    def entry_at(self, lookup_key: LookupKey) -> Entry | None:
        # A pick that this rank made for itself is no answer for a group.
        return self._state.table.find(lookup_key, own_too=self._is_alone)

    def settled_pick(self, bucket: Bucket) -> Candidate | str | None:
        """The pick that this scope has tuned or checked, a mark if there is none to measure, or else None."""
        lookup_key = self.lookup_key(bucket)
        if self._pins.is_due(lookup_key) and lookup_key not in self.scope.given_up:
            return None
        entry, pinned = self.entry_at(lookup_key), self.pinned_pick(lookup_key)
        if pinned is not None and self.lockstep:
            return pinned
        # The measured pick comes first: a rank with a pin measures too if another of its group has none.
        if entry is not None and not entry.evidence.no_pick and self.scope.is_settled(lookup_key, entry, self.rounding):
            return self.call.picked_in(entry)
        return "given up" if lookup_key in self.scope.given_up else pinned and "pinned"

    def pinned_pick(self, lookup_key: LookupKey) -> Candidate | None:
        return self._pins.checked(lookup_key)

    def served_picks(self, buckets: Sequence[Bucket]) -> list[Candidate | None]:
        entries = (self._state.table.find(self.lookup_key(bucket)) for bucket in buckets)
        return list(map(self._pick_in, entries))

    def check_alone(self, bucket: Bucket) -> None:
        """Settle a loaded entry if it was tuned among today's candidates and its pick still matches the default."""
        if self._pins.is_due(self.lookup_key(bucket)) and self._check_pin_alone(bucket):
            return
        if self._usable_entry(self.lookup_key(bucket)) is None:
            return
        try:
            info = self.open(bucket)
            if isinstance(info, Failure):
                # Dropping it would part this rank from the others, which may have had room to check theirs.
                self._warn("unchecked", "the loaded entries for %r are used unchecked: %s", self.call.op, info)
                self.keep()
            elif info.held is not None and (self._has_checked(info.held) or self.uphold(self.verify(info.held))):
                self.keep()
        finally:
            self.close()

    def take_over(self, bucket: Bucket, entry: Entry) -> bool:
        """Keep what other ranks of the group have just tuned, if this one lists the same and the pick passes here."""
        self.adopt([entry])
        try:
            pick = info.held if isinstance(info := self.open(bucket), BucketInfo) else None
            if pick and self.prepare([pick.runner]) is None and self.uphold(self.verify(pick), "other ranks'"):
                self.keep()
                self.scope.session.summary.note(entry, tuned=True)  # later stages ask this rank for its group's
                return True
            self._state.table.drop(self._lookup_key)
            return False
        finally:
            self.close()
            if not entry.complete:  # an outer block may still finish it
                self.scope.fresh.discard(entry.tuning_id)

    def also_check(self, bucket: Bucket, entry: Entry) -> None:
        """This rank has a pick already. If that of `entry` passes here too, the group may end the block with it."""
        pick, lone = self.call.picked_in(entry), self.scope.session.lone
        if lone.has_passed(entry):
            return
        try:
            if isinstance(info := self.open(bucket), BucketInfo) and self._was_tuned_among(entry, info.digest):
                checked = self.verify(pick) if self.prepare([pick.runner]) is None else None
                if checked and checked.failure is None and checked.default in (None, pick):
                    lone.note_pass(entry)
        finally:
            self.close()

    def _check_pin_alone(self, bucket: Bucket) -> bool:
        try:
            if isinstance(info := self.open(bucket), Failure):
                self._warn("unchecked", "the pin of %r is used unchecked: %s", self.call.op, info)
                self._pins.check(self._lookup_key, self.space.profile(bucket), None)
            return self.keep_pin()
        finally:
            self.close()

    def keep_pin(self) -> bool:
        """Run the open bucket's pinned tactic once, so that it is compiled. False if the bucket needs measuring."""
        pinned, table = self.pinned_pick(self._lookup_key), self._state.table
        if pinned is None:
            return False
        mark = self._lookup_key, pinned.text
        if self._evaluator is not None and (self.lockstep or mark not in table.already_run):
            if failure := self._evaluator.run_here(pinned):
                self._pins.fail(self._lookup_key, failure)
                return False
            table.already_run.add(mark)
        kernels.record_pick(self._launched_by(pinned), None)
        self.close()
        self._pins.accept(self._lookup_key, self.group if self.lockstep else ())
        return True

    def open_early(self, bucket: Bucket) -> BucketInfo | Failure:
        """Before the group is complete. Its order to open this bucket will find it open."""
        self._opened_early = self.open(bucket)
        return self._opened_early

    def open(self, bucket: Bucket) -> BucketInfo | Failure:
        info, self._opened_early = self._opened_early, None
        if info is not None and self._lookup_key == self.lookup_key(bucket):
            return info
        if isinstance(evaluator := self._open_evaluator(bucket), Failure):
            return evaluator
        lookup_key, listing = self._lookup_key, evaluator.listing.digest
        previous, held = self._state.table.find(lookup_key), self._usable_entry(lookup_key)
        if previous is not None and not self._was_tuned_among(previous, listing):
            self._withdraw(previous)
        if held is not None and not self._was_tuned_among(held, listing):
            held = None
        picks = map(self._pick_in, (held, previous))
        tuned_at_us = previous.tuned_at_us if previous else 0
        pinned = self._pins.check(lookup_key, self.space.profile(bucket), evaluator)
        return BucketInfo(
            list(evaluator.tactics), listing, digest(repr(lookup_key)), next(picks), next(picks), tuned_at_us, pinned
        )

    def _open_evaluator(self, bucket: Bucket) -> BucketEvaluator | Failure:
        self.close()
        self._lookup_key = self.lookup_key(bucket)
        note = self.scope.session.note_work
        note(f"building inputs for {self.call.op!r}")
        try:
            self._evaluator = BucketEvaluator(
                self.call, self.space, bucket, self.rank, self.lockstep, note, self._isolation(), self._history
            )
        except _FATAL:
            raise
        except Exception as error:
            return Failure.of(self.rank, error)
        return self._evaluator

    def is_open(self, bucket: Bucket) -> bool:
        return self._evaluator is not None and self._evaluator.bucket == bucket

    def prepare(self, runners: Iterable[str]) -> Failure | None:
        try:
            self.evaluator.prepare(runners)
        except _FATAL:
            raise
        except Exception as error:
            return Failure.of(self.rank, error)
        return None

    def uphold(self, checked: CheckResult, whose: str = "loaded") -> bool:
        """Whether the open bucket's loaded entry stands. Code that no version covers may have changed since."""
        entry = self.entry_at(self._lookup_key)
        assert entry is not None
        pick = self.call.picked_in(entry)
        # Where only today's data or memory allows no check, the one that it passed then still counts.
        is_barred = checked.failure is not None and checked.failure.kind == CannotRestoreError.__name__
        if is_barred or (checked.failure is None and (checked.default in (None, pick) or checked.may_pass)):
            self._state.table.already_run.add((self._lookup_key, pick.text))
            return True
        cause = checked.failure or checked.skipped_because
        self._warn("broken", "the %s pick for %r fails, so it is tuned again: %s", whose, self.call.op, cause)
        self._withdraw(entry)
        return False

    def _has_checked(self, pick: Candidate) -> bool:
        return (self._lookup_key, pick.text) in self._state.table.already_run

    def keep(self) -> None:
        """The open bucket's entry stands."""
        entry = self.entry_at(self._lookup_key)
        assert entry is not None
        kernels.record_pick(self._launched_by(self.call.picked_in(entry)), pick_of(entry))
        self.close()
        # Lookups take the newest entry, which may be one that this rank once tuned for itself.
        served = self._state.table.find(self._lookup_key) or entry
        if served is not entry or (self.rounding and entry.round_up_to != self.rounding):
            entry = entry._replace(
                strategy=entry.strategy if served is entry else self.strategy.value,
                round_up_to=self.rounding or entry.round_up_to,
                tuned_at_us=self.scope.stamp_after(max(entry.tuned_at_us, served.tuned_at_us)),
            )
            self._state.table.put([entry])
            self.scope.session.journal([entry])
        self._settle(entry, tuned=False)

    def record(self, outcome: Outcome, journals: bool, keeps_own: bool) -> list[Entry]:
        """End the bucket with a pick. Returns the entries of ops that were tuned inside its tactics."""
        if keeps_own:
            self.keep()
            return self.scope.take_inner_entries()
        launched = {} if outcome.evidence.no_pick else self._launched_by(outcome.winner)
        self.close()
        key, environment, group_size = self._lookup_key
        entry = Entry(
            key, environment, self._owner(), group_size, self.call.identity_of(outcome.winner), outcome.winner.tactic,
            self.call.runner_versions, outcome.candidates, outcome.strategy, outcome.complete, self.rounding,
            outcome.tuned_at_us, outcome.tuning_id, outcome.parts, outcome.evidence,
        )  # fmt: skip
        kernels.record_pick(launched, pick_of(entry))
        self._state.table.put([entry])
        self._state.table.already_run.add((self._lookup_key, outcome.winner.text))
        if journals:
            self.scope.session.journal([entry])
        self._settle(entry, tuned=True)
        if not outcome.evidence.no_pick:
            self._stats.tuned += 1
            self._report(outcome)
        return self.scope.take_inner_entries()

    def adopt(self, entries: list[Entry]) -> None:
        """Entries that other ranks have made in this block, without this one."""
        self._opened_early = None  # it may hold one now
        self._state.table.put(entries)
        self.scope.fresh.update(entry.tuning_id for entry in entries)

    def give_up(self, buckets: Sequence[Bucket], reason: str, failures: int, drop: Sequence[Bucket]) -> None:
        """End without a new entry. This scope won't try these buckets again, but the next one will."""
        self.close()
        self.scope.given_up.update(map(self.lookup_key, buckets))
        for bucket in drop:
            if self._pick_in(self._state.table.find(lookup_key := self.lookup_key(bucket))):
                self._state.table.drop(lookup_key)
        self._stats.untuned += len(buckets)
        self._stats.failures += failures
        self.scope.session.summary.untuned[self.call.op] = reason
        self._state.notices.said(("miss", self.call.op))
        self._warn(reason.partition(":")[0], "%r is left untuned, because %s", self.call.op, reason)

    def is_awaited(self) -> bool:
        return self.meeting is not None and self.meeting.has_latecomers()

    def postpone(self, buckets: Sequence[Bucket]) -> None:
        self.postponed = buckets

    def close(self, *, quietly: bool = False) -> None:
        self._opened_early = None
        evaluator, self._evaluator, self.local_race = self._evaluator, None, None
        if evaluator is not None:
            self._stats.samples += evaluator.samples
            with contextlib.suppress(*((Exception,) if quietly else ())):
                evaluator.close()

    def _pick_in(self, entry: Entry | None) -> Candidate | None:
        return None if entry is None or entry.evidence.no_pick else self.call.picked_in(entry)

    def _launched_by(self, pick: Candidate) -> kernels.Launched:
        return self._evaluator.launched_by(pick) if self._evaluator is not None and kernels.is_recording() else {}

    def _isolation(self) -> Isolation | None:
        timeout_s = self.call.config.timeout_s or self._state.isolate_s or crashes.isolation_s()
        if timeout_s is None:
            return None
        if self.call.config.collective:
            self._lose_isolation("it is collective")
            return None
        self.scope.cleanups.callback(stop_idle_worker)
        return Isolation(timeout_s, self._lose_isolation)

    def _lose_isolation(self, reason: str) -> None:
        self._stats.not_isolated += 1
        self._warn("not isolated", "%r runs in this process and its timeout is off, because %s", self.call.op, reason)

    def _withdraw(self, entry: Entry) -> None:
        """Serving can't tell that it is stale or broken, so it leaves the file too, even if nothing replaces it."""
        self._state.table.drop(self._lookup_key)
        self.scope.session.summary.withdrawn.add((entry.storage_key, entry.tuning_id))

    def _usable_entry(self, lookup_key: LookupKey) -> Entry | None:
        entry = self.entry_at(lookup_key)
        if entry is None or entry.runner_versions != self.call.runner_versions or is_unchecked(entry, self.call.config):
            return None
        settings = self.scope.settings
        may_try_more = (settings.max_trials or 0) > (entry.evidence.max_trials or math.inf)
        if entry.tuning_id not in self.scope.fresh and (settings.retune or may_try_more or not entry.complete):
            return None
        return entry

    def _was_tuned_among(self, entry: Entry, listing: str) -> bool:
        recorded = entry.candidates.get(str(self.rank))
        if listing != recorded and (recorded is not None or listing not in entry.candidates.values()):
            return False
        try:
            decode_tactic(entry.tactic)
        except LookupError:
            return False
        return entry.runner_versions == self.call.runner_versions and entry.runner in self.call.identities

    def _owner(self) -> int | None:
        if self.strategy is not DistributedTuningStrategy.INDEPENDENT:
            return None
        replaced = self._state.table.find(self._lookup_key)
        return self.rank if self.scope.world_size > 1 else None if replaced is None else replaced.rank

    def _settle(self, entry: Entry, *, tuned: bool) -> None:
        if entry.group_size is not None:
            self._state.table.note_acceptance({entry.tuning_id: frozenset(self.group)})
        self.scope.session.lone.note_pass(entry)
        self.scope.settle(self._lookup_key, entry, tuned=tuned)

    def _report(self, outcome: Outcome) -> None:
        evidence, op = outcome.evidence, self.call.op
        self._stats.failures += len(evidence.failures)
        if evidence.failures:
            first = evidence.failures[0]
            cause = Failure(first.rank or 0, first.kind, first.message, ())
            name = Candidate(first.runner, "", first.tactic)
            self._warn("failures", "some candidates for %r were skipped, such as %s: %s", op, name, cause)
        if not outcome.complete and not evidence.kept_default:
            self._warn("the budget ran out", "the budget ran out, so %r keeps the best tactic found so far", op)
        if evidence.kept_default:
            self._stats.unverified += 1
            message = "%r keeps its default, as its other candidates are unverified: %s"
            self._warn("unverified", message, op, evidence.unverified_because)

    def _warn(self, topic: str, message: str, *args: object) -> None:
        self.scope.notices.warn((topic, self.call.op), message, *args)
