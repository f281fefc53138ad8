"""What a launch of an autotuned kernel does in place of Triton's tuning."""

import threading
import weakref
from collections.abc import Hashable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from disttune.integrations.triton import naming
from disttune.integrations.triton.runner import Triton
from disttune.log import describe_error
from disttune.spec import DistributedTuningStrategy, TuningConfig
from disttune.spec.memory import tensors_held_by
from disttune.triton_internals import autotuner as internals
from disttune.triton_internals.autotuner import Autotuner, KernelCall, Method, Pick
from disttune.tuner import AutoTuner
from disttune.tuner.lookup import Lookup
from disttune.tuner.memo import remember


class _Choice(NamedTuple):
    lookup: Lookup
    pick: Pick | None  # None leaves the launch to Triton


class _Kernel:
    """What is kept for one `@triton.autotune`."""

    def __init__(self, tuner: Autotuner) -> None:
        function = internals.source_function(tuner)
        assert function is not None
        self.configs = list(internals.configs_of(tuner))
        self.op, self.version = naming.op_name(function), naming.source_digest(tuner)
        self.variant = naming.variant(function, list(map(Pick.of, self.configs)))
        self.pruned: dict[Hashable, list[Pick]] = {}  # as in Triton, a key's first launch decides
        self.choices: dict[Hashable, _Choice] = {}
        self.lent: set[Hashable] = set()  # the keys among Triton's own picks that came from here


class _InTriton(threading.local):
    tuner: Autotuner = None  # the one that is tuning a miss by itself


_kernels: weakref.WeakKeyDictionary[Autotuner, _Kernel] = weakref.WeakKeyDictionary()
_in_triton = _InTriton()
_patches: dict[ModuleType, internals.Patch] = {}


def begin(module: ModuleType) -> None:
    _patches.setdefault(module, internals.Patch(module, _run, _bench)).apply()


def end() -> None:
    for patch in _patches.values():
        patch.undo()
    for tuner in list(_kernels):
        _forget(tuner)


def _forget(tuner: Autotuner) -> None:
    kernel = _kernels.pop(tuner, None)
    for key in () if kernel is None else kernel.lent:
        internals.own_picks(tuner).pop(key, None)


def _run(original: Method, tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    signature = internals.signature(tuner, args, kwargs)
    if signature is None:
        return original(tuner, *args, **kwargs)
    kernel, chooser = _kernels.get(tuner), AutoTuner.get()
    if kernel is not None and kernel.configs != internals.configs_of(tuner):
        _forget(tuner)
        kernel = None
    choice = None if kernel is None else kernel.choices.get(signature)
    if kernel is None or choice is None or not chooser._still_holds(choice.lookup):
        return _run_anew(original, KernelCall(tuner, args, kwargs), signature)
    chooser._count(kernel.op, choice.lookup)
    if choice.pick is None:
        return original(tuner, *args, **kwargs)
    return choice.pick.serve(tuner, args, kwargs)


def _run_anew(original: Method, call: KernelCall, signature: Hashable) -> Any:
    if call.is_for_triton or torch.compiler.is_compiling():
        return _leave_to_triton(original, call)
    kernel, runner, lookup = _choose(call)
    picks, pick = internals.own_picks(call.tuner), None

    def serve(pick: Pick) -> Any:
        # So that a program gets the results that it gets under Triton's tuner, with a cold or a warm cache.
        if call.key not in picks:
            call.reset(pick)
        return pick.serve(call.tuner, call.args, call.kwargs)

    if lookup.has_pick:
        try:
            result = serve(pick := runner.pick_for(lookup.tactic))
        except Exception as error:
            if not internals.is_refusal(error):
                raise
            # Something outside the key has changed since it was tuned.
            pick, lookup.has_pick = None, False
            lookup.miss = f"its pick, {lookup.tactic}, doesn't fit these arguments: {describe_error(error)}"
    AutoTuner.get()._count(kernel.op, lookup)
    if lookup.has_pick:
        entry = lookup.entry  # a pin may have none beneath it
        times_us, tuning_s = (runner.times_us(entry), entry.evidence.get("tuning_s", 0)) if entry else ([], 0)
        internals.report_timings(call.tuner, times_us, tuning_s)
    elif AutoTuner.get()._is_tuning(kernel.op):  # Triton's tuner would ignore the budget, and a graph's capture
        pick, result = runner.first_that_runs(serve)
    else:
        if call.key in kernel.lent:
            kernel.lent.discard(call.key)
            picks.pop(call.key, None)
        result = _leave_to_triton(original, call)
    if pick is not None:
        picks[call.key] = pick.config
        kernel.lent.add(call.key)
    remember(kernel.choices, signature, _Choice(lookup, pick))
    return result


def _bench(original: Method, tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Reached from a subclass that has a `run` of its own, once for each configuration."""
    if _in_triton.tuner is not tuner and not (call := internals.from_bench(tuner, args, kwargs)).is_for_triton:
        kernel, runner, lookup = _choose(call)
        AutoTuner.get()._count(kernel.op, lookup)
        if lookup.has_pick:
            kernel.lent.add(call.key)
            return runner.pick_for(lookup.tactic).bench_result(kwargs)
    return original(tuner, *args, **kwargs)


def _leave_to_triton(original: Method, call: KernelCall) -> Any:
    earlier, _in_triton.tuner = _in_triton.tuner, call.tuner
    try:
        return original(call.tuner, *call.args, **call.kwargs)
    finally:
        _in_triton.tuner = earlier


def _choose(call: KernelCall) -> tuple[_Kernel, Triton, Lookup]:
    kernel = _kernels.get(call.tuner) or _kernels.setdefault(call.tuner, _Kernel(call.tuner))
    if (picks := kernel.pruned.get(call.key)) is None:
        remember(kernel.pruned, call.key, picks := call.pruned())
    runner, chooser = Triton(call, picks, kernel.variant, kernel.version), AutoTuner.get()
    context = chooser._context()
    strategy = (context and context.settings.strategy) or DistributedTuningStrategy.PARALLEL
    # Triton's own tuner also empties L2 before each sample.
    config = TuningConfig(use_cold_l2_cache=True, distributed_tuning_strategy=strategy)
    # As kwargs the tensors are protected and compared, but their shapes stay out of the key, as they do in Triton.
    tensors = {f"*{name}": held for name, value in call.pointers().items() if (held := list(tensors_held_by(value)))}
    # The first tensor names the device, and a kernel runs on the current one whatever its arguments.
    device = torch.empty(0, device="cpu" if call.is_interpreted or not torch.cuda.is_available() else "cuda")
    kwargs = {"device": device, "key": naming.key_text(call), **tensors}
    lookup = chooser._resolve((kernel.op, [runner], config, [], kwargs), None)
    lookup.shapes = tuple(tuple(tensor.shape) for held in tensors.values() for tensor in held)
    return kernel, runner, lookup
