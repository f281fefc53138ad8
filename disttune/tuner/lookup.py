"""From a call to its pick. Nothing here times, waits, communicates or writes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from disttune.cache import Entry, Shapes, decode_tactic
from disttune.spec import FALLBACK, FakeTensor, TunableRunner, TuningConfig
from disttune.spec.identity import identities_of, identity_of
from disttune.spec.signature import extras_of, is_keyed
from disttune.spec.space import Bucket, BucketSpace
from disttune.tuner.call import Call, versions_of
from disttune.tuner.environment import device_of, is_local
from disttune.tuner.table import EntryTable

MAX_REMEMBERED = 4096


class CacheMissError(RuntimeError, LookupError):
    """A miss under `strict`."""


@dataclass(slots=True)
class Lookup:
    generation: object
    shapes: Shapes
    runner_index: int = 0
    tactic: Any = FALLBACK
    miss: str | None = None  # the reason
    space: BucketSpace | None = None  # not kept when the lookup is remembered: it refers to the config
    settled_in: object = None  # the context that has nothing left to tune for this call


def call_signature(
    op: str, runners: Sequence[TunableRunner], config: TuningConfig, inputs: Sequence[Any], kwargs: dict[str, Any]
) -> Hashable:
    """Equal only for calls with the same lookup, and much cheaper to build than their key."""
    parts: list[Any] = [op]
    for runner in runners:
        parts += type(runner), identity_of(runner), runner.version
        if type(runner).get_cache_key_extras is not TunableRunner.get_cache_key_extras:
            parts.append(extras_of((runner,), inputs))
    ignored = config.key_ignore
    for index, value in enumerate(inputs):
        if isinstance(value, torch.Tensor):
            parts += value.shape, value.stride(), value.dtype, value.device
        elif isinstance(value, FakeTensor):
            parts += FakeTensor, tuple(value.shape), value.dtype, value.device
        else:
            parts.append(None if index in ignored else _mark(value))
    for name, value in kwargs.items():
        if name not in ignored:
            parts += name, _mark(value)
    if config.collective:
        parts.append(config.comm)
    return tuple(parts)


def _mark(value: Any) -> Hashable:
    # By repr, because 1 == True.
    return repr(value) if is_keyed(value) else device_of((value,))


class Finder:
    def __init__(self, table: EntryTable) -> None:
        self._table = table
        self._validity: dict[Hashable, bool] = {}

    def look_up(self, call: Call, group: Sequence[str], round_up_to: tuple[int, ...]) -> Lookup:
        """`group` names the processes that would run a collective op together."""
        generation = self._table.generation  # read first, so that a change meanwhile outdates the result
        size = len(group) if call.config.collective else None
        found = []
        for rounding in self._roundings(call.op, round_up_to):
            space = call.space(rounding)
            entry = self._table.find((call.key(space, space.current), call.environment, size))
            if entry is not None:
                found.append((entry, space, rounding))
        return self._choose(Lookup(generation, call.shapes), found, call.runners, group, bool(round_up_to))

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
        lookup = Lookup(self._table.generation, shapes)
        wanted = op, tuple(sorted(identities_of(runners))), len(group) if config.collective else None
        entries = [e for e in self._table.in_use() if (e.key.op, e.key.runners, e.group_size) == wanted]
        found = []
        for rounding in self._roundings(op, round_up_to):
            space = BucketSpace(config, shapes, rounding)
            fits = [entry for entry in entries if _fits(entry, space, space.current, call)]
            if len(fits) == 1:
                found.append((fits[0], space, rounding))
        return self._choose(lookup, found, runners, group, bool(round_up_to))

    def _roundings(self, op: str, forced: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [forced] if forced else [(), *sorted(self._table.roundings.get(op, ()))]

    def _choose(
        self,
        lookup: Lookup,
        found: list[tuple[Entry, BucketSpace, tuple[int, ...]]],
        runners: Sequence[TunableRunner],
        group: Sequence[str],
        forced: bool,
    ) -> Lookup:
        # Sizes keep rounding the way that they did when the op was last tuned.
        found = [item for item in found if forced or item[2] in ((), item[0].round_up_to)]
        if not found:
            lookup.miss = "it was never tuned for these shapes, dtypes and flags on this device and library version"
            return lookup
        entry, space, _ = max(found, key=lambda item: (item[0].round_up_to == item[2], item[0].tuned_at_us))
        identities = identities_of(runners)
        try:
            if entry.runner_versions != versions_of(runners, identities):
                raise LookupError("it was tuned for another version of a runner")
            if entry.group_size is not None and not self._table.is_accepted(entry, group):
                raise LookupError("its group hasn't agreed on the entry: load it with autotune() on all ranks")
            if entry.runner not in identities:
                raise LookupError(f"the call doesn't have its pick's runner, {entry.runner}")
            index, tactic = identities.index(entry.runner), decode_tactic(entry.tactic)
        except LookupError as error:
            lookup.miss = str(error)
            return lookup
        if self._is_valid(runners[index], entry, tactic, lookup.shapes):
            lookup.runner_index, lookup.tactic, lookup.space = index, tactic, space
        else:
            lookup.miss = f"is_valid refused the bucket's pick, {tactic!r}"
        return lookup

    def _is_valid(self, runner: TunableRunner, entry: Entry, tactic: Any, shapes: Shapes) -> bool:
        if type(runner).is_valid is TunableRunner.is_valid:
            return True
        question = type(runner), entry.runner, entry.tuning_id, repr(entry.tactic), shapes
        answer = self._validity.get(question)
        if answer is None:
            if len(self._validity) >= MAX_REMEMBERED:
                self._validity.clear()
            answer = self._validity[question] = bool(runner.is_valid(tactic, shapes))
        return answer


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
