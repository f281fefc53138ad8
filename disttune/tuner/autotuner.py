"""The tuner."""

import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import torch

from disttune.cache import CacheError, describe_tactic
from disttune.comm import Communicator, DistributedError, Mapping
from disttune.comm.launcher import detect_launch
from disttune.comm.mapping import fit_mapping
from disttune.log import Notices, logger
from disttune.measure.check import ON_VARIANT
from disttune.selection.tune_call import tune_call
from disttune.serving.call import Call, check_arguments
from disttune.serving.listing import ListingRunner
from disttune.serving.lookup import CacheMissError, Lookup, Resolver
from disttune.serving.memo import NO_SIGNATURE, call_signature, config_signature, remember
from disttune.serving.miss_reasons import MissExplainer
from disttune.serving.profiling_cache import ProfilingCache, as_shapes
from disttune.serving.stats import Statistics
from disttune.session.scope import Scope, open_scope
from disttune.session.session import Session
from disttune.session.settings import Settings
from disttune.session.state import TunerState
from disttune.spec import FALLBACK, FakeTensor, OptimizationProfile, TunableRunner, TuningConfig
from disttune.spec.memory import tensors_held_by
from disttune.spec.space import BucketSpace, shapes_of
from disttune.tuner.capture import Capture, Choice, Replay

CACHE_VARIABLE = "DISTTUNE_CACHE"
THREAD_PATIENCE_S = 120.0  # how long a thread waits for another one's tuning

_Arguments = tuple[str, Sequence[TunableRunner], TuningConfig, Sequence[Any], dict[str, Any]]
_Result = TypeVar("_Result")


class AutoTuner:
    """Picks a runner and a tactic for each call. `AutoTuner.get()` is the one that `autotune` loads and saves.

    >>> with disttune.autotune():
    ...     disttune.AutoTuner.get().is_tuning_mode
    True
    """

    _instance: ClassVar["AutoTuner | None"] = None
    _instance_lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self) -> None:
        self._state = TunerState()
        self._resolver = Resolver(self._state.table)
        self._explainer = MissExplainer(self._state.table)
        self._explained: set[Hashable] = set()  # a reason takes a search, so it is found only for a new warning
        self.profiling_cache = ProfilingCache(self._state.table)
        self._lookups: dict[Hashable, Lookup] = {}
        self._scopes: list[Scope] = []
        self._following: tuple[Scope, Scope] | None = None
        self._joining = threading.Lock()
        self._tuning = threading.RLock()
        self._waited_in_vain = False
        self._script: Capture | Replay | None = None
        self._captured_ops: list[str] | None = None

    @classmethod
    def get(cls) -> "AutoTuner":
        """The process's tuner. It starts with the cache that `DISTTUNE_CACHE` names, if any."""
        if AutoTuner._instance is None:
            with AutoTuner._instance_lock:
                AutoTuner._instance = AutoTuner._instance or _tuner_from_environment()
        return AutoTuner._instance

    @property
    def is_tuning_mode(self) -> bool:
        """Whether the innermost `autotune` block tunes. False outside any block."""
        scope = self._scope()
        return scope is not None and scope.settings.tune

    @property
    def stats(self) -> Statistics:
        """Counts for each op, such as `stats[op].hits`, `.misses`, `.failures` and `.tuning_s`."""
        return self._state.stats

    def choose_one(
        self,
        custom_op: str,
        runners: Sequence[TunableRunner],
        tuning_config: TuningConfig,
        inputs: Sequence[Any],
        **kwargs: Any,
    ) -> tuple[TunableRunner, Any]:
        """Return the `(runner, tactic)` for a call, or `(runners[0], -1)` on a miss. Inside `autotune` it tunes first.

        Args:
            custom_op: The op's name in the cache and in `stats`.
            runners: The op's implementations, whose tactics compete.
            tuning_config: How the op is tuned. Keep it between calls, as lookups are remembered on it.
            inputs: The list that the runner's `forward` gets.
            **kwargs: Passed on to the runners while tuning, and part of the cache key.

        >>> class Double(disttune.TunableRunner):
        ...     def get_valid_tactics(self, inputs, profile):
        ...         return [-1, "add"]
        ...     def forward(self, inputs, *, tactic=-1):
        ...         return inputs[0] + inputs[0] if tactic == "add" else inputs[0] * 2
        >>> runners, config, inputs = [Double()], disttune.TuningConfig(), [torch.ones(2)]
        >>> with disttune.autotune():
        ...     runner, tactic = disttune.AutoTuner.get().choose_one("double", runners, config, inputs)
        >>> runner(inputs, tactic=tactic)
        tensor([2., 2.])
        """
        if self is not AutoTuner._instance:
            self._scope()  # outdates its lookups if the process has entered or left autotune()
        signature: Hashable
        try:
            signature = call_signature(custom_op, runners, tuning_config, inputs, kwargs)
            lookup = tuning_config._lookups.get(signature)
        except NO_SIGNATURE:
            signature = lookup = None
        state = self._state
        if lookup is None or lookup.generation is not state.table.generation or not lookup.is_settled:
            if self._script is not None and not state.ops_in_progress:
                if isinstance(self._script, Replay):
                    return self._script.next_choice(custom_op)
                self._script.record(Call(custom_op, runners, tuning_config, inputs, kwargs))
            lookup = self._resolve((custom_op, runners, tuning_config, inputs, kwargs), signature)
        if lookup.miss is not None:
            self._report_miss(custom_op, lookup)
        else:
            state.stats.by_op[custom_op].hits += 1
        return runners[lookup.runner_index], lookup.tactic

    def search_cache(
        self,
        custom_op: str,
        runners: Sequence[TunableRunner],
        input_shapes: Sequence[Any],
        tuning_config: TuningConfig,
        inputs: Sequence[Any] | None = None,
    ) -> tuple[bool, int, Any, OptimizationProfile | None]:
        """Look a call up without tuning or counting it, and return `(hit, runner_index, tactic, profile)`.

        `custom_op`, `runners` and `tuning_config` are as in `choose_one`. `input_shapes` has a shape for each input.
        It misses if several entries fit, as those of two dtypes do unless you pass the `inputs` too.
        """
        check_arguments(custom_op, runners, tuning_config)
        group, rounding = self._state.group_of(tuning_config), _rounding_in(self._scope())
        call = None if inputs is None else Call(custom_op, runners, tuning_config, inputs, {})
        shapes = as_shapes(input_shapes)
        if call is not None and len(shapes) == len(call.shapes):
            # Callers describe an input that isn't a tensor in various ways.
            call.shapes = tuple(given if own else () for given, own in zip(shapes, call.shapes, strict=True))
        lookup = None if call is None else self._resolver.look_up(call, group, rounding)
        if lookup is None or lookup.entry is None:
            shapes = shapes if call is None else call.shapes
            lookup = self._resolver.look_up_by_shapes(custom_op, runners, tuning_config, shapes, call, group, rounding)
        if lookup.space is None:
            return False, 0, FALLBACK, None
        return True, lookup.runner_index, lookup.tactic, lookup.space.profile(lookup.space.current)

    def optimization_profiles(self, tuning_config: TuningConfig, inputs: Sequence[Any]) -> list[OptimizationProfile]:
        """Return a profile for each bucket that a call with `tuning_config` and these `inputs` would tune."""
        space = BucketSpace(tuning_config, shapes_of(inputs), _rounding_in(self._scope()))
        return [space.profile(bucket) for bucket in space.buckets()]

    def setup_distributed_state(self, mapping: Mapping, dist: Communicator) -> None:
        """Tune with the ranks of `dist`, within the tensor-parallel groups of `mapping`."""
        if not isinstance(mapping, Mapping) or not isinstance(dist, Communicator):
            raise TypeError("setup_distributed_state takes a disttune.Mapping, and an MPIDist or TorchDist")
        self._state.attach(fit_mapping(mapping, dist.rank, dist.world_size, whole_job=False), dist)

    @contextlib.contextmanager
    def capture(self) -> Iterator[Capture]:
        """Record the block's tuned calls. What it yields then gives `replay` every combination of their tactics.

        >>> double = disttune.tunable(["mul", "add"])(lambda x, tactic: x + x if tactic == "add" else x * 2)
        >>> with disttune.AutoTuner.get().capture() as combinations:
        ...     expected = double(torch.ones(2))
        >>> for item in combinations:
        ...     with disttune.AutoTuner.get().replay(item):
        ...         assert torch.equal(double(torch.ones(2)), expected)
        """
        capture = Capture()
        with self._scripted(capture):
            yield capture
        self._captured_ops = capture.ops

    @contextlib.contextmanager
    def replay(self, item: Sequence[Choice]) -> Iterator[None]:
        """Give the block's calls the choices in `item`, a combination from `capture`. Other calls are an error."""
        replay = Replay(item, self._captured_ops)
        with self._scripted(replay):
            yield
        replay.check_finished()

    def clear_cache(self) -> None:
        """Forget the picks in memory, except those that a group of ranks has agreed on. No file changes."""
        self._state.table.clear()
        self._state.notices.clear()
        self._explained.clear()

    def reset_statistics(self) -> None:
        """Start `stats` from zero, and let each warning appear again."""
        self._state.stats = Statistics()
        self._state.table.invalidate()  # a kept hit may count in the old ones
        self._state.notices.clear()
        self._explained.clear()

    def print_statistics(self) -> None:
        """Print `stats`."""
        print(self.stats)

    def print_profiling_cache(self) -> None:
        """Print a line for each pick and each pin in memory."""
        for entry in sorted(self._state.table.in_use(), key=lambda entry: entry.key):
            call = " ".join(filter(None, (entry.key.op, str(entry.key.shapes), entry.key.inputs, entry.key.options)))
            print(f"{call}: {describe_tactic(entry.tactic)} of {entry.runner}, {entry.evidence.time_us} us")
        for pin in self._state.table.pins.own.active():
            print(f"{pin.op} {pin.bucket or 'in every bucket'}: pinned to {describe_tactic(pin.tactic)}")

    def _open(
        self, settings: Settings, path: str | os.PathLike[str] | None, *, must_be_sound: bool = False
    ) -> contextlib.AbstractContextManager[Scope]:
        return open_scope(self._state, self._scopes, settings, path, must_be_sound)

    def _scope(self) -> Scope | None:
        if self._scopes:
            return next(reversed(self._scopes), None)  # another thread may be leaving it
        main = AutoTuner._instance
        if main is self or main is None or (leading := main._scope()) is None:
            return None
        return self._follow(leading)

    def _follow(self, leading: Scope) -> Scope:
        """`autotune` holds for the whole process. Other tuners take its settings, but not its file."""
        with self._joining:
            if self._following is None or self._following[0] is not leading:
                session = Session(self._state, False, None, None)
                leading.cleanups.callback(self._stop_following, session)
                self._following = leading, Scope(self._state, session, leading.settings, None)
                self._state.table.invalidate()
            return self._following[1]

    def _stop_following(self, session: Session) -> None:
        self._following = None
        self._state.table.invalidate()
        session.close()

    def _resolve(self, arguments: _Arguments, signature: Hashable) -> Lookup:
        op, runners, config, inputs, _ = arguments
        scope = self._scope()
        if scope is not None and scope.tunes(op):
            call = Call(*arguments)
            is_settled = self._tune(call, scope)
            lookup = self._look_up(call, scope, is_settled)
        elif signature is None:
            lookup = self._look_up(Call(*arguments), scope, True)
        else:
            # The config may be as new as the call, and have nothing remembered on it.
            try:
                wider: Hashable = signature, config_signature(config, inputs)
                known = self._lookups.get(wider)
            except NO_SIGNATURE:
                wider = known = None
            if known is not None and known.generation is self._state.table.generation:
                lookup = known
            else:
                lookup = self._look_up(Call(*arguments), scope, True)
                # A listing runner's namesakes have other lists.
                if wider is not None and not any(isinstance(runner, ListingRunner) for runner in runners):
                    remember(self._lookups, wider, lookup)
        served = self._state.agreed(arguments, lookup) if config.collective else lookup
        if signature is not None:
            remember(config._lookups, signature, lookup)
        return served

    def _look_up(self, call: Call, scope: Scope | None, is_settled: bool) -> Lookup:
        lookup = self._resolver.look_up(call, self._state.group_of(call.config), _rounding_in(scope))
        # A scope that another thread has opened meanwhile may have work to do, and a script must see every call.
        lookup.is_settled = is_settled and self._script is None and self._scope() is scope
        lookup.space = None
        return lookup

    def _tune(self, call: Call, scope: Scope) -> bool:
        if ON_VARIANT.get() or not _can_launch(call) or not self._take_turn(call.op):
            return False
        try:
            return tune_call(call, scope)
        finally:
            self._waited_in_vain &= bool(self._state.ops_in_progress)
            self._tuning.release()

    # A front that remembers its own lookups has these three, and `_resolve`, in place of `choose_one`.
    def _still_holds(self, lookup: Lookup) -> bool:
        return lookup.is_settled and lookup.generation is self._state.table.generation

    def _is_tuning(self, op: str) -> bool:
        return (scope := self._scope()) is not None and scope.tunes(op)

    def _count(self, op: str, lookup: Lookup) -> None:
        if lookup.miss is None:
            self._state.stats.by_op[op].hits += 1
        else:
            self._report_miss(op, lookup)

    def _report_miss(self, op: str, lookup: Lookup) -> None:
        if ON_VARIANT.get():
            return
        self._state.stats.of(op).count_miss(lookup.shapes)
        scope = self._scope()
        if scope is not None and op in scope.settings.skip_ops:
            return
        state, miss = self._state, lookup.miss or ""
        if (log := state.misses) is not None:
            log.count(op, lookup)
        if scope is not None and scope.settings.strict:
            reason = self._explainer.explain(miss, lookup.lookup_keys)
            raise CacheMissError(f"no tuned tactic for {op!r} at {lookup.shapes}: {reason}")
        topic = "pin" if lookup.refuses_pin else "miss", op
        if topic not in self._explained and len(self._explained) < Notices.LIMIT and (log is None or log.warns):
            self._explained.add(topic)
            further = "only counted, in AutoTuner.stats" if log is None else "listed at the end"
            message = f"%r uses its %s at %s (%s). Further misses are {further}"
            uses = "measured pick" if lookup.has_pick else "fallback"
            state.notices.warn(
                topic, message, op, uses, lookup.shapes, self._explainer.explain(miss, lookup.lookup_keys)
            )

    def _take_turn(self, op: str) -> bool:
        """One thread tunes at a time. Its tactic may itself be waiting for this thread, as it does for autograd's."""
        if self._waited_in_vain or torch._C._current_graph_task_id() != -1:
            return self._tuning.acquire(blocking=False)
        if self._tuning.acquire(timeout=THREAD_PATIENCE_S):
            return True
        self._waited_in_vain = True
        message = "%r isn't tuned in this call: another thread has been tuning for %g s, and may be waiting for it"
        self._state.notices.warn(("busy", op), message, op, THREAD_PATIENCE_S)
        return False

    @contextlib.contextmanager
    def _scripted(self, script: Capture | Replay) -> Iterator[None]:
        if self._script is not None:
            raise RuntimeError("capture() and replay() can't be nested")
        self._script = script
        self._state.table.invalidate()
        try:
            yield
        finally:
            self._script = None
            self._state.table.invalidate()

    def _unscripted(self, call: Callable[..., _Result], *args: Any) -> _Result:
        """Hides from `capture` and `replay` a call that only some of an op's tactics make."""
        if (script := self._script) is None:
            return call(*args)
        self._script = None
        try:
            return call(*args)
        finally:
            self._script = script
            self._state.table.invalidate()  # or its lookup would hide the next equal call too


def _rounding_in(scope: Scope | None) -> tuple[int, ...]:
    return () if scope is None else scope.settings.tuning_buckets


def _can_launch(call: Call) -> bool:
    """Timing would break a CUDA graph's capture, and means nothing on tensors without data."""
    if torch.compiler.is_compiling() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return False
    if torch.jit.is_tracing() or any(isinstance(value, FakeTensor) for value in call.inputs):
        return False
    fake = torch._subclasses.FakeTensor
    return not any(tensor.is_meta or isinstance(tensor, fake) for tensor in tensors_held_by([call.inputs, call.kwargs]))


def _leave_job_in_child() -> None:
    """A forked process keeps the picks, but isn't a rank and doesn't tune."""
    AutoTuner._instance_lock = threading.Lock()
    if (tuner := AutoTuner._instance) is not None:
        tuner._scopes.clear()
        tuner._state.misses = None
        tuner._tuning = threading.RLock()
        tuner._state.attach(Mapping(), Communicator())


os.register_at_fork(after_in_child=_leave_job_in_child)


def _tuner_from_environment() -> AutoTuner:
    tuner = AutoTuner()
    if path := os.environ.get(CACHE_VARIABLE):
        try:
            tuner.profiling_cache.load_cache(path, detect_launch().rank)
        except (CacheError, DistributedError) as error:
            logger.warning("%s is ignored: %s", CACHE_VARIABLE, error)
    return tuner
