"""The check of a bucket's leader, made of every candidate: a wrong one that loses here may win on another device."""

import math
from collections.abc import Sequence

from disttune.cache.text import shapes_text
from disttune.comm import Apart, Channel
from disttune.comm.channel import blame
from disttune.measure.reports import CheckResult, Failure
from disttune.search.space import sampled
from disttune.selection.acceptance import joint_check
from disttune.selection.joining import is_implicit
from disttune.selection.participant import Participant
from disttune.selection.rank_group import RankGroup, UndeclaredCommunication
from disttune.selection.tune_call import participant_in, working
from disttune.serving.call import Call, Candidate
from disttune.session.findings import CheckAll, Finding, Verdict
from disttune.session.scope import Scope
from disttune.spec import DistributedTuningStrategy as Strategy
from disttune.spec.space import Bucket
from disttune.triton_internals.autotuner import REFUSALS

_POINTS = 128


class Checker(Participant):
    """It reads and changes no entry."""

    def __init__(self, call: Call, scope: Scope, check: CheckAll) -> None:
        group = participant_in(call, scope).group
        super().__init__(call, scope, Strategy.MERGE if call.config.collective else Strategy.INDEPENDENT, group)
        self._check = check

    def candidates_in(self, bucket: Bucket) -> list[Candidate] | Failure:
        self._check.done.add(self.lookup_key(bucket))
        if isinstance(evaluator := self._open_evaluator(bucket), Failure):
            return evaluator
        for runner, space in evaluator.listing.spaces:
            points = sampled(space, self._check.max_trials or _POINTS)
            evaluator.admit([Candidate.of(runner, point) for point in points])
        return list(evaluator.tactics)

    def launch_all(self, candidates: Sequence[Candidate]) -> dict[Candidate, Failure | None]:
        """Together, so that they compile on all cores."""
        results = self.warm(candidates, math.inf).results
        if not self.lockstep and not any(candidate.is_fallback for candidate in candidates):
            # The first mismatch elects the reference, which those before it must be compared with too.
            any(self.evaluator.mismatch(candidate) for candidate, failure in results.items() if failure is None)
        return results

    def note(self, bucket: Bucket, results: dict[Candidate | None, CheckResult]) -> None:
        call = self.call
        shapes = self.space.profile(bucket).get_opt_shapes()
        place = shapes_text(shapes) or str(call.kwargs.get("key", "this call"))  # a Triton kernel has only a key
        default = self._evaluator.named_default() if self._evaluator else ()
        for candidate, checked in results.items():
            tactic = "" if candidate is None else call.label(candidate, *default)
            self._check.findings.add(Finding(call.op, tactic, bucket, place, *self._verdict(candidate, checked)))

    def _verdict(self, candidate: Candidate | None, checked: CheckResult) -> tuple[Verdict, str]:
        if (failure := checked.failure) is None:
            reason = None if candidate and candidate.is_fallback else checked.skipped_because
            return (Verdict.PASSED, "") if reason is None else (Verdict.UNCHECKED, reason)
        kind = "" if failure.kind == "VerificationError" else f"{failure.kind}: "
        cause = f"{f'on rank {failure.rank}, ' if self.scope.world_size > 1 else ''}{kind}{failure.message}"
        if candidate is None or failure.kind == "CannotRestoreError":
            return Verdict.UNCHECKED, cause
        return Verdict.REFUSED if failure.kind in REFUSALS else Verdict.FAILED, cause


def check_call(call: Call, scope: Scope, check: CheckAll) -> None:
    """Each rank checks its own calls, on its own device. Only the ranks of a collective op do so together."""
    checker, doing = Checker(call, scope, check), f"checking the tactics of {call.op!r}"
    buckets = [bucket for bucket in checker.space.buckets() if checker.lookup_key(bucket) not in check.done]
    channel: Channel | None = None
    if checker.lockstep:
        rendezvous = scope.session.rendezvous(call.config)
        met = rendezvous.invite(doing, doing, buckets) if is_implicit(checker) else rendezvous.summon(doing, buckets)
        if isinstance(met, Apart):
            checker.note(checker.space.current, {None: CheckResult(None, f"its group didn't meet: {met.reason}")})
            return
        channel, buckets = met.channel, sorted(set().union(*met.notes))
    if not buckets:
        return
    try:
        with working(checker) as barred:
            rank_group = RankGroup(checker, checker.rank, channel, doing, barred)
            if not rank_group.leads:
                return rank_group.follow()
            for bucket in buckets:
                rank_group.ask_all(Checker.note, bucket, _results(rank_group, bucket, lockstep=checker.lockstep))
            rank_group.dismiss()
    except BaseException as error:
        if channel is not None:
            channel.mailbox.abort(channel.members, channel.address, blame(checker.rank, doing, error))
        raise


def _results(rank_group: RankGroup, bucket: Bucket, *, lockstep: bool) -> dict[Candidate | None, CheckResult]:
    """None stands for all candidates."""
    try:
        replies = list(rank_group.ask_all(Checker.candidates_in, bucket).values())
        if failure := next((reply for reply in replies if isinstance(reply, Failure)), None):
            return {None: CheckResult(failure)}
        own, *others = (reply for reply in replies if isinstance(reply, list))
        if not (candidates := [candidate for candidate in own if all(candidate in theirs for theirs in others)]):
            return {None: CheckResult(None, "no tactic is listed")}
        runners = list(dict.fromkeys(candidate.runner for candidate in candidates))
        if failure := next(filter(None, rank_group.ask_all(Checker.prepare, runners).values()), None):
            return {None: CheckResult(failure)}
        launches = rank_group.ask_all(Checker.launch_all, candidates).values()
        failures = {c: failure for results in launches for c, failure in results.items() if failure}
        return {
            c: CheckResult(failures[c]) if c in failures else joint_check(rank_group, c, lockstep=lockstep)
            for c in candidates
        }
    except UndeclaredCommunication as attempt:
        return {None: CheckResult(None, f"it communicates, and isn't tuned as a collective op: {attempt}")}
