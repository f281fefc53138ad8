"""From a call to its pick. Nothing here times, waits, communicates or writes."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from disttune.cache import Entry, Key, Shapes, decode_tactic
from disttune.serving.call import Call, LookupKey, versions_of
from disttune.serving.environment import is_local, local_environment
from disttune.serving.memo import remember
from disttune.serving.miss_reasons import NO_ENTRY
from disttune.serving.pins import check_validity, mark_of, pick_of, refusal
from disttune.serving.relisting import Relister
from disttune.serving.stats import MissCount
from disttune.serving.table import EntryTable, lookup_key_of
from disttune.spec import FALLBACK, TunableRunner, TuningConfig
from disttune.spec.runner_identity import identities_of
from disttune.spec.space import Bucket, BucketSpace
from disttune.spec.traits import UnusablePick, traits_of

_NOT_AGREED = "its group hasn't agreed on it: load the cache with autotune() on all ranks"
_NO_KEY = (
    "it is never tuned, as an argument or a closure is too large for a key or can't be read: "
    "pass only what the op reads, list the argument in key_ignore, or give the op a name or its runner a unique_id"
)


class CacheMissError(RuntimeError, LookupError):
    """A miss under `strict`."""


@dataclass(slots=True)
class Lookup:
    generation: object
    shapes: Shapes
    runner_index: int = 0
    tactic: Any = FALLBACK
    miss: str | None = None  # the reason
    has_pick: bool = False  # also on a miss, where the measured pick stands in for a pin that can't be used
    refuses_pin: bool = False
    entry: Entry | None = None  # the measured one, even under a pin
    lookup_keys: tuple[LookupKey, ...] = ()  # where a miss looked
    own_key: LookupKey | None = None  # under the op's own buckets, whatever `tuning_buckets` there are
    miss_count: MissCount | None = None
    space: BucketSpace | None = None  # not kept when the lookup is remembered: it refers to the config
    is_settled: bool = True  # it holds for all calls with its signature, as long as `generation` lasts
    prepared: Any = None  # a front's own: see `CallSite.keep`
    replayed_runner: TunableRunner | None = None  # it needn't be among the call's


class _View(NamedTuple):
    """A call under one way of rounding its sizes."""

    rounding: tuple[int, ...]
    space: BucketSpace
    lookup_key: LookupKey
    entry: Entry | None


class _Question(NamedTuple):
    runners: Sequence[TunableRunner]
    identities: Sequence[str]
    call: Call | None  # None if its inputs or its kwargs aren't known
    config: TuningConfig
    group: Sequence[str]
    forced: tuple[int, ...]  # the block's own `tuning_buckets`


class Resolver:
    def __init__(self, table: EntryTable) -> None:
        self._table = table
        self._validity: dict[Hashable, bool] = {}
        self._relister = Relister()

    def look_up(self, call: Call, group: Sequence[str], round_up_to: tuple[int, ...]) -> Lookup:
        """`group` names the processes that would run a collective op together."""
        lookup = Lookup(self._table.generation, call.shapes)  # read first, so that a change meanwhile outdates it
        size = len(group) if call.config.collective else None
        views = []
        for rounding in self._roundings(call.op, round_up_to):
            space = call.space(rounding)
            lookup_key = call.key(space, space.current), call.environment, size
            views.append(_View(rounding, space, lookup_key, self._table.find(lookup_key)))
        return self._choose(
            lookup, views, _Question(call.runners, call.identities, call, call.config, group, round_up_to)
        )

    def look_up_by_shapes(
        self,
        op: str,
        runners: Sequence[TunableRunner],
        config: TuningConfig,
        shapes: Shapes,
        call: Call | None,
        group: Sequence[str],
        round_up_to: tuple[int, ...],
    ) -> Lookup:
        """For a caller that doesn't have the whole key. `call` has the inputs, if known, but not the kwargs."""
        lookup, identities = Lookup(self._table.generation, shapes), identities_of(runners)
        wanted = op, tuple(sorted(identities)), len(group) if config.collective else None
        entries = [e for e in self._table.in_use() if (e.key.op, e.key.runners, e.group_size) == wanted]
        views = []
        for rounding in self._roundings(op, round_up_to):
            space = BucketSpace(config, shapes, rounding)
            fits = [entry for entry in entries if _fits(entry, space, space.current, call)]
            if len(fits) == 1:
                views.append(_View(rounding, space, lookup_key_of(fits[0]), fits[0]))
            elif call is not None:
                views.append(
                    _View(rounding, space, (call.key(space, space.current), call.environment, wanted[2]), None)
                )
            else:  # only a pin of the whole op can fit
                key = Key(op, wanted[1], space.key_shapes(space.current), "?", "?")
                views.append(_View(rounding, space, (key, local_environment(), wanted[2]), None))
        return self._choose(lookup, views, _Question(runners, identities, None, config, group, round_up_to))

    def _is_valid(self, runner: TunableRunner, tactic: Any, shapes: Shapes, name: Hashable) -> bool:
        """`name` stands for the runner and the tactic."""
        if type(runner).is_valid is TunableRunner.is_valid:
            return True
        if (answer := self._validity.get(question := (type(runner), name, shapes))) is None:
            remember(self._validity, question, answer := bool(runner.is_valid(tactic, shapes)))
        return answer

    def _roundings(self, op: str, forced: tuple[int, ...]) -> list[tuple[int, ...]]:
        return list(dict.fromkeys([forced, (), *sorted(self._table.roundings.get(op, ()))]))

    def _choose(self, lookup: Lookup, views: list[_View], question: _Question) -> Lookup:
        lookup.own_key = next(view.lookup_key for view in views if not view.rounding)
        # The nearest bucket, however it came to be tuned, so that new buckets hide no others.
        if found := [(view, view.entry) for view in views if view.entry and _serves(view, view.entry, question.forced)]:
            view, entry = min(found, key=lambda item: (_distance(item[0].space), -item[1].tuned_at_us))
            views = [view]
            try:
                lookup.runner_index, lookup.tactic = self._measured_pick(entry, lookup, view.space, question)
                lookup.space, lookup.entry, lookup.has_pick = view.space, entry, True
            except UnusablePick as error:
                lookup.miss = str(error)
        elif largest := max(
            (
                view.entry.round_up_to[-1:]
                for view in views
                if view.entry and view.space.is_beyond(view.entry.round_up_to)
            ),
            default=(),
        ):
            lookup.miss = f"never tuned at this size: the largest of its tuning_buckets is {largest[0]}"
        else:
            lookup.miss = NO_ENTRY if question.call is None or question.call.has_key else _NO_KEY
        if views[0].lookup_key[0].op in self._table.pins.ops:
            self._apply_pin(lookup, views, question)
        lookup.lookup_keys = tuple(view.lookup_key for view in views)
        return lookup

    def _measured_pick(self, entry: Entry, lookup: Lookup, space: BucketSpace, question: _Question) -> tuple[int, Any]:
        runners, identities, call, config, group, _ = question
        traits = traits_of(runners[0])
        if entry.evidence.no_pick:
            raise UnusablePick("the budget ran out before any candidate had worked: tune it again")
        if is_unchecked(entry, config):
            raise UnusablePick("its pick was never checked against the default: tune it again")
        if entry.runner_versions != versions_of(runners, identities):
            changed = "its code" if traits.knows_its_list else "the version of a runner"
            raise UnusablePick(f"changed candidates: {changed} has changed since it was tuned")
        if entry.group_size is not None and not self._table.is_accepted(entry, group):
            raise UnusablePick(_NOT_AGREED)
        if entry.runner not in identities:
            raise UnusablePick(f"changed candidates: the call doesn't have its pick's runner, {entry.runner}")
        index = identities.index(entry.runner)
        runner = runners[index]
        if traits.fixed_listing() not in (None, *entry.candidates.values()):
            raise UnusablePick("changed candidates: its list of tactics has been edited since it was tuned")
        try:
            tactic = decode_tactic(entry.tactic)
        except LookupError as error:
            raise UnusablePick(f"changed candidates: {error}") from None
        if call is not None:
            try:
                traits.as_listed(tactic, call.inputs, call.kwargs)
            except UnusablePick as error:
                raise UnusablePick(f"changed candidates: its pick was {tactic!r}, but {error}") from None
        if not self._is_valid(runner, tactic, lookup.shapes, (entry.runner, entry.tuning_id, repr(entry.tactic))):
            raise UnusablePick(f"is_valid refused the bucket's pick, {tactic!r}")
        if call is not None and not runner.validate_tactic(list(call.inputs), tactic):
            raise UnusablePick(f"validate_tactic refused the bucket's pick, {tactic!r}")
        if traits.knows_its_list or traits.is_ready_made or (index, entry.tactic) == (0, FALLBACK):
            return index, tactic
        floats = () if call is None else tuple(call.keyed.floats)
        # Tuning saw one shape of a tensor that isn't in the key.
        unkeyed = () if call is None else _unkeyed_shapes(call)
        if not (has_one_list := entry.evidence.one_list) and floats:
            lookup.is_settled = False  # other floats have the same signature
        elif not unkeyed and (
            space.sizes == space.current or (has_one_list and (call is None or _was_tried_for(entry, space)))
        ):
            return index, tactic
        if call is None:
            raise UnusablePick("whether the runner lists the bucket's pick for this size can't be asked without inputs")
        self._relister.require_listed(call, space, entry, (floats, unkeyed))
        return index, tactic

    def _apply_pin(self, lookup: Lookup, views: list[_View], question: _Question) -> None:
        pins, group = self._table.pins, question.group
        found = []
        for view in views:
            is_joint = view.lookup_key[2] is not None and len(group) > 1
            agreed = pins.shared(view.lookup_key, group) if is_joint else pins.find(view.lookup_key)
            pin = agreed or pins.find(view.lookup_key)
            is_its_rounding = view.entry or view.rounding in ((), question.forced, pin and pin.round_up_to)
            if pin and (not pin.bucket or (is_its_rounding and not view.space.is_beyond(view.rounding))):
                found.append((pin, view, agreed is not None))
        if not found:
            return
        pin, view, is_agreed = min(found, key=lambda item: (item[0].bucket is None, _distance(item[1].space)))
        try:
            if not is_agreed:
                raise UnusablePick(_NOT_AGREED)
            if failure := pins.failures.get(mark_of(view.lookup_key, pin)):
                raise UnusablePick(failure)
            index, tactic = pick_of(pin, question.identities)
            runner, call = question.runners[index], question.call
            if call is not None:
                tactic = call.traits.as_listed(tactic, call.inputs, call.kwargs)
            name = question.identities[index], versions_of(question.runners, question.identities), pin.precedence
            check_validity(lambda: self._is_valid(runner, tactic, lookup.shapes, name), tactic)
            if call is not None:
                check_validity(lambda: runner.validate_tactic(list(call.inputs), tactic), tactic, "validate_tactic")
        except UnusablePick as error:
            lookup.miss, lookup.refuses_pin = refusal(pin, error), True
            return
        lookup.runner_index, lookup.tactic, lookup.space = index, tactic, view.space
        lookup.miss, lookup.has_pick = None, True


def is_unchecked(entry: Entry, config: TuningConfig) -> bool:
    """A pick that won with `verify=False`, or in an earlier release where it didn't match or couldn't be compared."""
    evidence = entry.evidence
    is_default = entry.tactic == FALLBACK or evidence.kept_default
    has_no_default = evidence.unverified_because.startswith("the fallback raised")
    return evidence.verified is False and config.verify is not False and not (is_default or has_no_default)


def _unkeyed_shapes(call: Call) -> tuple[tuple[int, ...], ...]:
    ignored = (value for name, value in call.kwargs.items() if name in call.config.key_ignore)
    return *call.keyed.shapes, *(value.shape for value in ignored if isinstance(value, torch.Tensor))


def _serves(view: _View, entry: Entry, forced: tuple[int, ...]) -> bool:
    if view.rounding:
        return view.rounding in (forced, entry.round_up_to) and not view.space.is_beyond(view.rounding)
    return not view.space.is_beyond(entry.round_up_to) or _was_tried_for(entry, view.space)


def _was_tried_for(entry: Entry, space: BucketSpace) -> bool:
    tried = entry.evidence.sizes
    if tried is None or len(tried) != len(space.sizes):
        return False
    return all(low <= size <= high for size, (low, high) in zip(space.sizes, tried, strict=True))


def _distance(space: BucketSpace) -> float:
    return sum(abs(math.log(max(b, 1) / max(size, 1))) for b, size in zip(space.current, space.sizes, strict=True))


def _fits(entry: Entry, space: BucketSpace, bucket: Bucket, call: Call | None) -> bool:
    if call is None:
        shapes = space.key_shapes(bucket)
        if len(shapes) != len(entry.key.shapes) or not is_local(entry.environment):
            return False
        # Other tuners' callers give (0,) for an input that isn't a tensor.
        return all(
            own == given or (own, given) == ((), (0,)) for own, given in zip(entry.key.shapes, shapes, strict=True)
        )
    key = call.key(space, bucket)
    same_tensors = (entry.key.shapes, entry.key.inputs, entry.environment) == (key.shapes, key.inputs, call.environment)
    return same_tensors and entry.key.options.endswith(key.options)
