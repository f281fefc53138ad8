"""One launch of an autotuned kernel, as the tuner sees it."""

import contextlib
import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from disttune.cache import Entry, decode_tactic
from disttune.integrations.triton.naming import tactics_of
from disttune.spec import FALLBACK, TunableRunner
from disttune.spec.traits import Traits, UnusablePick
from disttune.triton_internals.autotuner import KernelCall, Pick
from disttune.verify.walk import replaced


class Triton(Traits, TunableRunner):
    """A tactic is a configuration's options."""

    knows_its_list = is_foreign = True

    def __init__(self, call: KernelCall, picks: list[Pick], variant: str, version: str) -> None:
        self._call, self._variant, self.version = call, variant, version
        self._picks = picks
        self._tactics = tactics_of(self._picks)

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

        call, twin = self._call, copy.copy(self)
        kwargs = {name: exchanged(value) if name in call.arguments else value for name, value in call.kwargs.items()}
        twin._call = KernelCall(call.tuner, tuple(map(exchanged, call.args)), kwargs)
        return twin

    def integers(self) -> list[int]:
        return [value for value in self._call.arguments.values() if type(value) is int]

    def overwritable(self) -> list[Any]:
        return [value for name, value in self._call.pointers().items() if name in self._call.tuner.restore_value]

    def family_of(self, tactic: Any) -> Hashable:
        return repr(self.pick_for(tactic).meta_parameters)

    def pick_for(self, tactic: Any) -> Pick:
        if tactic not in self._tactics:
            raise LookupError(f"the configuration {tactic} is pruned on this rank")
        return self._picks[self._tactics.index(tactic)]

    def times_us(self, entry: Entry) -> list[tuple[Pick, float]]:
        with contextlib.suppress(LookupError):  # a tactic's class is unknown here
            timed = ((decode_tactic(f.tactic), f.time_us) for f in entry.evidence.finalists)
            return [
                (self.pick_for(tactic), time_us) for tactic, time_us in timed if time_us and tactic in self._tactics
            ]
        return []

    def first_that_runs(self, launch: Callable[[Pick], Any]) -> tuple[Pick, Any]:
        *others, last = self._picks
        for pick in others:
            with contextlib.suppress(Exception):
                return pick, launch(pick)
        return last, launch(last)
