"""What the tuner sees of a tunable function."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import TreeSpec, keystr, tree_flatten_with_path, tree_unflatten

from disttune.cache import encode_tactic, tactic_text
from disttune.integrations.compiler.trees import tensors_of
from disttune.integrations.decorator.parameters import Parameters
from disttune.integrations.decorator.source import closure_of
from disttune.integrations.decorator.variables import Variables, package_of
from disttune.search import Space
from disttune.serving.listing import Listing, refuse_dict
from disttune.serving.memo import remember
from disttune.spec import FALLBACK, TunableRunner
from disttune.spec.traits import Traits, UnusablePick
from disttune.spec.values import is_keyed

# The tuner keys and resizes only tensors that are inputs themselves. So a list leaves its first item in its place, and
# the others follow the last argument. For each such list: its index, its length, and whether it is a tuple.
# Any other container counts as the list of its leaves, and has their paths in the third place.
Lists = tuple[tuple[int, int, bool | str], ...]
Forms = dict[int, TreeSpec]  # of those other containers, by index

Listed = list[Any] | Space

_CONTAINERS = (list, tuple, dict)

# The user's own -1, where that isn't the default.
_MINUS_ONE = {"tactic": FALLBACK}


class Tactics(Traits, TunableRunner):
    """The first tactic is listed as the fallback, so it is the reference, and stays unless it is clearly beaten."""

    knows_its_list = names_its_default = returns_to_program = True

    def __init__(
        self, function: Callable[..., Any], parameters: Parameters, tactics: Any, version: str, *, is_named: bool
    ) -> None:
        self._function, self._parameters, self.version = function, parameters, version
        self._closure = "" if is_named else None  # read by the first call, when its variables have their values
        is_function = callable(tactics) and not isinstance(tactics, enum.EnumType)
        self._lister = parameters.caller_of(tactics, "tactics") if is_function else None
        self.fixed = None if is_function else _checked(tactics, "tactics must be")
        self._default = None if self.fixed is None else default_of(self.fixed)
        if isinstance(self.fixed, list):
            self.fixed_listing()  # refuses what can't be stored
        self._listings: dict[Any, Listed] = {}
        self._picked: dict[Any, tuple[Any, object, object]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_listings": {}, "_picked": {}}

    def unique_id(self) -> Any:
        if self._closure is None:
            self._closure = closure_of(self._function)
        closure = {"closure": self._closure} if self._closure else {}
        return closure if self.fixed is None else {**closure, "default": self._default}

    def default_for(self, values: Sequence[Any]) -> Any:
        return default_of(self.listed_for(values)) if self.fixed is None else _copied(self._default)

    def listed_for(self, values: Sequence[Any]) -> Listed:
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
        if isinstance(listed, Space):
            return FALLBACK if _text(tactic) == _text(listed.default) else tactic
        position = listed.index(_own_tactic(tactic))
        return FALLBACK if position == 0 else _MINUS_ONE if _is_fallback(listed[position]) else listed[position]

    def variables(self) -> list[Any]:
        return Variables(self._function, package_of(self._function.__module__)).values()

    def fixed_listing(self) -> str | None:
        return self._digest

    @functools.cached_property
    def _digest(self) -> str | None:
        if self.fixed is None:
            return None
        listing = Listing()
        listing.add(type(self).__qualname__, _for_tuner(self.fixed), fallback_is_default=True)
        return listing.digest

    def named_default(self, inputs: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return (self.remembered_default(inputs, _gathered(list(inputs), kwargs)),)

    def forward(self, inputs: list[Any], *, tactic: Any = FALLBACK, **options: Any) -> Any:
        values = _gathered(inputs, options)
        return self.launch(
            values, self.remembered_default(inputs, values) if _is_fallback(tactic) else _own_tactic(tactic)
        )

    def launch(self, values: Sequence[Any], tactic: Any) -> Any:
        if self._parameters.are_positional:  # most functions, whose hits this makes cheaper
            return self._function(*values, tactic=_copied(tactic))
        return self._parameters.apply(self._function, values, tactic=_copied(tactic))

    def tactic_for(self, pick: Any, listed: Listed) -> Any:
        """The default for a miss, and for a pick that isn't listed for this size or has been taken off the list."""
        known = self._picked.get((id(pick), id(listed)))
        if known is None:
            tactic = _own_tactic(pick)
            if _is_fallback(pick) or tactic not in listed:
                tactic = default_of(listed)
            elif isinstance(listed, list):
                tactic = listed[listed.index(tactic)]
            known = tactic, pick, listed  # which keeps their ids taken
            remember(self._picked, (id(pick), id(listed)), known)
        return known[0]

    def remembered_default(self, inputs: Sequence[Any], values: Sequence[Any]) -> Any:
        return self.tactic_for(FALLBACK, self.remembered_for(inputs, values))

    def remembered_for(self, inputs: Sequence[Any], values: Sequence[Any]) -> Listed:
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


def default_of(listed: Listed) -> Any:
    return listed.default if isinstance(listed, Space) else listed[0]


def _copied(tactic: Any) -> Any:
    """A function may well pop `num_warps` from its tactic."""
    return dict(tactic) if type(tactic) is dict else tactic


def _for_tuner(listed: Listed) -> list[Any]:
    if isinstance(listed, Space):
        return [FALLBACK, listed]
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


def _checked(tactics: Any, rule: str) -> Listed:
    if isinstance(tactics, Space):
        return tactics
    refuse_dict(tactics, rule)
    # A set has no first item, and a string is one tactic that lacks its brackets.
    if isinstance(tactics, str | bytes | set | frozenset) or not hasattr(tactics, "__iter__"):
        raise TypeError(f"{rule} a list whose first item is the default, not {tactics!r}")
    if not (listed := list(tactics)):
        raise ValueError(f"{rule} a list with at least one tactic, the default")
    if any(isinstance(tactic, Space) for tactic in listed):
        raise TypeError(f"{rule} a list or a disttune.Space, not a list with a space in it")
    return listed
