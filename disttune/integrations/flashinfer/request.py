"""One call of FlashInfer's tuner, in disttune's terms, and its pick. Nothing here launches anything."""

import enum
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from disttune.cache import Entry, Key, decode_tactic
from disttune.integrations.flashinfer import internals, naming
from disttune.integrations.flashinfer.internals import Config, Runner, Shapes, Tuner
from disttune.integrations.flashinfer.runner import Name, Trials, adapter_for
from disttune.serving.call import Call
from disttune.serving.lookup import Lookup
from disttune.spec import ConstraintSpec, DynamicTensorSpec, TuningConfig
from disttune.tuner import AutoTuner
from disttune.tuner.call_site import CallSite

# FlashInfer's key has no input but tensors. Numbers stay out of ours too, as they are often lengths.
_FLAGS = (bool, str, torch.dtype, enum.Enum)

site_of = functools.cache(CallSite)


@dataclass
class Stored:
    """The table's entries for FlashInfer's ops."""

    generation: object = None
    ops: set[str] = field(default_factory=set)
    classes: set[str] = field(default_factory=set)
    by_call: dict[Key, list[Entry]] = field(default_factory=dict)  # the keys have no runners


_stored = Stored()


def stored() -> Stored:
    global _stored
    table = AutoTuner.get().state.table
    if (generation := table.generation) is not _stored.generation:
        found = Stored(generation, set(table.pins.ops))
        for entry in table.in_use():
            if entry.key.op.startswith(naming.PREFIX):
                found.ops.add(entry.key.op)
                found.classes.update(runner.partition("(")[0] for runner in entry.key.runners)
                found.by_call.setdefault(entry.key._replace(runners=()), []).append(entry)
        _stored = found
    return _stored


class Request:
    """`config` has the block's overrides. `after` is for a ranking: the tactics that have the places before this."""

    def __init__(
        self,
        tuner: Tuner,
        op: str,
        runners: Sequence[Runner],
        config: Config,
        inputs: Sequence[Any],
        after: tuple[Any, ...] | None = None,
    ) -> None:
        self.tuner, self.op, self.runners, self.config, self.inputs = tuner, op, runners, config, inputs
        self.site = site_of(naming.op_name(op))
        self.after = after
        place: Name = () if after is None else (("ranked after", repr(after)),)
        self.names = tuple((*naming.name_of(runner, inputs), *place) for runner in runners)
        self.shapes = internals.shapes_of(tuner, inputs)
        self.kinds = tuple(
            (value.dtype, value.stride(), value.device) if isinstance(value, torch.Tensor) else _flag(value)
            for value in inputs
        )

    def _signature(self, shapes: Shapes) -> Hashable:
        """Equal for calls that have the same lookup at `shapes`."""
        return self.names, self.kinds, self.shapes, shapes, self.bucket(shapes)

    def bucket(self, shapes: Shapes) -> Shapes:
        return internals.bucketed(self.tuner, self.config, shapes)

    def look_up(self, shapes: Shapes) -> Lookup:
        """For these inputs at other `shapes`. It isn't counted."""
        if (lookup := self.site.find(signature := self._signature(shapes))) is None:
            tuner, call = AutoTuner.get(), self.call()
            call.shapes = tuple(tuple(given) if own else own for given, own in zip(shapes, call.shapes, strict=True))
            lookup = tuner.chooser.resolver.look_up(call, tuner.state.group_of(call.config), ())
            lookup.space = None
            if not (lookup.has_pick or lookup.refuses_pin):
                _take_from_other_list(lookup, call)
            self.site.keep(signature, lookup)
        return lookup

    def call(self, trials: Trials | None = None, *, checks: bool = False) -> Call:
        """Without `trials` it can only be looked up, and any entry will do, as only a request leaves one unchecked."""
        inputs, specs = self.inputs, self.config.dynamic_tensor_specs
        dims = internals.varying_dims(self.config, inputs) or []
        buckets = trials.buckets if trials else [()] * len(dims)
        config = TuningConfig(
            dynamic_tensor_specs=[
                DynamicTensorSpec([i for i, _ in linked], [d for _, d in linked], sizes, spec.map_to_tuning_buckets)
                for spec, linked, sizes in zip(specs, dims, buckets, strict=True)
            ],
            # These only leave the key. `Trials.build` gives them their sizes.
            constraint_specs=[
                ConstraintSpec(spec.input_idx, spec.dim_idx, lambda _: 1)
                for spec in self.config.constraint_specs
                if isinstance(inputs[spec.input_idx], torch.Tensor)
            ],
            verify=checks,
            **(trials.options() if trials else {}),
        )
        adapters = [adapter_for(runner, name, trials) for runner, name in zip(self.runners, self.names, strict=True)]
        keyed = [value if isinstance(value, torch.Tensor) else _flag(value) for value in inputs]
        return Call(self.site.op, adapters, config, keyed, trials.kwargs if trials else {})


def _flag(value: Any) -> Any:
    return value if isinstance(value, _FLAGS) else None


def _take_from_other_list(lookup: Lookup, call: Call) -> None:
    """Ops list other runners for other sizes, and outside tuning. A pick holds wherever its own runner is listed."""
    key, environment, _ = lookup.lookup_keys[0]
    entries = [
        entry
        for entry in stored().by_call.get(key._replace(runners=()), ())
        if entry.runner in call.identities
        and entry.environment == environment
        and entry.runner_versions[0] == call.runner_versions[0]
    ]
    if entries:
        entry = max(entries, key=lambda entry: entry.tuned_at_us)
        try:
            lookup.tactic = decode_tactic(entry.tactic)
        except LookupError:
            return
        lookup.runner_index = call.identities.index(entry.runner)
        lookup.entry, lookup.miss, lookup.has_pick = entry, None, True
