"""Whether a miss may go on with its default, and be raced later.

A Triton kernel has no default that is known to be right, as its own tuner runs only the fastest configuration. So the
first one stands in only if it writes the same bits as those that are most unlike it. Equal rounding isn't enough: a
checkpoint's recomputation must repeat its forward pass, and replicas must stay equal. For that reason the winner,
too, must write those bits.
"""

from collections.abc import Sequence
from typing import Any

from disttune.measure.reports import Failure
from disttune.selection.joining import meets_at_every_call
from disttune.selection.scheduler import deal
from disttune.selection.sources import is_list_guided
from disttune.selection.tune_call import participant_in, spending, working
from disttune.serving.call import Call
from disttune.session.scope import Scope
from disttune.spec import DistributedTuningStrategy as Strategy


class Deferral:
    """For a call with one bucket, whose tactics are dicts. They are named by their places in its list."""

    def __init__(self, call: Call, scope: Scope) -> None:
        self._participant = participant_in(call, scope)
        (self._bucket,) = self._participant.space.buckets()

    @property
    def is_allowed(self) -> bool:
        participant = self._participant
        scope, key = participant.scope, participant.lookup_key(self._bucket)
        table = scope.state.table
        is_miss = table.find(key) is None and table.pins.find(key) is None and key not in scope.given_up
        is_isolated = scope.state.isolate_s is not None or bool(scope.session.crashes.notes_on(participant.call))
        # Ranks that meet at every call would wait for one that has deferred, and they may not all choose to.
        must_be_now = scope.may_never_end or bool(scope.state.ops_in_progress) or meets_at_every_call(participant)
        must_be_now |= scope.state.check_all is not None
        # A guided search compiles only some of the list, and the background would compile it all.
        count = len(participant.call.runners[0].get_valid_tactics([], participant.space.profile(self._bucket)))
        is_guided = is_list_guided(participant.call, count, scope.settings.max_trials, scope.budget.left_s)
        return is_miss and scope.budget.left_s > 0 and not (is_isolated or must_be_now or is_guided)

    def share_of_host(self, count: int) -> list[int]:
        """The tactics that the race will deal to the ranks of this host."""
        participant = self._participant
        if participant.strategy is not Strategy.PARALLEL or len(participant.group) == 1:
            return list(range(count))
        comm = participant.scope.session.comm_for(participant.call.config)
        ranks, owners = sorted(comm.rank_of[process] for process in participant.group), dict[int, int]()
        deal(dict.fromkeys(range(count), ranks), owners)
        return [index for index in range(count) if comm.hosts[owners[index]] == comm.hosts[comm.rank]]

    def agreeing_sample(self, tactics: Sequence[dict[str, Any]]) -> list[int] | None:
        """The `extremes` of the tactics that run, if they are interchangeable and some are left to compile."""
        with spending(self._participant), working(self._participant):
            return self._agreeing_sample(tactics)

    def _agreeing_sample(self, tactics: Sequence[dict[str, Any]]) -> list[int] | None:
        participant, left = self._participant, dict(enumerate(tactics))
        if isinstance(info := participant.open(self._bucket), Failure) or len(info.listed) != len(tactics):
            return None
        while len(sample := extremes(left)) < len(left):
            candidates = [info.listed[index] for index in sample]
            results = participant.warm(candidates, participant.scope.budget.left_s).results
            if len(results) < len(candidates):
                return None
            if not any(results.values()):
                return sample if participant.evaluator.are_interchangeable(candidates) else None
            left = {index: tactic for index, tactic in left.items() if not results.get(info.listed[index])}
        return None


def extremes(tactics: dict[int, dict[str, Any]]) -> list[int]:
    """The first, and a few others, so that each option is seen at its lowest and its highest, or in all its values.

    A fault that depends on the configuration, such as a block that is too narrow, shows at one end or the other.
    """
    wanted: set[tuple[str, str]] = set()
    for name in {name for tactic in tactics.values() for name in tactic}:
        values: list[Any] = [tactic.get(name) for tactic in tactics.values()]
        is_ordered = all(isinstance(value, int | float) for value in values)
        wanted |= {(name, repr(value)) for value in ((min(values), max(values)) if is_ordered else values)}
    covers = {
        index: {(name, value) for name, value in wanted if repr(tactic.get(name)) == value}
        for index, tactic in tactics.items()
    }
    sample = list(tactics)[:1]
    while sample and (wanted := wanted - covers[sample[-1]]):
        sample.append(max(covers, key=lambda index: len(covers[index] & wanted)))
    return sample
