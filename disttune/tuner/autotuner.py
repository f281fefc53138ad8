"""The tuner."""

import contextlib
import os
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, ClassVar

from disttune import startup
from disttune.cache import CacheError, describe_tactic
from disttune.comm import Communicator, DistributedError, Mapping
from disttune.comm.launcher import detect_launch
from disttune.comm.mapping import fit_mapping
from disttune.log import logger
from disttune.serving.call import Call, check_arguments
from disttune.serving.memo import NO_SIGNATURE, call_signature
from disttune.serving.profiling_cache import ProfilingCache, as_shapes
from disttune.serving.stats import Statistics
from disttune.session.deferred import DeferredRaces
from disttune.session.scope import Scope
from disttune.session.scope_stack import ScopeStack
from disttune.session.state import TunerState
from disttune.spec import FALLBACK, OptimizationProfile, TunableRunner, TuningConfig
from disttune.spec.space import BucketSpace, shapes_of
from disttune.tuner.capture import Capture, Choice, Replay
from disttune.tuner.chooser import Chooser

CACHE_VARIABLE = "DISTTUNE_CACHE"


class AutoTuner:
    """Picks a runner and a tactic for each call. `AutoTuner.get()` is the one that `autotune` loads and saves.

    >>> with disttune.autotune():
    ...     disttune.AutoTuner.get().is_tuning_mode
    True
    """

    _instance: ClassVar["AutoTuner | None"] = None
    _instance_lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self) -> None:
        # These three are for disttune's own packages, and may change with any release.
        self.state = TunerState()
        self.scopes = ScopeStack(self.state, leader=_scope_of_process)
        self.chooser = Chooser(self.state, self.scopes)
        self._profiling_cache = ProfilingCache(self.state.table)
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
        scope = self.scopes.innermost()
        return scope is not None and scope.settings.tune

    @property
    def profiling_cache(self) -> ProfilingCache:
        """The picks in memory. Triton kernels whose races are still to come are tuned first."""
        self.state.run_deferred()
        return self._profiling_cache

    @property
    def stats(self) -> Statistics:
        """Counts for each op, such as `stats[op].hits`, `.misses`, `.failures` and `.tuning_s`."""
        return self.state.stats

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
            self.scopes.innermost()  # outdates its hits if the process has entered or left autotune()
        signature: Hashable
        try:
            signature = call_signature(custom_op, runners, tuning_config, inputs, kwargs)
            lookup = tuning_config.hit_cache.get(signature)
        except NO_SIGNATURE:
            signature = lookup = None
        state = self.state
        if lookup is None or lookup.generation is not state.table.generation:  # `find_hit` would add a tenth to a hit
            lookup = self.chooser.choose((custom_op, runners, tuning_config, inputs, kwargs), signature)
            if lookup.replayed_runner is not None:
                return lookup.replayed_runner, lookup.tactic
        elif lookup.miss is None:
            state.stats.by_op[custom_op].hits += 1
        else:
            self.chooser.count(custom_op, lookup)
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
        group, rounding = self.state.group_of(tuning_config), self._rounding()
        call = None if inputs is None else Call(custom_op, runners, tuning_config, inputs, {})
        shapes = as_shapes(input_shapes)
        if call is not None and len(shapes) == len(call.shapes):
            # Callers describe an input that isn't a tensor in various ways.
            call.shapes = tuple(given if own else () for given, own in zip(shapes, call.shapes, strict=True))
        lookup = None if call is None else self.chooser.resolver.look_up(call, group, rounding)
        if lookup is None or lookup.entry is None:
            shapes = shapes if call is None else call.shapes
            lookup = self.chooser.resolver.look_up_by_shapes(
                custom_op, runners, tuning_config, shapes, call, group, rounding
            )
        if lookup.space is None:
            return False, 0, FALLBACK, None
        return True, lookup.runner_index, lookup.tactic, lookup.space.profile(lookup.space.current)

    def optimization_profiles(self, tuning_config: TuningConfig, inputs: Sequence[Any]) -> list[OptimizationProfile]:
        """Return a profile for each bucket that a call with `tuning_config` and these `inputs` would tune."""
        space = BucketSpace(tuning_config, shapes_of(inputs), self._rounding())
        return [space.profile(bucket) for bucket in space.buckets()]

    def setup_distributed_state(self, mapping: Mapping, dist: Communicator) -> None:
        """Tune with the ranks of `dist`, within the tensor-parallel groups of `mapping`."""
        if not isinstance(mapping, Mapping) or not isinstance(dist, Communicator):
            raise TypeError("setup_distributed_state takes a disttune.Mapping, and an MPIDist or TorchDist")
        self.state.attach(fit_mapping(mapping, dist.rank, dist.world_size, whole_job=False), dist)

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
        self.profiling_cache.clear()
        self.state.notices.clear()

    def reset_statistics(self) -> None:
        """Start `stats` from zero, and let each warning appear again."""
        self.state.stats = Statistics()
        self.state.table.invalidate()  # a kept hit may count in the old ones
        self.state.notices.clear()

    def print_statistics(self) -> None:
        """Print `stats`."""
        print(self.stats)

    def print_profiling_cache(self) -> None:
        """Print a line for each pick and each pin in memory."""
        self.state.run_deferred()
        for entry in sorted(self.state.table.in_use(), key=lambda entry: entry.key):
            call = " ".join(filter(None, (entry.key.op, str(entry.key.shapes), entry.key.inputs, entry.key.options)))
            print(f"{call}: {describe_tactic(entry.tactic)} of {entry.runner}, {entry.evidence.time_us} us")
        for pin in self.state.table.pins.own.active():
            print(f"{pin.op} {pin.bucket or 'in every bucket'}: pinned to {describe_tactic(pin.tactic)}")

    def _rounding(self) -> tuple[int, ...]:
        return () if (scope := self.scopes.innermost()) is None else scope.settings.tuning_buckets

    def _scripted(self, script: Capture | Replay) -> contextlib.AbstractContextManager[None]:
        if self.chooser.script is not None:
            raise RuntimeError("capture() and replay() can't be nested")
        return self.chooser.following(script)


def _scope_of_process() -> Scope | None:
    return None if AutoTuner._instance is None else AutoTuner._instance.scopes.innermost()


def _leave_job_in_child() -> None:
    """A forked process keeps the picks, but isn't a rank, and tunes only as a worker of a command."""
    AutoTuner._instance_lock = threading.Lock()
    if (tuner := AutoTuner._instance) is not None:
        tuner.scopes.entered.clear()
        writer = None if tuner.state.misses is None else tuner.state.misses.writer
        tuner.state.misses = tuner.state.missed = None
        tuner.chooser.tuning_lock = threading.RLock()
        tuner.state.ops_in_progress = []
        tuner.state.deferred = DeferredRaces()
        tuner.state.attach(Mapping(), Communicator())
        if startup.job is not None:  # not yet, since most children never call an op
            tuner.scopes.opener = lambda: startup.enlist(tuner)
        elif writer is not None:
            tuner.state.log_misses(writer.path)


os.register_at_fork(after_in_child=_leave_job_in_child)


def _tuner_from_environment() -> AutoTuner:
    tuner = AutoTuner()
    tuner.scopes.leader = None
    # Under `run`, what the variable names would hide the misses of the command's file.
    if (path := os.environ.get(CACHE_VARIABLE)) and (startup.job is None or startup.job.tunes):
        try:
            tuner.profiling_cache.load_cache(path, detect_launch().rank)
        except (CacheError, DistributedError) as error:
            logger.warning("%s is ignored: %s", CACHE_VARIABLE, error)
    if startup.job is not None:
        startup.enlist(tuner)
    elif path := os.environ.get(startup.MISS_LOG_VARIABLE):
        tuner.state.log_misses(path)
    return tuner
