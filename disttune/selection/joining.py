"""Which ranks tune a call together, and which of its buckets."""

from typing import Any, NamedTuple

from disttune.cache.launch_notes import Note
from disttune.comm import Apart, DistributedError, Together, name_ranks
from disttune.comm.errors import list_by_state
from disttune.selection.open_miss import OpenMiss, describe_miss, expect_other_picks
from disttune.selection.participant import Participant
from disttune.selection.plan import Plan
from disttune.spec import DistributedTuningStrategy as Strategy
from disttune.spec.space import Bucket

_STRICT = (Strategy.BROADCAST, Strategy.MERGE)


class _History(NamedTuple):
    """What a member knows of an op's past."""

    deaths: set[Note]
    is_cleared: bool


def is_implicit(participant: Participant) -> bool:
    """The program didn't ask these ranks to tune together, so any of them may stay away, or end."""
    return participant.scope.session.is_implicit and participant.call.config.comm is None


def meets_at_every_call(participant: Participant) -> bool:
    """Under these strategies all ranks make the same calls, and a rank that has its picks may still be needed."""
    is_strict = participant.strategy in _STRICT and not is_implicit(participant)
    return len(participant.group) > 1 and (is_strict or participant.lockstep)


def join(participant: Participant, picks: dict[Bucket, Any]) -> Plan | OpenMiss | None:
    """`picks` has None for each bucket that this rank misses. Returns None if there is nothing to tune."""
    scope, is_nested = participant.scope, bool(participant.scope.state.ops_in_progress)
    missing = [bucket for bucket, pick in picks.items() if pick is None]
    if not missing and (is_nested or not meets_at_every_call(participant)):
        return None
    if len(participant.group) == 1 or participant.strategy is Strategy.INDEPENDENT:
        return Plan(None, missing, scope.budget.left_s)
    if is_nested and not participant.lockstep:  # the other ranks are busy with tactics of their own
        return _alone(participant, missing)
    return _with_all(participant, picks) if meets_at_every_call(participant) else _at_a_miss(participant, missing)


def _with_all(participant: Participant, picks: dict[Bucket, Any]) -> Plan | None:
    call, scope = participant.call, participant.scope
    kind = "collective" if participant.lockstep else participant.strategy.name
    doing = f"tuning {call.op!r} ({kind}, {len(participant.space.current)} dynamic)"
    share = call.traits.share_of(call.inputs, call.kwargs)
    # Members from outside the job have read other files, and must still skip the same suspects.
    log, table = scope.session.crashes, scope.state.table
    history = _History(log.notes_on(call), table.only_keeps(call.op))
    note = picks if call.has_key else None, participant.space.current, share, history, scope.budget.left_s
    if not is_implicit(participant):
        together = scope.session.rendezvous(call.config).summon(doing, note)
    elif isinstance(met := _invite(participant, call.op, doing, note), Together):
        together = met
    else:  # none of them tunes, so all keep the picks that they have agreed on
        if None in picks.values():
            message = "%r is left untuned in this call, because its group didn't meet: %s"
            scope.notices.warn(("apart", call.op), message, call.op, met.reason)
        return None
    if keyless := [rank for rank, own in zip(together.channel.members, together.notes, strict=True) if own[0] is None]:
        message = "%r is left untuned in this call, because an argument or a closure has no key on %s"
        scope.notices.warn(("no key", call.op), message, call.op, name_ranks(keyless))
        return None
    histories: list[_History] = [theirs for *_, theirs, _ in together.notes]
    log.known.update(*(theirs.deaths for theirs in histories))
    if is_cleared := all(theirs.is_cleared for theirs in histories):
        table.drop_kept(call.op)
    shares = (theirs for _, _, theirs, *_ in together.notes)
    call.traits.check_shares(dict(zip(together.channel.members, shares, strict=True)))
    if participant.lockstep and call.config.uniform:
        currents = (theirs for _, theirs, *_ in together.notes)
        _check_uniform(call.op, dict(zip(together.channel.members, currents, strict=True)))
    views: dict[Bucket, set[Any]] = {}
    for their_picks, *_ in together.notes:
        for bucket, pick in their_picks.items():
            views.setdefault(bucket, set()).add(None if is_cleared else pick)
    # Every rank reads the same notes, and so comes to the same list.
    unsettled = sorted(bucket for bucket, seen in views.items() if None in seen or len(seen) > 1)
    return Plan(together.channel, unsettled, min(left_s for *_, left_s in together.notes)) if unsettled else None


def notes_of_all(participant: Participant, doing: str, note: Any) -> list[Any]:
    """For ranks that meet at every call. Empty if an implicit group doesn't come together."""
    if not is_implicit(participant):
        return list(participant.scope.session.rendezvous(participant.call.config).summon(doing, note).notes)
    return list(met.notes) if isinstance(met := _invite(participant, doing, doing, note), Together) else []


def _check_uniform(op: str, buckets: dict[int, Bucket]) -> None:
    if len(set(buckets.values())) > 1:
        listed = list_by_state({rank: f"bucket {bucket}" for rank, bucket in buckets.items()})
        raise DistributedError(f"{op!r} has uniform=True, but its ranks make different calls. {listed}")


def _at_a_miss(participant: Participant, missing: list[Bucket]) -> Plan | OpenMiss | None:
    op, session = participant.call.op, participant.scope.session
    comm = session.comm_for(participant.call.config)
    miss = OpenMiss(participant, missing) if session.ranks_of(participant.group) or is_implicit(participant) else None
    if miss is not None and not comm.waits_at_misses:
        return miss
    met = _invite(participant, *describe_miss(participant, missing), participant.scope.budget.left_s)
    if isinstance(met, Together):
        return Plan(met.channel, missing, min(met.notes))
    if miss is None:  # these ranks don't leave the block together, so they couldn't come to one pick then
        participant.give_up(missing, f"its own group didn't meet: {met.reason}", 0, missing)
    else:
        message = "rank %d starts on %r without its whole group: %s"
        participant.scope.notices.warn(("apart", op), message, participant.rank, op, met.reason)
    return miss


def _invite(participant: Participant, subject: str, doing: str, note: Any) -> Together | Apart:
    try:
        return participant.scope.session.rendezvous(participant.call.config).invite(subject, doing, note)
    except DistributedError as error:
        if not is_implicit(participant):
            raise
        return Apart(str(error))


def go_on_alone(participant: Participant, missing: list[Bucket], reason: str) -> Plan:
    op, scope = participant.call.op, participant.scope
    scope.state.stats.of(op).tuned_alone += 1
    scope.notices.warn(("alone", op), "rank %d tunes %r alone: %s", participant.rank, op, reason)
    return _alone(participant, missing)


def _alone(participant: Participant, missing: list[Bucket]) -> Plan:
    expect_other_picks(participant, missing)
    return Plan(None, missing, participant.scope.budget.left_s)
