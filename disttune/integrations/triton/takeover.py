"""What a launch of an autotuned kernel does in place of Triton's tuning.

The kernel's `cache` means what it does to Triton: a key that isn't there is pruned and has its arguments reset, and a
configuration that the program has put there runs. disttune only replaces the timing.
"""

import weakref
from collections.abc import Hashable
from typing import Any

import torch

from disttune.integrations.triton import naming, overlap, switch
from disttune.integrations.triton.kernel import CacheItem, Choice, Kernel
from disttune.integrations.triton.runner import Triton
from disttune.log import describe_error
from disttune.serving.lookup import Lookup
from disttune.triton_internals import autotuner as internals
from disttune.triton_internals.autotuner import Autotuner, KernelCall, Method, Pick
from disttune.tuner import AutoTuner

_PRESET = "%r isn't tuned for the keys that had a configuration in its `cache` already. Clear that to have them tuned"
_OWN_BENCH = "%r is left to Triton's tuner, because its own `_bench` may exclude configurations"

_kernels: weakref.WeakKeyDictionary[Autotuner, Kernel] = weakref.WeakKeyDictionary()
_searched: object = None  # the generation of the table that was last found to have no Triton picks


def run(original: Method, tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kernel = _kernels.get(tuner) or _kernels.setdefault(tuner, Kernel())
    if not switch.is_on and not _turn_on_for_loaded_picks():
        return _leave_to_triton(original, kernel, tuner, args, kwargs)
    signature = internals.signature(tuner, args, kwargs)
    if signature is None:
        return original(tuner, *args, **kwargs)
    if (hit := kernel.site.find((signature, kernel.gpu()) if kernel.has_unlike_gpus else signature)) is not None:
        pick, fields, key, item, is_counted = hit.prepared
        if internals.is_unedited(tuner, kernel.configs, key, item.config) and pick.config.__dict__ == fields:
            if is_counted:
                kernel.site.count(hit)
            return pick.serve(tuner, args, kwargs)
    return _run_anew(original, kernel, KernelCall(tuner, args, kwargs), signature)


def _turn_on_for_loaded_picks() -> bool:
    global _searched
    table = AutoTuner.get().state.table
    if switch.is_on is None and (generation := table.generation) is not _searched:
        if any(op.startswith(naming.PREFIX) for op in (*table.pins.ops, *(entry.key.op for entry in table.all()))):
            switch.is_on = True
        else:
            _searched = generation
    return bool(switch.is_on)


def _run_anew(original: Method, kernel: Kernel, call: KernelCall, signature: Hashable) -> Any:
    tuner, args, kwargs = call.tuner, call.args, call.kwargs
    if call.is_for_triton or torch.compiler.is_compiling():
        return _leave_to_triton(original, kernel, tuner, args, kwargs)
    AutoTuner.get().state.deferred.run((kernel, call.key))
    kernel.follow_configs(tuner)
    site, item, gpu = kernel.site, kernel.item_for(call), kernel.gpu()
    picks: list[Pick] = []
    lookup = None
    if internals.has_own_bench(tuner):
        site.warn("own bench", _OWN_BENCH)
    elif item is None or not item.is_preset:
        picks = (item and item.pruned.get(gpu)) or call.pruned()
    elif site.tuning_scope():
        site.warn("preset", _PRESET)

    if len(picks) > 1:
        runner, scope = Triton(call, picks, kernel.variant, kernel.version), site.tuning_scope()
        tuned = _count_tuned(kernel)
        with overlap.deferring(kernel, call, runner, scope if item is None else None) as race:
            if race is not None:
                return race.launch_default(call)
            lookup = runner.look_up(site, scope)
        was_tuned = _count_tuned(kernel) > tuned
        result = _run_chosen(original, kernel, call, item, runner, lookup)
        if lookup.has_pick and (was_tuned or item is None):
            call.announce(runner.pick_for(lookup.tactic), was_tuned=was_tuned)
    elif picks and item is None:
        result = call.run_only(original, picks[0])
        kernel.store(tuner, call.key, picks[0].config)
    else:
        result = _leave_to_triton(original, kernel, tuner, args, kwargs)

    if (item := kernel.item_for(call)) is not None:
        item.pruned[gpu] = picks
        choice = Choice(item.pick, internals.fields_of(item.config), call.key, item, lookup is not None)
        site.keep(signature if gpu is None else (signature, gpu), lookup, choice)
    return result


def _count_tuned(kernel: Kernel) -> int:
    scope = kernel.site.tuning_scope()
    return len(scope.session.summary.tuned) if scope else 0


def _run_chosen(
    original: Method, kernel: Kernel, call: KernelCall, item: CacheItem | None, runner: Triton, lookup: Lookup
) -> Any:
    tuner, site, pick = call.tuner, kernel.site, None

    def serve(pick: Pick) -> Any:
        if item is None:  # so that results are those under Triton's tuner, with a cold or a warm cache of ours
            call.reset(pick)
        return pick.serve(tuner, call.args, call.kwargs)

    if lookup.has_pick:
        try:
            result = serve(pick := runner.pick_for(lookup.tactic))
        except Exception as error:
            if not internals.is_refusal(error):
                raise
            # Something outside the key has changed since it was tuned.
            if item is not None and item.pick == pick:
                internals.own_picks(tuner).pop(call.key, None)
            pick, lookup.has_pick = None, False
            lookup.miss = f"its pick, {lookup.tactic}, doesn't fit these arguments: {describe_error(error)}"
    site.count(lookup)
    if lookup.has_pick:
        runner.report_timings(lookup)
    elif site.tuning_scope():  # Triton's tuner would ignore the budget, and a graph's capture
        pick, result = runner.first_that_runs(serve)
    else:
        result = _leave_to_triton(original, kernel, tuner, call.args, call.kwargs)
    if pick is not None and not AutoTuner.get().state.only_checks:
        kernel.store(tuner, call.key, pick.config, item)
    return result


def _leave_to_triton(
    original: Method, kernel: Kernel, tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Notes a pick that Triton makes, as an entry may replace that, unlike one of the program's."""
    picks = internals.own_picks(tuner)
    known = len(picks)
    try:
        return original(tuner, *args, **kwargs)
    finally:
        if len(picks) > known and (key := KernelCall(tuner, args, kwargs).key) in picks:
            kernel.store(tuner, key, picks[key])
