"""What an argument or a result holds: through containers, and through the attributes of objects."""

import copy
import dataclasses
import enum
import functools
import sysconfig
import types
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from disttune.spec.identity import PLAIN_TYPES
from disttune.spec.runner import attributes_of

_LEAVES = (torch.Tensor, np.ndarray, type, types.ModuleType, enum.Enum)
_CONTAINERS = (list, tuple, deque, dict)
_STATE = (*_CONTAINERS, torch.nn.Module)
CALLABLES = (types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial)
# Their objects are handles, whose caches and locks mustn't be rolled back.
_LIBRARIES = frozenset(("disttune", "logging", "mpi4py", "pathlib", "threading", "torch", "triton"))
_TORCH_STATE = ("torch.optim", "torch.distributions", "torch.amp")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Attribute(NamedTuple):
    name: str


Parts = dict[Hashable, Any]


def is_leaf(value: Any) -> bool:
    kind = type(value)
    if kind in PLAIN_TYPES or isinstance(value, _LEAVES):
        return True
    if kind is types.FunctionType:
        return bool(value.__code__.co_filename.startswith(_INSTALLED))
    module = str(kind.__module__)
    is_handle = module.partition(".")[0] in _LIBRARIES and not module.startswith(_TORCH_STATE)
    return is_handle and not (isinstance(value, _STATE) or dataclasses.is_dataclass(kind))


def parts_of(value: Any) -> Parts:
    """The items of `value` by index or key, and its attributes."""
    if is_leaf(value):
        return {}
    if isinstance(value, types.FunctionType):  # a module's hook may log to a list that it closes over or names
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        return dict(enumerate([*(value.__closure__ or ()), *(x for x in named if isinstance(x, (*_STATE, set)))]))
    if isinstance(value, types.CellType):
        return {Attribute("cell_contents"): value.cell_contents} if value != types.CellType() else {}
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return {Attribute("__self__"): value.__self__}
    if isinstance(value, functools.partial):
        return {Attribute(name): getattr(value, name) for name in ("func", "args", "keywords")}
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, _CONTAINERS) else ()
    return {**dict(items), **{Attribute(name): item for name, item in attributes_of(value).items()}}


def refill(value: Any, parts: Parts) -> None:
    """Make `parts_of(value)` equal to `parts`."""
    items = {key: item for key, item in parts.items() if not isinstance(key, Attribute)}
    if isinstance(value, dict):
        value.clear()
        for key, item in items.items():
            value[key] = item
    elif isinstance(value, list | deque):
        value.clear()
        value.extend(items.values())
    present = attributes_of(value)
    for name in present.keys() - {key.name for key in parts if isinstance(key, Attribute)}:
        object.__delattr__(value, name)
    for key, item in parts.items():
        if isinstance(key, Attribute) and (key.name not in present or present[key.name] is not item):
            object.__setattr__(value, key.name, item)


def reachable(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """`value` and all that it holds, except what is in `seen`, to which they are added."""
    pending = [value]
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value  # which keeps its id taken
            yield value
            pending += reversed(parts_of(value).values())


def replaced(value: Any, others: Mapping[int, Any], *, copies_all: bool = False) -> Any:
    """`value` with each object whose id is in `others` exchanged. What holds one is copied, and nothing is changed.

    Raises TypeError for a holder that can't be copied. What a function holds stays as it is.
    """
    return _replaced(value, dict(others), copies_all)


def _replaced(value: Any, done: dict[int, Any], copies_all: bool) -> Any:
    if id(value) not in done and not isinstance(value, CALLABLES) and (old := parts_of(value)):
        done[id(value)] = value  # for a cycle
        new = {key: _replaced(item, done, copies_all) for key, item in old.items()}
        if copies_all or any(new[key] is not item for key, item in old.items()):
            done[id(value)] = _rebuilt(value, new)
    return done.get(id(value), value)


def _rebuilt(value: Any, parts: Parts) -> Any:
    if isinstance(value, tuple):
        items = [item for key, item in parts.items() if not isinstance(key, Attribute)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if hasattr(type(value), "__del__"):
        raise TypeError(f"the copy of a {type(value).__name__} would close what it shares with the original")
    new = copy.copy(value) if isinstance(value, (*_CONTAINERS, types.SimpleNamespace)) else object.__new__(type(value))
    refill(new, parts)
    return new
