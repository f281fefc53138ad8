"""From a call to what it runs: a lookup, with a tuning first if one is due."""

import contextlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from disttune.cache.text import one_line
from disttune.measure.check import ON_VARIANT
from disttune.selection.check_all import check_call
from disttune.selection.missed_buckets import tune_with_misses
from disttune.selection.tune_call import is_awaited, tune_call
from disttune.serving.call import Call
from disttune.serving.hit_cache import HitCache, find_hit, keep_hit
from disttune.serving.lookup import CacheMissError, Lookup, Resolver
from disttune.serving.memo import NO_SIGNATURE, config_signature
from disttune.session.scope import Scope
from disttune.session.scope_stack import ScopeStack
from disttune.session.state import TunerState
from disttune.spec import FakeTensor, TunableRunner, TuningConfig
from disttune.spec.memory import tensors_held_by
from disttune.spec.traits import traits_of
from disttune.tuner.capture import Capture, Replay

THREAD_PATIENCE_S = 120.0  # how long a thread waits for another one's tuning
MANY_KEYS = 32  # of one op, that differ in more than their tensors

_IGNORE_IT = "If an argument changes often and decides nothing, as a counter does, list it in key_ignore"
_MANY_KEYS = f"%r is tuned anew for each value of its arguments and their attributes: %d so far, now (%s). {_IGNORE_IT}"

_Arguments = tuple[str, Sequence[TunableRunner], TuningConfig, Sequence[Any], dict[str, Any]]


class Chooser:
    def __init__(self, state: TunerState, scopes: ScopeStack) -> None:
        self.state, self.scopes = state, scopes
        self.resolver = Resolver(state.table)
        self.script: Capture | Replay | None = None
        self.tuning_lock = threading.RLock()
        self._waited_in_vain = False
        self._for_any_config: HitCache = {}  # a config may be as new as the call, and have nothing remembered on it
        self._values_tuned: dict[str, set[str]] = {}

    def choose(self, arguments: _Arguments, signature: Hashable) -> Lookup:
        """For a call that has no hit: it is looked up and counted, and `capture` and `replay` see it."""
        op = arguments[0]
        if self.script is not None and not self.state.ops_in_progress:
            if isinstance(self.script, Replay):
                runner, tactic = self.script.next_choice(op)
                return Lookup(None, (), tactic=tactic, is_settled=False, replayed_runner=runner)
            self.script.record(Call(*arguments))
        self.count(op, lookup := self.look_up(arguments, signature))
        return lookup

    def look_up(self, arguments: _Arguments, signature: Hashable = None, scope: Scope | None = None) -> Lookup:
        """Tunes first where that is due. With a `signature`, the lookup is remembered on the config."""
        op, _, config, _, _ = arguments
        scope = scope or self.scopes.innermost()
        if scope is not None and scope.tunes(op):
            call = Call(*arguments)
            is_settled = self.tune(call, scope)
            lookup = self._resolve(call, scope, is_settled)
        else:
            lookup = self._recall_or_resolve(arguments, signature, scope)
        if config.collective:
            lookup = self.state.agreed(arguments, lookup)
        keep_hit(config.hit_cache, signature, lookup)
        return lookup

    def tune(self, call: Call, scope: Scope) -> bool:
        """Returns whether the same call can skip this from now on."""
        with self.turn(call, scope) as has_turn:
            if not has_turn:
                return False
            missed, is_settled = self.state.missed, False
            if not self.state.only_checks:
                self._note_values(call)
                is_settled = tune_call(call, scope) if missed is None else tune_with_misses(call, scope, missed)
            if self.state.check_all is not None:
                check_call(call, scope, self.state.check_all)
            self.state.on_tuned()
            return is_settled

    @contextlib.contextmanager
    def turn(self, call: Call, scope: Scope | None = None) -> Iterator[bool]:
        """Whether this thread may tune `call` in the block. One without a key may only meet the ranks of a `scope`."""
        is_due = not ON_VARIANT.get() and _can_launch(call) and (call.has_key or (scope and is_awaited(call, scope)))
        if not is_due or not self._take_turn(call.op):
            yield False
            return
        try:
            yield True
        finally:
            self._waited_in_vain &= bool(self.state.ops_in_progress)
            self.tuning_lock.release()

    def count(self, op: str, lookup: Lookup) -> None:
        """An op's first miss is said, and under `strict` every miss is raised."""
        state = self.state
        if lookup.miss is None:
            state.stats.by_op[op].hits += 1
            return
        if ON_VARIANT.get() or state.only_checks:
            return
        state.stats.of(op).count_miss(lookup.shapes)
        scope = self.scopes.innermost()
        if scope is not None and op in scope.settings.skip_ops:
            return
        if (log := state.misses) is not None:
            log.count(op, lookup)
        if scope is not None and scope.settings.strict:
            reason = state.explainer.explain(lookup.miss, lookup.lookup_keys)
            raise CacheMissError(f"no tuned tactic for {op!r} at {lookup.shapes}: {reason}")
        topic = "pin" if lookup.refuses_pin else "miss", op
        if state.notices.is_new(topic) and (log is None or log.warns):  # finding the reason takes a search
            further = "only counted, in AutoTuner.stats" if log is None else "listed at the end"
            further = "logged" if log is not None and log.writer is not None else further
            message = f"%r uses its %s at %s (%s). Further misses are {further}"
            uses = "measured pick" if lookup.has_pick else "fallback"
            reason = state.explainer.explain(lookup.miss, lookup.lookup_keys)
            if "other flags" in reason:
                message += f". {_IGNORE_IT}"
            state.notices.warn(topic, message, op, uses, lookup.shapes, reason)

    @contextlib.contextmanager
    def following(self, script: Capture | Replay | None) -> Iterator[None]:
        """Nothing is remembered under a script, since it must see every call."""
        outer, self.script = self.script, script
        self.state.table.invalidate()
        try:
            yield
        finally:
            self.script = outer
            self.state.table.invalidate()

    def _note_values(self, call: Call) -> None:
        seen = self._values_tuned.setdefault(call.op, set())
        if len(seen) < MANY_KEYS and not (call.traits.is_foreign or call.traits.is_ready_made):
            seen.add(values := ", ".join(filter(None, (*call.keyed.inputs, *call.keyed.options))))
            if len(seen) == MANY_KEYS:
                self.state.notices.warn(("many keys", call.op), _MANY_KEYS, call.op, MANY_KEYS, one_line(values))

    def _recall_or_resolve(self, arguments: _Arguments, signature: Hashable, scope: Scope | None) -> Lookup:
        _, runners, config, inputs, _ = arguments
        if signature is None:
            return self._resolve(Call(*arguments), scope, True)
        try:
            wider: Hashable = signature, config_signature(config, inputs)
            if (known := find_hit(self._for_any_config, wider, self.state.table.generation)) is not None:
                return known
        except NO_SIGNATURE:
            wider = None
        lookup = self._resolve(Call(*arguments), scope, True)
        if not traits_of(runners[0]).knows_its_list:  # or its namesakes may have other lists
            keep_hit(self._for_any_config, wider, lookup)
        return lookup

    def _resolve(self, call: Call, scope: Scope | None, is_settled: bool) -> Lookup:
        rounding = () if scope is None else scope.settings.tuning_buckets
        lookup = self.resolver.look_up(call, self.state.group_of(call.config), rounding)
        # A scope that another thread has opened meanwhile may have work to do.
        lookup.is_settled &= is_settled and self.script is None and self.scopes.innermost() is scope
        lookup.space = None
        return lookup

    def _take_turn(self, op: str) -> bool:
        """One thread tunes at a time. Its tactic may itself be waiting for this thread, as it does for autograd's."""
        if self._waited_in_vain or torch._C._current_graph_task_id() != -1:
            return self.tuning_lock.acquire(blocking=False)
        if self.tuning_lock.acquire(timeout=THREAD_PATIENCE_S):
            return True
        self._waited_in_vain = True
        message = "%r isn't tuned in this call: another thread has been tuning for %g s, and may be waiting for it"
        self.state.notices.warn(("busy", op), message, op, THREAD_PATIENCE_S)
        return False


def _can_launch(call: Call) -> bool:
    """Timing would break a CUDA graph's capture, and means nothing on tensors without data."""
    if torch.compiler.is_compiling() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return False
    if torch.jit.is_tracing() or any(isinstance(value, FakeTensor) for value in call.inputs):
        return False
    fake = torch._subclasses.FakeTensor
    return not any(tensor.is_meta or isinstance(tensor, fake) for tensor in tensors_held_by([call.inputs, call.kwargs]))
