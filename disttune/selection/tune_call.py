"""The whole tuning of one call, in six phases. docs/internals.md walks through it."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence

from disttune import kernels
from disttune.comm import DistributedError, Peers
from disttune.comm.channel import blame
from disttune.comm.traffic import Barred, communication_barred, refuse_if_barred
from disttune.measure import crashes, progress
from disttune.measure.budget import Deadline
from disttune.selection.coordinator import OUT_OF_TIME, Coordinator
from disttune.selection.exploration import Exploration, is_worth_exploring
from disttune.selection.finals import decide_each
from disttune.selection.joining import go_on_alone, is_implicit, join, meets_at_every_call
from disttune.selection.open_miss import OpenMiss, check_first_picks
from disttune.selection.participant import Participant
from disttune.selection.plan import Plan
from disttune.selection.rank_group import RankGroup, UndeclaredCommunication
from disttune.serving.call import Call, Candidate
from disttune.session.scope import Scope
from disttune.spec import FALLBACK
from disttune.spec import DistributedTuningStrategy as Strategy
from disttune.spec.inputs import checked_index
from disttune.spec.space import Bucket
from disttune.timing.base import device_loss_first
from disttune.timing.driver import stack_size_kept
from disttune.verify.scope import apart_from_caller


def tune_call(call: Call, scope: Scope) -> bool:
    """Settle every bucket of `call`. Returns whether the same call can skip this from now on."""
    participant = participant_in(call, scope)
    settle(participant, participant.space.buckets())
    return not meets_at_every_call(participant)


def is_awaited(call: Call, scope: Scope) -> bool:
    """Whether other ranks will wait for this one to come to `call`, even if it can't be tuned."""
    participant = participant_in(call, scope)
    return meets_at_every_call(participant) and (participant.lockstep or not scope.state.ops_in_progress)


def settle(participant: Participant, buckets: Sequence[Bucket]) -> None:
    call, scope = participant.call, participant.scope

    # 1. Check what was loaded. Each rank does that by itself, unless the op is collective.
    picks = {bucket: participant.settled_pick(bucket) for bucket in buckets}
    if not participant.lockstep and None in picks.values():
        with working(participant):
            for bucket in [bucket for bucket, pick in picks.items() if pick is None]:
                participant.check_alone(bucket)
                picks[bucket] = participant.settled_pick(bucket)

    # 2. Join the ranks that tune the rest. The first of them leads phases 3 to 6, and the others do as it asks.
    if (plan := join(participant, picks)) is not None:
        try:
            _tune(participant, plan)
        except DistributedError as error:
            is_alone = isinstance(plan, Plan) and plan.channel is None
            if is_alone or participant.lockstep or not is_implicit(participant):
                raise
            left = [bucket for bucket in plan.buckets if participant.settled_pick(bucket) is None]
            _tune(participant, go_on_alone(participant, left, str(error)))
        if participant.lockstep and any(_is_rival(call, participant.settled_pick(bucket)) for bucket in plan.buckets):
            scope.state.agreement.expect_picks([call.op], participant.group)


def _tune(participant: Participant, plan: Plan | OpenMiss) -> None:
    with _tuning(participant, plan) as barred:

        def carry_out(plan: Plan) -> None:
            doing = f"tuning {participant.call.op!r}"
            rank_group = RankGroup(participant, participant.rank, plan.channel, doing, barred)
            if rank_group.leads:
                _lead(Coordinator(rank_group, participant, Deadline(plan.budget_s), plan.compiled_on), plan.buckets)
                rank_group.dismiss()
            else:
                rank_group.follow()

        if isinstance(plan, OpenMiss):
            plan.settle(carry_out)
        else:
            carry_out(plan)
        if participant.strategy is not Strategy.INDEPENDENT and not participant.lockstep:
            check_first_picks(participant, plan.buckets)


def _tune_buckets(coordinator: Coordinator, buckets: Sequence[Bucket]) -> Iterator[Bucket]:
    """Yields each bucket before its race. A step that finds nothing left to do for a bucket has told the ranks so."""
    left, may_explore = list(buckets), True
    while left:
        # A collective op's loaded entries can only be confirmed together, and that costs no timing.
        if coordinator.deadline.passed() and not coordinator.participant.lockstep:
            coordinator.give_up(left, OUT_OF_TIME)
            return
        if len(left) < len(buckets) and coordinator.makes_way(left):
            return
        yield left[0]

        # 3. Open the bucket: every rank builds its inputs, protects them, and lists its candidates.
        if (opened := coordinator.open(left.pop(0))) is None:
            continue

        # 4. Reuse a pick that some of the ranks have already, or that an earlier pipeline stage has just made.
        if coordinator.reuse(opened):
            continue

        # With a large space, a limit or a budget, candidates are tried in all buckets first. The best go on to 5 and 6.
        if may_explore and is_worth_exploring(coordinator, opened):
            exploration = Exploration(coordinator, opened, left)
            if exploration.is_needed and not exploration.run():
                return
            exploration.count_trials()
            if may_explore := exploration.is_needed:
                yield from decide_each(exploration)
            left = exploration.later if exploration.is_needed else list(exploration.opened)
            continue

        # 5. Race the candidates, and check the leader. One that fails gives way to the next.
        search = coordinator.search(opened)
        winner = search.acceptance.decide()

        # 6. Record the winner on every rank, and in the journal.
        coordinator.conclude(opened, search, winner)


def participant_in(call: Call, scope: Scope) -> Participant:
    _check_indexes(call)
    config, state = call.config, scope.state
    strategy = Strategy.MERGE if config.collective else config.distributed_tuning_strategy or scope.settings.strategy
    if config.collective and len(scope.session.group_of(config)) > 1:
        refuse_if_barred(f"the collective op {call.op!r}")
    if isinstance(config.comm, Peers) and not config.comm.have_met(state.comm):
        config.comm.meet(state.comm)
    return Participant(call, scope, strategy or Strategy.INDEPENDENT, scope.session.group_of(config))


def _lead(coordinator: Coordinator, buckets: Sequence[Bucket]) -> None:
    participant = coordinator.participant
    call = participant.call
    coordinator.adopt_from_earlier_stages(buckets)
    earlier = {bucket: participant.entry_at(participant.lookup_key(bucket)) for bucket in buckets}
    if coordinator.deadline.left_s < math.inf:  # those that the last run didn't get to come first
        ages = {bucket: entry.tuned_at_us for bucket, entry in earlier.items() if entry and not entry.complete}
        buckets = sorted(buckets, key=lambda bucket: ages.get(bucket, 0))
    try:
        for bucket in _tune_buckets(coordinator, buckets):
            progress.listener.reached(buckets.index(bucket), len(buckets), coordinator.deadline)
        progress.listener.reached(len(buckets), len(buckets), coordinator.deadline)
    except UndeclaredCommunication as attempt:
        # Not only that candidate goes: if it is the default, the others have nothing to be checked against.
        left = [b for b in buckets if participant.entry_at(participant.lookup_key(b)) in (None, earlier[b])]
        advice = "call disttune.init(), or give it its comm" if call.config.collective else "set collective=True"
        coordinator.give_up(left, f"it communicates: {attempt}. To tune it, {advice}", keep=False)


def _is_rival(call: Call, pick: Candidate | str | None) -> bool:
    return isinstance(pick, Candidate) and pick != Candidate.of(call.names[0], FALLBACK)


@contextlib.contextmanager
def _tuning(participant: Participant, plan: Plan | OpenMiss) -> Iterator[Barred | None]:
    scope, doing = participant.scope, f"tuning {participant.call.op!r}"
    try:
        with spending(participant), working(participant) as barred:
            yield barred
    except BaseException as error:
        # The others are waiting for this rank, whether or not its caller carries on.
        if (channel := plan.channel) is not None and is_implicit(participant):
            channel.mailbox.abort(channel.members, channel.address, blame(participant.rank, doing, error))
        elif channel is not None:
            scope.session.abort(doing, error)
        raise


@contextlib.contextmanager
def spending(participant: Participant) -> Iterator[None]:
    """The time counts against the budget, and in the statistics."""
    scope, started = participant.scope, time.monotonic()
    try:
        with scope.budget.spending():
            yield
    finally:
        elapsed_s = time.monotonic() - started
        scope.state.stats.of(participant.call.op).tuning_s += elapsed_s
        scope.session.summary.tuning_s += 0.0 if scope.state.ops_in_progress else elapsed_s


@contextlib.contextmanager
def working(participant: Participant) -> Iterator[Barred | None]:
    session, ops_in_progress = participant.scope.session, participant.scope.state.ops_in_progress
    earlier = session.note_work(f"tuning {participant.call.op!r}")
    ops_in_progress.append(participant.call.op)
    # Out of lockstep the ranks launch different things, so a collective in a trial would hang or mix up their data.
    barring = contextlib.nullcontext() if participant.lockstep else communication_barred()
    try:
        with (
            progress.listener.working(participant.call),
            crashes.watching(
                session.crashes,
                participant.call,
                participant.scope.state.notices,
                retries=participant.scope.settings.retune,
            ),
            device_loss_first(),
            stack_size_kept(participant.call.device),
            apart_from_caller(participant.call.device),
            kernels.unrecorded(),
            barring as barred,
        ):
            try:
                yield barred
            finally:
                participant.close(quietly=True)  # only still open after an error, which matters more than a second one
    finally:
        ops_in_progress.pop()
        session.note_work(earlier)


def _check_indexes(call: Call) -> None:
    """A mistake in the config is the caller's to see, unlike a failure to build inputs, which is survived."""
    config = call.config
    named = [("tensor_initializers", index) for index, _ in config.tensor_initializers]
    if config.inputs_pre_hook is None:
        named += [("mutates", index) for index in config.mutates] + [("scratch", index) for index in config.scratch]
    for name, index in named:
        checked_index(index, call.inputs, name)
    if "tactic" in call.kwargs:
        raise TypeError(f"choose_one got a 'tactic' kwarg for {call.op!r}, but choosing the tactic is its job")
