"""Asks runners for their tactics: while tuning, and while serving where a list may depend on the size."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from disttune.cache import Entry
from disttune.log import describe_error
from disttune.search import Space
from disttune.serving.call import Call
from disttune.serving.listing import Listing
from disttune.serving.memo import remember
from disttune.spec import OptimizationProfile
from disttune.spec.inputs import hooked_inputs
from disttune.spec.runner import listing_kwargs
from disttune.spec.space import BucketSpace
from disttune.spec.traits import UnusablePick
from disttune.verify.guard import Arguments
from disttune.verify.randomness import without_draws
from disttune.verify.scope import apart_from_caller


class TacticTypeError(TypeError):
    """A runner listed something that can't be stored. Unlike a failure to list, a rerun won't mend it."""


class Relister:
    def __init__(self) -> None:
        self._refusals: dict[Hashable, str] = {}  # empty for a pick that is listed

    def require_listed(self, call: Call, space: BucketSpace, entry: Entry, details: Hashable) -> None:
        """Raises UnusablePick. The runner is asked once for each shape, and each of the call's other `details`."""
        question = entry.storage_key, entry.tuning_id, repr(entry.tactic), call.shapes, details
        if (refusal := self._refusals.get(question)) is None:
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                raise UnusablePick("its runner can't be asked about a new size while a CUDA graph is captured")
            remember(self._refusals, question, refusal := _refusal(call, space, entry))
        if refusal:
            raise UnusablePick(refusal)


def _refusal(call: Call, space: BucketSpace, entry: Entry) -> str:
    pick = call.picked_in(entry)
    try:
        with apart_from_caller(call.device):
            arguments = Arguments(own_inputs(call), call.kwargs)
            is_listed = pick in listed_candidates(call, arguments, space.profile(space.sizes), pick.runner)
    except Exception as error:
        return f"listing the tactics for this size raised {describe_error(error)}"
    return "" if is_listed else f"the runner doesn't list the bucket's pick, {pick}, for this call"


def own_inputs(call: Call) -> list[Any]:
    """As the op's hook makes them, for a listing outside a tuning."""
    if (hook := call.config.inputs_pre_hook) is None:
        return list(call.inputs)
    with apart_from_caller(call.device):
        return without_draws(call.device, lambda: hooked_inputs(hook, list(call.inputs), call.inputs))


def listed_candidates(
    call: Call, arguments: Arguments, profile: OptimizationProfile, only: str | None = None
) -> Listing:
    """`only` names one runner."""
    return without_draws(call.device, lambda: _listed(call, arguments, profile, only))


def _listed(call: Call, arguments: Arguments, profile: OptimizationProfile, only: str | None) -> Listing:
    listing = Listing()
    for name, runner in zip(call.names, call.runners, strict=True):
        if only in (None, name):
            kwargs = listing_kwargs(runner, arguments.kwargs)
            tactics = runner.get_valid_tactics(list(arguments.inputs), profile, **kwargs)
            if not isinstance(tactics, Space | Mapping):
                tactics = list(tactics)  # a generator's own errors are failures to list
            try:
                listing.add(name, tactics, fallback_is_default=call.traits.names_its_default)
            except TypeError as error:
                raise TacticTypeError(f"{name} listed a bad tactic for {call.op!r}: {error}") from None
    return listing
