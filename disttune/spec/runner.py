"""The base class of an op's implementations."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from disttune.spec.profile import OptimizationProfile

FALLBACK = -1

_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"_parameters", "_buffers", "_modules"}


class TunableRunner(ABC):
    """A family of implementations of one op, of which a tactic picks one. `AutoTuner.choose_one` tunes it.

    A subclass defines `get_valid_tactics` and `forward`. Calling a runner calls its `forward`. A tactic is any nesting
    of None, bool, int, float, str, tuple, list, dict, enum, named tuple and frozen dataclass.

    >>> class Sum(disttune.TunableRunner):
    ...     def get_valid_tactics(self, inputs, profile):
    ...         return [-1, 2, 4]
    ...     def forward(self, inputs, *, tactic=-1):
    ...         [x] = inputs
    ...         return x.sum() if tactic == -1 else sum(part.sum() for part in x.chunk(tactic))
    >>> Sum()([torch.ones(8)], tactic=2)
    tensor(8.)
    """

    version: Any = None
    """Change it to invalidate this runner's cache entries."""

    @abstractmethod
    def get_valid_tactics(self, inputs: list[Any], profile: OptimizationProfile, **kwargs: Any) -> Any:
        """Return the tactics that compete in one bucket. The fallback, -1, competes only if it is listed.

        Return a list, a `Space`, or a list with spaces among its tactics, such as `[-1, space]`.
        It may depend on shapes and dtypes, but not on a tensor's values or address.

        Args:
            inputs: The op's inputs, at the bucket's sizes or at another size for which a pick is being checked.
            profile: Their shapes, and which dimensions vary.
            **kwargs: Those of the call's kwargs that this method accepts.
        """

    @abstractmethod
    def forward(self, inputs: list[Any], *, tactic: Any = FALLBACK, **kwargs: Any) -> Any:
        """Run the op, and return its result.

        Args:
            inputs: The op's inputs.
            tactic: One of the listed tactics, or the fallback, -1, which `choose_one` returns on a miss.
            **kwargs: The call's kwargs. If the method has a `do_preparation` parameter, it is also called with
                `do_preparation=True` once for each bucket, before the tactics run.
        """

    def __call__(self, inputs: list[Any], **kwargs: Any) -> Any:
        return self.forward(inputs, **kwargs)

    def unique_id(self) -> Any:
        """Return what tells this instance from others of its class. It is read once, and is part of the cache key.

        By default it is the instance's attributes, apart from cached properties and names that end in `_cache`.
        A function counts by its name, its code and its closure.
        """
        return lasting(self, attributes_of(self))

    def get_cache_key_extras(self, inputs: list[Any]) -> Any:
        """Return anything else about the caller's `inputs` that belongs in the cache key.

        It holds for all the buckets that the call tunes, so it mustn't depend on a size that varies.
        """
        return ()

    def is_valid(self, tactic: Any, shapes: tuple[tuple[int, ...], ...]) -> bool:
        """Return whether `tactic`, a bucket's pick, can run inputs of these exact `shapes`. If not, the call misses."""
        return True

    def validate_tactic(self, inputs: list[Any], tactic: Any) -> bool:
        """As `is_valid`, but judges `tactic` by the `inputs` themselves.

        The answer is remembered, so it mustn't depend on the tensors' values.
        """
        return True


def attributes_of(value: object) -> dict[str, Any]:
    """An object's instance attributes, slots included."""
    state = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if part for name, item in part.items()}


def lasting(owner: object, attributes: dict[str, Any]) -> dict[str, Any]:
    """Those attributes that say what `owner` is, and not what it has done so far."""
    hidden = _MODULE_INTERNALS if isinstance(owner, torch.nn.Module) else ()
    return {
        name: value
        for name, value in attributes.items()
        if not name.endswith("_cache")
        and name not in hidden
        and not isinstance(getattr(type(owner), name, None), functools.cached_property)
    }


def wants_preparation(runner: TunableRunner) -> bool:
    return "do_preparation" in _keywords(type(runner).forward)[0]


def listing_kwargs(runner: TunableRunner, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of a call's kwargs that the runner's `get_valid_tactics` accepts."""
    names, accepts_any = _keywords(type(runner).get_valid_tactics)
    return kwargs if accepts_any else {name: value for name, value in kwargs.items() if name in names[3:]}


@functools.lru_cache(maxsize=256)
def _keywords(method: Callable[..., Any]) -> tuple[tuple[str, ...], bool]:
    parameters = inspect.signature(method).parameters
    return tuple(parameters), any(p.kind is p.VAR_KEYWORD for p in parameters.values())
