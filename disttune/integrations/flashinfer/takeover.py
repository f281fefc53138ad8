"""What the methods of FlashInfer's `AutoTuner` do under disttune.

disttune tunes where FlashInfer would, and answers its lookups. FlashInfer's `choose_one` then runs as after loading a
file: it finds every bucket, and has its process group compare the picks.
"""

import dataclasses
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from disttune.integrations.flashinfer import internals, naming, tuning
from disttune.integrations.flashinfer.internals import Config, Found, Runner, Shapes, Tuner, original
from disttune.integrations.flashinfer.request import Request, site_of, stored
from disttune.integrations.flashinfer.runner import Trials
from disttune.serving.lookup import Lookup
from disttune.serving.memo import remember
from disttune.spec import FALLBACK
from disttune.tuner import AutoTuner
from disttune.verify.verifier import VerificationError

_COLLECTIVE = "%r is left to FlashInfer's tuner, because its kernels communicate"
_NO_TENSOR = "%r is left to FlashInfer's tuner, because a size that varies isn't a tensor's"
_OUTSIDE = "%r has no pick for a call outside flashinfer.autotune(), and only calls inside that are tuned"
_DISPUTED = "FlashInfer's process group has no common pick for %r, so its own tuner chooses"
_UNCHECKED = "%r is left to FlashInfer's tuner where its tactics can't be checked: "
_DEFAULT: Found = True, 0, FALLBACK, None


class _Thread(threading.local):
    request: Request | None = None  # the one that FlashInfer's `choose_one` is looking up
    has_tuned = False


_thread = _Thread()
_settled: dict[Hashable, weakref.ref[Any]] = {}  # calls with nothing left to do, and the block in which that holds
_given_up: set[Hashable] = set()  # buckets that a tuning has left without a pick
_disputed: set[Hashable] = set()  # buckets for which the ranks of FlashInfer's group had no one pick
_communicating: set[tuple[str, type]] = (
    set()
)  # ops and their runners' classes, whose default has tried to reach another rank


def patch() -> internals.Patch:
    methods = choose_one, rank_tactics, search_cache, may_select_runner_class, has_picks, discard
    return internals.Patch({method.__name__: method for method in methods})


def choose_one(
    self: Tuner, custom_op: str, runners: Sequence[Runner], tuning_config: Config, inputs: Any, **kwargs: Any
) -> tuple[Runner, Any]:
    with internals.lock_of(self):
        if not _is_ours(self, custom_op, runners, tuning_config, inputs):
            return original.choose_one(self, custom_op, runners, tuning_config, inputs, **kwargs)
        request = Request(self, custom_op, runners, internals.in_effect(self, tuning_config), inputs)
        tunes = request.site.tuning_scope() is not None
        if self.is_tuning_mode:
            _settle(request, kwargs)
            if _communicates(custom_op, runners):
                return choose_one(self, custom_op, runners, tuning_config, inputs, **kwargs)
        lookup = _usable(request, request.shapes)
        if lookup.miss is None or self.is_tuning_mode or not tunes:
            request.site.count(lookup)
        else:
            request.site.warn("outside", _OUTSIDE)
        if lookup.has_pick and (tuning.is_nested() or not self.is_tuning_mode):
            return runners[lookup.runner_index], lookup.tactic
        if tuning.is_nested():
            return runners[0], FALLBACK
        outer = _thread.request, _thread.has_tuned
        _thread.request, _thread.has_tuned = request, tunes and self.is_tuning_mode
        try:
            return original.choose_one(self, custom_op, runners, tuning_config, inputs, **kwargs)
        finally:
            _thread.request, _thread.has_tuned = outer


def rank_tactics(
    self: Tuner,
    custom_op: str,
    runners: Sequence[Runner],
    tuning_config: Config,
    inputs: Any,
    k: int = 1,
    **kwargs: Any,
) -> list[Any]:
    """Each place has its own race and entry. FlashInfer's method calls `choose_one` where one tactic will do."""
    with internals.lock_of(self):
        is_ranking = self.is_tuning_mode and k > (0 if tuning.is_nested() else 1) and len(runners) == 1
        if is_ranking and _is_ours(self, custom_op, runners, tuning_config, inputs):
            config = internals.in_effect(self, tuning_config)
            if (ranked := _ranked(self, custom_op, runners, config, inputs, k, kwargs)) is not None:
                return ranked
        return original.rank_tactics(self, custom_op, runners, tuning_config, inputs, k, **kwargs)


def search_cache(
    self: Tuner,
    custom_op: str,
    runners: Sequence[Runner],
    input_shapes: Shapes,
    tuning_config: Config,
    inputs: Any = None,
    **options: Any,
) -> Found:
    """Without `inputs` there is no key of ours, and FlashInfer's cache answers with what has been handed to it."""
    with internals.lock_of(self):
        request = _request_in_progress(custom_op, runners, inputs)
        has_tuned = request is not None and _thread.has_tuned
        if request is None and inputs is not None and _is_ours(self, custom_op, runners, tuning_config, inputs):
            request = Request(self, custom_op, runners, tuning_config, inputs)
        if request is None or len(input_shapes) != len(inputs) or _is_disputed(request, input_shapes):
            return original.search_cache(self, custom_op, runners, input_shapes, tuning_config, inputs, **options)
        if (lookup := _usable(request, input_shapes, options.get("validation_profile"))).has_pick:
            return True, lookup.runner_index, lookup.tactic, None
        if not _why_unchecked(lookup):
            if has_tuned:  # FlashInfer's tuner would ignore the budget, and check nothing
                _given_up.add(_place(request, input_shapes))
            if _given_up and _place(request, input_shapes) in _given_up:  # an op may raise if it misses after tuning
                return _DEFAULT
        found = original.search_cache(self, custom_op, runners, input_shapes, tuning_config, inputs, **options)
        # Its key holds less than ours, so that pick was checked for another call.
        return _DEFAULT if internals.was_published(found) else found


def may_select_runner_class(self: Tuner, runner_class_name: str) -> bool:
    return runner_class_name in stored().classes or original.may_select_runner_class(self, runner_class_name)


def has_picks(self: Tuner, custom_op: str) -> bool:
    return naming.op_name(custom_op) in stored().ops or original.has_picks(self, custom_op)


def discard(
    self: Tuner, op: str, runners: Sequence[Runner], shapes: Shapes, config: Config, inputs: Any, **options: Any
) -> None:
    """With a group, every rank comes here if any lacks the others' pick. What the group then chooses must stand."""
    if internals.has_group() and (request := _request_in_progress(op, runners, inputs)) is not None:
        had_pick = _usable(request, shapes).has_pick
        _disputed.add(_place(request, shapes))
        if had_pick:  # or its lack has been said
            request.site.warn("disputed", _DISPUTED)
    original.discard(self, op, runners, shapes, config, inputs, **options)


def _is_ours(tuner: Tuner, op: str, runners: Sequence[Runner], config: Config, inputs: Any) -> bool:
    if torch.compiler.is_compiling() or internals.keeps_to_itself(tuner, op, runners):
        return False
    site, scope = site_of(naming.op_name(op)), AutoTuner.get().scopes.innermost()
    if scope is not None and scope.skips(site.op):
        return False
    if _communicates(op, runners):
        site.warn("collective", _COLLECTIVE)
    elif internals.varying_dims(config, inputs) is None:
        site.warn("no tensor", _NO_TENSOR)
    else:
        return True
    return False


def _communicates(op: str, runners: Sequence[Runner]) -> bool:
    return (op, type(runners[0])) in _communicating or any(map(internals.is_collective, runners))


def _request_in_progress(op: str, runners: Sequence[Runner], inputs: Any) -> Request | None:
    """It has the names that the runners had before their preparation."""
    request = _thread.request
    is_same = request is not None and request.op == op and request.runners is runners and request.inputs is inputs
    return request if is_same else None


def _place(request: Request, shapes: Shapes) -> Hashable:
    return request.op, request.names, request.bucket(shapes)


def _is_disputed(request: Request, shapes: Shapes) -> bool:
    return bool(_disputed) and _place(request, shapes) in _disputed


def _why_unchecked(lookup: Lookup) -> str:
    """Why the bucket's entry leaves it to FlashInfer. A pin holds, as does the default once a tactic was wrong."""
    if (entry := lookup.entry) is None or not entry.evidence.kept_default:
        return ""
    is_pinned = any(map(AutoTuner.get().state.table.pins.find, lookup.lookup_keys)) and not lookup.refuses_pin
    has_wrong = any(failure.kind == VerificationError.__name__ for failure in entry.evidence.failures)
    return "" if is_pinned or has_wrong else entry.evidence.unverified_because


def _usable(request: Request, shapes: Shapes, profile: Any = None) -> Lookup:
    """What is left to FlashInfer's tuner has no pick, and isn't a miss."""
    lookup = request.look_up(tuple(map(tuple, shapes)))
    if not lookup.has_pick:
        return lookup
    if cause := _why_unchecked(lookup):
        request.site.warn("unchecked", _UNCHECKED + cause.replace("%", "%%"))
        return dataclasses.replace(lookup, has_pick=False)
    if _is_disputed(request, shapes):
        reason = "the ranks of FlashInfer's process group had different picks"
    elif (lookup.runner_index, lookup.tactic) == (0, FALLBACK) or internals.accepts(
        request.tuner, request.op, request.runners[lookup.runner_index], request.inputs, lookup.tactic, profile
    ):
        return lookup
    else:
        reason = f"validate_tactic or FlashInfer's blocklist refused the bucket's pick, {lookup.tactic!r}"
    return dataclasses.replace(lookup, has_pick=False, miss=reason)


def _settle(request: Request, kwargs: dict[str, Any]) -> None:
    """Once for each call in each block of disttune's, as building a bucket's inputs launches kernels."""
    scope, tunes = AutoTuner.get().scopes.innermost(), request.site.tuning_scope()
    block = scope or AutoTuner.get()
    specs = request.config.dynamic_tensor_specs
    listed = tuple(None if callable(sizes := spec.gen_tuning_buckets) else tuple(sizes) for spec in specs)
    pools = tuple(runner.get_tactic_cache_key(request.inputs) for runner in request.runners)
    mark = request.op, request.names, request.kinds, request.bucket(request.shapes), listed, pools, tuning.is_nested()
    if (known := _settled.get(mark)) is not None and known() is block:
        return
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return
    trials = Trials(request, kwargs)
    if tunes is not None and tuning.communicates(request, trials):
        _communicating.add((request.op, type(request.runners[0])))
        return
    is_settled = tunes is None or tuning.tune(request, trials, tunes)
    if request.after is None and not tuning.is_nested():
        tuning.hand_over(request, trials, has_tuned=tunes is not None)
    if is_settled:
        remember(_settled, mark, weakref.ref(block))


def _ranked(
    tuner: Tuner, op: str, runners: Sequence[Runner], config: Config, inputs: Any, k: int, kwargs: dict[str, Any]
) -> list[Any] | None:
    """None leaves it to FlashInfer, as all the ranks of its group must do alike."""
    tunes = site_of(naming.op_name(op)).tuning_scope() is not None
    if not tunes and internals.has_group():
        return None
    tuning.note_ranking()
    ranked: list[Any] = []
    while len(ranked) < k:
        request = Request(tuner, op, runners, config, inputs, tuple(ranked))
        _settle(request, kwargs)
        if _communicates(op, runners):
            return None
        lookup = _usable(request, request.shapes)
        if not ranked:
            request.site.count(lookup)
            if _why_unchecked(lookup) and not (internals.has_group() or tuning.is_nested()):
                return None
        if not lookup.has_pick or lookup.tactic == FALLBACK:
            return ranked or ([FALLBACK] if tunes or lookup.has_pick else None)
        ranked.append(lookup.tactic)
    return ranked
