"""One launch of an autotuned kernel, as the tuner sees it."""

import contextlib
import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from disttune.cache import Entry, decode_tactic
from disttune.integrations.triton.naming import key_text, tactics_of
from disttune.integrations.triton.outputs import only_stored
from disttune.serving.lookup import Lookup
from disttune.session.scope import Scope
from disttune.spec import FALLBACK, DistributedTuningStrategy, TunableRunner, TuningConfig
from disttune.spec.memory import storage_of, tensors_held_by
from disttune.spec.traits import Traits, UnusablePick
from disttune.triton_internals.autotuner import KernelCall, Pick, report_timings, source_text
from disttune.tuner import CallSite
from disttune.verify.walk import replaced


class Triton(Traits, TunableRunner):
    """A tactic is a configuration's options."""

    knows_its_list = is_foreign = True

    def __init__(self, call: KernelCall, picks: list[Pick], variant: str, version: str) -> None:
        self._call, self._variant, self.version = call, variant, version
        self.picks = picks
        self._tactics = tactics_of(self.picks)

    def unique_id(self) -> str:
        return self._variant

    def get_valid_tactics(self, inputs: list[Any], profile: Any, **kwargs: Any) -> list[Any]:
        return self._tactics

    def as_listed(self, tactic: Any, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if tactic != FALLBACK and tactic not in self._tactics:  # pruning may keep a kernel within bounds
            raise UnusablePick("the kernel has no such configuration, or prunes it for this launch")
        return self._tactics[0 if tactic == FALLBACK else self._tactics.index(tactic)]

    def forward(self, inputs: list[Any], *, tactic: Any = FALLBACK, **kwargs: Any) -> None:
        self._call.try_out(self.pick_for(tactic))

    def with_arguments(self, others: Mapping[int, Any]) -> "Triton":
        def exchanged(value: Any) -> Any:
            if type(value).__name__ != "TensorWrapper":
                return replaced(value, others)
            wrapper = copy.copy(value)
            wrapper.base = others.get(id(value.base), value.base)
            return wrapper

        return self.of(self._call.exchanged(exchanged))

    def of(self, call: KernelCall) -> "Triton":
        twin = copy.copy(self)
        twin._call = call
        return twin

    def integers(self) -> list[int]:
        return [value for value in self._call.arguments.values() if type(value) is int]

    def overwritable(self) -> list[Any]:
        return [value for name, value in self._call.pointers().items() if name in self._call.tuner.restore_value]

    def outputs(self) -> list[Any]:
        tensors = self.tensors()
        if all(tensor.is_floating_point() for held in tensors.values() for tensor in held):
            return []
        names = only_stored(source_text(self._call.tuner))
        read = {storage_of(tensor) for name, held in tensors.items() if name[1:] not in names for tensor in held}
        return [tensor for held in tensors.values() for tensor in held if storage_of(tensor) not in read]

    def family_of(self, tactic: Any) -> Hashable:
        return repr(self.pick_for(tactic).meta_parameters)

    def pick_for(self, tactic: Any) -> Pick:
        if tactic not in self._tactics:
            raise LookupError(f"the configuration {tactic} is pruned on this rank")
        return self.picks[self._tactics.index(tactic)]

    def config(self, scope: Scope | None) -> TuningConfig:
        strategy = (scope and scope.settings.strategy) or DistributedTuningStrategy.PARALLEL
        # Triton's own tuner also empties L2 before each sample.
        return TuningConfig(use_cold_l2_cache=True, distributed_tuning_strategy=strategy)

    def tensors(self) -> dict[str, list[torch.Tensor]]:
        pointers = self._call.pointers().items()
        return {f"*{name}": held for name, value in pointers if (held := list(tensors_held_by(value)))}

    def kwargs(self) -> dict[str, Any]:
        """As kwargs the tensors are protected and compared, but their shapes stay out of the key, as in Triton."""
        # The first tensor names the device, and a kernel runs on the current one whatever its arguments.
        is_on_cpu = self._call.is_interpreted or not torch.cuda.is_available()
        device = torch.empty(0, device="cpu" if is_on_cpu else "cuda")
        return {"device": device, "key": key_text(self._call), **self.tensors()}

    def look_up(self, site: CallSite, scope: Scope | None) -> Lookup:
        lookup = site.look_up(self, self.config(scope), self.kwargs(), scope)
        lookup.shapes = tuple(tuple(tensor.shape) for held in self.tensors().values() for tensor in held)
        return lookup

    def report_timings(self, lookup: Lookup) -> None:
        entry = lookup.entry  # a pin may have none beneath it
        times_us, tuning_s = (self._times_us(entry), entry.evidence.tuning_s or 0) if entry else ([], 0)
        report_timings(self._call.tuner, times_us, tuning_s)

    def _times_us(self, entry: Entry) -> list[tuple[Pick, float]]:
        with contextlib.suppress(LookupError):  # a tactic's class is unknown here
            timed = ((decode_tactic(f.tactic), f.time_us) for f in entry.evidence.finalists)
            return [
                (self.pick_for(tactic), time_us) for tactic, time_us in timed if time_us and tactic in self._tactics
            ]
        return []

    def first_that_runs(self, launch: Callable[[Pick], Any]) -> tuple[Pick, Any]:
        *others, last = self.picks
        for pick in others:
            with contextlib.suppress(Exception):
                return pick, launch(pick)
        return last, launch(last)
