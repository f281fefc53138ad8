"""What a front, such as a ready-made op or a Triton kernel, calls the process's tuner through."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from disttune.selection.deferral import Deferral
from disttune.serving.call import Call
from disttune.serving.hit_cache import HitCache, find_hit, keep_hit
from disttune.serving.lookup import Lookup
from disttune.serving.memo import call_signature
from disttune.session.scope import Scope
from disttune.spec import TunableRunner, TuningConfig
from disttune.tuner.autotuner import AutoTuner

Result = TypeVar("Result")


class CallSite:
    """One op, and its hits under the front's own signatures, which let a repeated call skip the front's checks too."""

    def __init__(self, op: str) -> None:
        self.op = op
        self._hits: HitCache = {}

    def find(self, signature: Hashable) -> Lookup | None:
        """What `keep` was given, as long as it holds. It isn't counted."""
        return find_hit(self._hits, signature, AutoTuner.get().state.table.generation)

    def keep(self, signature: Hashable, lookup: Lookup | None, prepared: Any = None) -> None:
        """`prepared` is whatever the front needs to repeat the call. Without `lookup`, the front has chosen itself."""
        lookup = lookup or Lookup(AutoTuner.get().state.table.generation, ())
        keep_hit(self._hits, signature, dataclasses.replace(lookup, prepared=prepared))

    def choose(self, runner: TunableRunner, config: TuningConfig, inputs: Sequence[Any], **kwargs: Any) -> Lookup:
        """As `choose_one`, for arguments that the front has checked."""
        tuner, arguments = AutoTuner.get(), (self.op, (runner,), config, inputs, kwargs)
        signature = call_signature(*arguments)
        if (lookup := find_hit(config.hit_cache, signature, tuner.state.table.generation)) is None:
            return tuner.chooser.choose(arguments, signature)
        tuner.chooser.count(self.op, lookup)
        return lookup

    def look_up(
        self, runner: TunableRunner, config: TuningConfig, kwargs: dict[str, Any], scope: Scope | None = None
    ) -> Lookup:
        """As `choose` with no inputs, but the front calls `count` later, and `capture` and `replay` don't see it."""
        return AutoTuner.get().chooser.look_up((self.op, (runner,), config, [], kwargs), scope=scope)

    @contextlib.contextmanager
    def deferring(
        self, runner: TunableRunner, config: TuningConfig, kwargs: dict[str, Any], scope: Scope
    ) -> Iterator[Deferral | None]:
        """None unless `look_up` would race, and that may be put off."""
        call = Call(self.op, (runner,), config, [], kwargs)
        with AutoTuner.get().chooser.turn(call) as has_turn:
            yield deferral if has_turn and (deferral := Deferral(call, scope)).is_allowed else None

    def tune(self, runner: TunableRunner, config: TuningConfig, inputs: Sequence[Any], **kwargs: Any) -> None:
        """For inputs that no call is about to run on."""
        if (scope := self.tuning_scope()) is not None:
            AutoTuner.get().chooser.tune(Call(self.op, (runner,), config, inputs, kwargs), scope)

    def count(self, lookup: Lookup) -> None:
        AutoTuner.get().chooser.count(self.op, lookup)

    def tuning_scope(self) -> Scope | None:
        """The innermost `autotune` block, if it tunes this op."""
        scope = AutoTuner.get().scopes.innermost()
        return scope if scope is not None and scope.tunes(self.op) else None

    def warn(self, topic: str, message: str) -> None:
        """Once for each `topic`. The `%r` in `message` is the op."""
        AutoTuner.get().state.notices.warn((topic, self.op), message, self.op)


def unrecorded(call: Callable[..., Result], *args: Any) -> Result:
    """Hides from `capture` and `replay` a call that only some of an op's tactics make."""
    chooser = AutoTuner.get().chooser
    if chooser.script is None:
        return call(*args)
    with chooser.following(None):
        return call(*args)
