"""All use of FlashInfer's insides. It is imported once the program has imported a release that `switch` knows."""

import copy
import dataclasses
import functools
import importlib
import inspect
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import torch

# FlashInfer's own objects.
Tuner: TypeAlias = Any
Runner: TypeAlias = Any
Config: TypeAlias = Any
Profile: TypeAlias = Any
Shapes = tuple[tuple[int, ...], ...]
Found = tuple[bool, int, Any, Profile]  # as `search_cache` returns it

_module: Any = importlib.import_module("flashinfer.autotuner.autotuner")

# What the takeover calls the methods that it gets in front of.
_METHODS = {
    "choose_one": "choose_one",
    "rank_tactics": "rank_tactics",
    "search_cache": "search_cache",
    "may_select_runner_class": "may_select_runner_class",
    "has_picks": "_has_tune_data",
    "discard": "_discard_profile_cache",
}
original = types.SimpleNamespace(**{ours: getattr(_module.AutoTuner, name) for ours, name in _METHODS.items()})
lock_of = operator.attrgetter("_lock")  # of a tuner. It is reentrant


class Patch:
    def __init__(self, methods: Mapping[str, Callable[..., Any]]) -> None:
        self._methods = methods

    def apply(self) -> None:
        self._put(self._methods)

    def undo(self) -> None:
        self._put(vars(original))

    def _put(self, methods: Mapping[str, Callable[..., Any]]) -> None:
        for ours, name in _METHODS.items():
            setattr(_module.AutoTuner, name, methods[ours])
        _module._advance_winner_sources_generation()  # some ops remember their lookups until this moves


@functools.cache
def version() -> str:
    """A tactic may be an index into the plans of any of these libraries."""
    return ", ".join(f"{name} {value}" for name, value in _module._collect_metadata().items() if name != "gpu")


def keeps_to_itself(tuner: Tuner, op: str, runners: Sequence[Runner]) -> bool:
    """The program skips the op, audits FlashInfer's own store, or makes a call that FlashInfer will refuse."""
    local = tuner._v2_local
    if op in tuner._effective_skip_ops or local.replay_report is not None or local.strict_replay:
        return True
    return not runners or not all(isinstance(runner, _module.TunableRunner) for runner in runners)


def is_collective(runner: Runner) -> bool:
    """These kernels wait for their peers on the GPU, where nothing can stop a trial that runs on one rank."""
    return any(kind.__module__.startswith(("flashinfer.comm.", "flashinfer.moe_ep.")) for kind in type(runner).__mro__)


def has_group() -> bool:
    return _module.get_autotune_process_group() is not None


def own_hash(runner: Runner) -> Any:
    """Its `__hash__`, unless that is the base class's, which takes all the attributes."""
    return None if (method := type(runner).__hash__) is _module.TunableRunner.__hash__ else method


def is_named_by_extras(runner: Runner) -> bool:
    """The hash of these is their extras and their shard. Other runners hash settings that their extras lack."""
    return getattr(own_hash(runner), "__module__", None) == "flashinfer.fused_moe.runners"


def is_runner(value: Any) -> bool:
    return isinstance(value, _module.TunableRunner)


def in_effect(tuner: Tuner, config: Config) -> Config:
    """With what the open `autotune` or `autotune_v2` block overrides."""
    replays = tuner._override_cuda_graph_profile_replays
    if tuner._override_tuning_buckets is not None or tuner._override_round_up or replays is not None:
        config = tuner._apply_tuning_overrides(config)
    policy = tuner._effective_measure_policy
    return config if policy is None else tuner._apply_measure_policy(config, policy)


def shapes_of(tuner: Tuner, inputs: Sequence[Any]) -> Shapes:
    return tuner._get_input_sizes(inputs)


def bucketed(tuner: Tuner, config: Config, shapes: Shapes) -> Shapes:
    return tuner._find_nearest_profile(shapes, config)


def profiles(tuner: Tuner, config: Config, inputs: Sequence[Any]) -> list[Profile]:
    return tuner._generate_optimization_profiles(config, inputs)


def profile_at(tuner: Tuner, config: Config, inputs: Sequence[Any], sizes: Sequence[int]) -> Profile:
    pairs = zip(config.dynamic_tensor_specs, sizes, strict=True)
    specs = tuple(dataclasses.replace(spec, gen_tuning_buckets=(size,)) for spec, size in pairs)
    return profiles(tuner, dataclasses.replace(config, dynamic_tensor_specs=specs), inputs)[0]


def synthesized(tuner: Tuner, profile: Profile, inputs: Sequence[Any]) -> list[Any]:
    """Inputs with a dimension that varies come from their initializers. The others are the caller's."""
    return tuner._prepare_input_tensors(profile, inputs)


def allowed(tuner: Tuner, op: str, runner: Runner, tactics: Any) -> list[Any]:
    return list(tuner._blocklist.filter(op, runner, tactics))


def as_plain_data(tactic: Any) -> Any:
    """As FlashInfer's files give it back: a binding's array becomes a tuple."""
    return _module._tactic_to_json_hashable(tactic)


def accepts(tuner: Tuner, op: str, runner: Runner, inputs: Any, tactic: Any, profile: Profile = None) -> bool:
    """What FlashInfer asks at each hit."""
    if tuner._blocklist.is_blocked(op, type(runner).__name__, tactic):
        return False
    return tuner._tactic_still_valid(runner, inputs, tactic, op, "disttune", validation_profile=profile)


def measuring() -> AbstractContextManager[None]:
    """In it, runners write to trial buffers, and raise where they would quietly run their default."""
    return _module._profile_measurement_scope()


def needs_preparation(runner: Runner) -> bool:
    return "do_preparation" in inspect.signature(runner.forward).parameters


def prepare(runner: Runner, inputs: list[Any], tactics: list[Any], profile: Profile, kwargs: dict[str, Any]) -> None:
    if not runner.precompile_tactics(inputs, tactics, profile, **kwargs):
        runner(inputs, tactic=-1, do_preparation=True, **kwargs)


def compile_ahead(tuner: Tuner, op: str, runner: Runner, inputs: Sequence[Any], missing: list[Profile]) -> None:
    runner.schedule_precompile(inputs, missing, functools.partial(tuner._blocklist.filter, op))


def publish(
    tuner: Tuner,
    op: str,
    runners: Sequence[Runner],
    config: Config,
    inputs: Sequence[Any],
    found: Found,
    time_us: float | None,
) -> None:
    """Put a pick in FlashInfer's cache, for the ops that read that directly and for the program's `save_configs`."""
    _, index, tactic, profile = found
    profile, runner = copy.copy(profile), runners[index]
    profile.is_from_disttune = True
    shapes = profile.get_opt_shapes()
    key = tuner._get_cache_key(op, runner, shapes, config, runner.get_cache_key_extras(inputs))
    original.discard(tuner, op, runners, shapes, config, inputs, republish_key=key.file_key)
    covered = _module._ProfilingCandidates.from_runners(runners, inputs, race_default=tuner._in_v2_context)
    record = {} if time_us is None else {"time_ms": time_us / 1000}
    tuner._cache_profile_result(key, profile, config, tactic, record, profiling_candidates=covered)


def was_published(found: Found) -> bool:
    return hasattr(found[3], "is_from_disttune")


def varying_dims(config: Config, inputs: Sequence[Any]) -> list[list[tuple[int, int]]] | None:
    """For each dynamic spec, the tensors' dimensions that it names. None if one takes its size from no tensor."""
    dims = [list(zip(spec.input_idx, spec.dim_idx, strict=True)) for spec in config.dynamic_tensor_specs]
    if not all(isinstance(inputs[linked[0][0]], torch.Tensor) for linked in dims):
        return None
    return [[(index, dim) for index, dim in linked if isinstance(inputs[index], torch.Tensor)] for linked in dims]
