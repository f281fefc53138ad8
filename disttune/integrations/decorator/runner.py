"""What the tuner sees of a tunable function."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import TreeSpec, keystr, tree_flatten_with_path, tree_unflatten

from disttune.cache import encode_tactic, tactic_text
from disttune.integrations.compiler.trees import tensors_of
from disttune.integrations.decorator.parameters import Parameters
from disttune.integrations.decorator.variables import Variables, package_of
from disttune.serving.call import Candidate, listing_digest
from disttune.serving.memo import remember
from disttune.spec import FALLBACK, TunableRunner
from disttune.spec.signature import is_keyed
from disttune.spec.traits import Traits, UnusablePick

# The tuner keys and resizes only tensors that are inputs themselves. So a list leaves its first item in its place, and
# the others follow the last argument. For each such list: its index, its length, and whether it is a tuple.
# Any other container counts as the list of its leaves, and has their paths in the third place.
Lists = tuple[tuple[int, int, bool | str], ...]
Forms = dict[int, TreeSpec]  # of those other containers, by index

_CONTAINERS = (list, tuple, dict)

# The user's own -1, where that isn't the default.
_MINUS_ONE = {"tactic": FALLBACK}


class Tactics(Traits, TunableRunner):
    """The first tactic is listed as the fallback, so it is the reference, and stays unless it is clearly beaten."""

    knows_its_list = returns_to_program = True

    def __init__(self, function: Callable[..., Any], parameters: Parameters, tactics: Any, version: str) -> None:
        self._function, self._parameters, self.version = function, parameters, version
        is_function = callable(tactics) and not isinstance(tactics, enum.EnumType)
        self._lister = parameters.caller_of(tactics, "tactics") if is_function else None
        self.fixed = None if is_function else _checked(tactics, "tactics must be")
        # This also refuses what can't be stored.
        name = type(self).__qualname__
        self._digest = listing_digest(Candidate.of(name, t) for t in _for_tuner(self.fixed)) if self.fixed else None
        self._listings: dict[Any, list[Any]] = {}
        self._positions: dict[Any, tuple[int, object, object]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_listings": {}, "_positions": {}}

    def unique_id(self) -> Any:
        return () if self.fixed is None else {"default": self.fixed[0]}

    def listed_for(self, values: Sequence[Any]) -> list[Any]:
        if self._lister is None:
            assert self.fixed is not None
            return self.fixed
        return _checked(self._lister(values), f"the tactics function of {self._function.__name__} must return")

    def get_valid_tactics(self, inputs: list[Any], profile: Any, **options: Any) -> list[Any]:
        return _for_tuner(self.listed_for(_gathered(inputs, options)))

    def as_listed(self, tactic: Any, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if _is_fallback(tactic):
            return tactic
        listed = self.remembered_for(inputs, _gathered(list(inputs), kwargs))
        if _own_tactic(tactic) not in listed:
            raise UnusablePick(f"the function doesn't list it{'' if self.fixed else ' for these arguments'}")
        position = listed.index(_own_tactic(tactic))
        return FALLBACK if position == 0 else _MINUS_ONE if _is_fallback(listed[position]) else listed[position]

    def variables(self) -> list[Any]:
        return Variables(self._function, package_of(self._function.__module__)).values()

    def fixed_listing(self) -> str | None:
        return self._digest

    def named_default(self, inputs: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return (self.remembered_for(inputs, _gathered(list(inputs), kwargs))[0],)

    def forward(self, inputs: list[Any], *, tactic: Any = FALLBACK, **options: Any) -> Any:
        values = _gathered(inputs, options)
        return self.launch(
            values, self.remembered_for(inputs, values)[0] if _is_fallback(tactic) else _own_tactic(tactic)
        )

    def launch(self, values: Sequence[Any], tactic: Any) -> Any:
        return self._parameters.apply(self._function, values, tactic=tactic)

    def position_of(self, pick: Any, listed: list[Any]) -> int:
        """The default's for a miss, and for a pick that isn't listed for this size or has been taken off the list."""
        known = self._positions.get((id(pick), id(listed)))
        if known is None:
            tactic = _own_tactic(pick)
            position = 0 if _is_fallback(pick) or tactic not in listed else listed.index(tactic)
            known = position, pick, listed  # which keeps their ids taken
            remember(self._positions, (id(pick), id(listed)), known)
        return known[0]

    def remembered_for(self, inputs: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        """`listed_for`, once for each kind of call, so that neither serving nor the default's samples pay for it."""
        if self.fixed is not None:
            return self.fixed
        try:
            signature = tuple(map(_mark, inputs)), *(_outline(v) for v in values if isinstance(v, _CONTAINERS))
            listed = self._listings.get(signature)
        except (TypeError, RuntimeError):  # an argument that can't be compared
            return self.listed_for(values)
        if listed is None:
            remember(self._listings, signature, listed := self.listed_for(values))
        return listed


def _for_tuner(listed: list[Any]) -> list[Any]:
    first = _text(listed[0])
    return [FALLBACK, *(_MINUS_ONE if _is_fallback(t) else t for t in listed[1:] if _text(t) != first)]


def _own_tactic(pick: Any) -> Any:
    """What the user calls a pick that isn't the fallback."""
    return FALLBACK if pick == _MINUS_ONE else pick


def spread(values: Sequence[Any]) -> tuple[list[Any], Lists, Forms]:
    """The tuner's inputs, and what it takes to gather them again."""
    inputs = list(values)
    lists: Lists = ()
    forms: Forms = {}
    for index, value in enumerate(values):
        if type(value) is Tensor or not isinstance(value, _CONTAINERS) or not tensors_of(value):
            continue
        items: Any = value
        if type(value) in (list, tuple) and not any(tensors_of(v) for v in value if isinstance(v, _CONTAINERS)):
            lists += ((index, len(items), type(value) is tuple),)
        else:
            leaves, forms[index] = tree_flatten_with_path(value)
            paths, items = zip(*leaves, strict=True)
            lists += ((index, len(items), " ".join(map(keystr, paths))),)
        inputs[index], *rest = items
        inputs += rest
    return inputs, lists, forms


def _outline(container: Any) -> Any:
    return tuple(container) if isinstance(container, dict) else len(container)


def _gathered(inputs: list[Any], options: dict[str, Any]) -> list[Any]:
    lists, forms = options.get("lists", ()), options.get("forms", {})
    end = len(inputs) - sum(length - 1 for _, length, _ in lists)
    values = inputs[:end]
    for index, length, is_tuple in lists:
        start, end = end, end + length - 1
        items = [inputs[index], *inputs[start:end]]
        values[index] = tree_unflatten(items, forms[index]) if index in forms else tuple(items) if is_tuple else items
    return values


def _is_fallback(tactic: Any) -> bool:
    return type(tactic) is int and tactic == FALLBACK


def _mark(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if not (isinstance(value, float) or is_keyed(value)):
        raise TypeError("it may have changed since the last call")
    return type(value), value


def _text(tactic: Any) -> str:
    return tactic_text(encode_tactic(tactic))


def _checked(tactics: Any, rule: str) -> list[Any]:
    # A set has no first item, and a string is one tactic that lacks its brackets.
    if isinstance(tactics, str | bytes | set | frozenset) or not hasattr(tactics, "__iter__"):
        raise TypeError(f"{rule} a list whose first item is the default, not {tactics!r}")
    if not (listed := list(tactics)):
        raise ValueError(f"{rule} a list with at least one tactic, the default")
    return listed
