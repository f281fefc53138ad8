"""One launch of an autotuned kernel, as the tuner sees it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from disttune.cache import Entry, decode_tactic
from disttune.integrations.triton.naming import tactics_of
from disttune.spec import FALLBACK
from disttune.spec.runner import ForeignRunner
from disttune.triton_internals.autotuner import KernelCall, Pick
from disttune.tuner.listing import ListingRunner, UnusablePick


class Triton(ForeignRunner, ListingRunner):
    """A tactic is a configuration's options. The fallback is the first pruned configuration that runs."""

    def __init__(self, call: KernelCall, picks: list[Pick], variant: str, version: str) -> None:
        self._call, self._variant, self.version = call, variant, version
        self._picks = picks
        self._tactics = tactics_of(self._picks)
        self._reference: Pick | None = None

    def unique_id(self) -> str:
        return self._variant

    def get_valid_tactics(self, inputs: list[Any], profile: Any, **kwargs: Any) -> list[Any]:
        return self._tactics

    def as_listed(self, tactic: Any, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if tactic != FALLBACK and tactic not in self._tactics:  # pruning may keep a kernel within bounds
            raise UnusablePick("the kernel has no such configuration, or prunes it for this launch")
        return self._tactics[0 if tactic == FALLBACK else self._tactics.index(tactic)]

    def forward(self, inputs: list[Any], *, tactic: Any = FALLBACK, **kwargs: Any) -> None:
        if tactic != FALLBACK:
            self._call.try_out(self.pick_for(tactic))
        elif self._reference is not None:
            self._call.try_out(self._reference)
        else:
            self._reference, _ = self.first_that_runs(self._call.try_out)

    def must_match(self, tactic: Any) -> bool:
        """With other meta-parameters a right result can be laid out in another way, as one partial sum a block is."""
        return self._reference is not None and self.pick_for(tactic).meta_parameters == self._reference.meta_parameters

    def pick_for(self, tactic: Any) -> Pick:
        if tactic not in self._tactics:
            raise LookupError(f"the configuration {tactic} is pruned on this rank")
        return self._picks[self._tactics.index(tactic)]

    def times_us(self, entry: Entry) -> list[tuple[Pick, float]]:
        """The finalists' times, as far as the evidence, which a file may have in any form, gives them."""
        with contextlib.suppress(LookupError, TypeError, ValueError):
            finalists = ((decode_tactic(f["tactic"]), float(f["time_us"])) for f in entry.evidence["finalists"])
            return [(self.pick_for(tactic), time_us) for tactic, time_us in finalists if tactic in self._tactics]
        return []

    def first_that_runs(self, launch: Callable[[Pick], Any]) -> tuple[Pick, Any]:
        *others, last = self._picks
        for pick in others:
            with contextlib.suppress(Exception):
                return pick, launch(pick)
        return last, launch(last)
