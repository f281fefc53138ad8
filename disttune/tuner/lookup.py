"""From a call to its pick. Nothing here times, waits, communicates or writes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from disttune.cache import Entry, Shapes, decode_tactic
from disttune.spec import FALLBACK, TunableRunner, TuningConfig
from disttune.spec.identity import identities_of
from disttune.spec.runner import ForeignRunner
from disttune.spec.space import Bucket, BucketSpace
from disttune.tuner.call import Call, versions_of
from disttune.tuner.environment import is_local
from disttune.tuner.table import EntryTable

_MAX_VALIDITY_ANSWERS = 4096


class CacheMissError(RuntimeError, LookupError):
    """A miss under `strict`."""


@dataclass(slots=True)
class Lookup:
    generation: object
    shapes: Shapes
    runner_index: int = 0
    tactic: Any = FALLBACK
    miss: str | None = None  # the reason
    entry: Entry | None = None
    space: BucketSpace | None = None  # not kept when the lookup is remembered: it refers to the config
    is_settled: bool = False  # nothing is left to tune for this call, as long as `generation` lasts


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
            lookup.runner_index, lookup.tactic, lookup.space, lookup.entry = index, tactic, space, entry
        else:
            lookup.miss = f"is_valid refused the bucket's pick, {tactic!r}"
        return lookup

    def _is_valid(self, runner: TunableRunner, entry: Entry, tactic: Any, shapes: Shapes) -> bool:
        if type(runner).is_valid is TunableRunner.is_valid:
            return True
        if isinstance(runner, ForeignRunner):  # its arguments aren't in `shapes`
            return runner.is_valid(tactic, shapes)
        question = type(runner), entry.runner, entry.tuning_id, repr(entry.tactic), shapes
        answer = self._validity.get(question)
        if answer is None:
            if len(self._validity) >= _MAX_VALIDITY_ANSWERS:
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
