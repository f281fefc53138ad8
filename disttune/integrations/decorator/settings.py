"""The plain values that a function reads besides its arguments. Its picks were checked with one state of them.

They can't be in the key, since a rank or a path among them would give each process picks of its own.
"""

import contextlib
import functools
import inspect
import operator
import types
from collections.abc import Iterator
from typing import Any

from disttune.integrations.decorator.variables import Read, Variables, is_library, package_of
from disttune.spec.bytecode import cells_of, changed_by, uses_in
from disttune.spec.values import Reading, is_keyed

_CONTAINERS = (list, tuple, set, frozenset, dict)
_MAX_ITEMS, _MAX_DEPTH = 64, 3  # of a container, which is compared at every call
_MISSING = object()


class Settings:
    """As they are now, in the function and in its helpers. What that code changes itself is no setting."""

    def __init__(self, root: Any, block: object) -> None:
        self.block = block  # the `autotune` block in which they were read
        functions = Variables(root, package := package_of(root.__module__)).functions
        changed = {name for function in functions for name in changed_by(function)}
        found = dict(pair for function in functions for pair in _settings_of(function, package, changed))
        self._names, self.reads = [name for _, name in found], list(found.values())
        self._values = [_copied(read()) for read in self.reads]

    def changed(self) -> str | None:
        """The name of one that, as an argument, would now give another key."""
        try:
            if list(map(operator.call, self.reads)) == self._values:
                return None
        except Exception:  # one is gone, or holds another tensor
            pass
        for index, read in enumerate(self.reads):
            value = _MISSING
            with contextlib.suppress(AttributeError, ValueError):
                value = read()
            if _key_of(value) != _key_of(self._values[index]):
                return self._names[index]
            self._values[index] = _copied(value)
        return None


class _Globals:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


def _settings_of(
    function: types.FunctionType, package: str, changed: set[str]
) -> Iterator[tuple[tuple[int, str], Read]]:
    """Each with its place and name, which are equal where two functions read the same one."""
    cells, namespace = dict(cells_of(function)), function.__globals__
    for name, *attributes in sorted(uses_in(function.__code__).paths):
        if name in changed or name in function.__code__.co_cellvars or not (name in cells or name in namespace):
            continue
        holder, path = (cells[name], ["cell_contents"]) if name in cells else (_Globals(namespace), [name])
        value = getattr(holder, path[0])
        while attributes and not _is_setting(value) and not _is_library(value, package):
            path.append(attributes.pop(0))
            value = _attribute_of(value, path[-1])
        if _is_setting(value):
            read = functools.partial(operator.attrgetter(".".join(path)), holder)
            yield (id(cells.get(name, namespace)), ".".join([name, *path[1:]])), read


def _attribute_of(value: Any, name: str) -> Any:
    """Without running a property, which may do anything."""
    found = inspect.getattr_static(value, name, _MISSING)
    return getattr(value, name, _MISSING) if type(found) is types.MemberDescriptorType else found


def _is_setting(value: Any) -> bool:
    if (kind := type(value)) in _CONTAINERS:
        return len(value) <= _MAX_ITEMS
    return kind is float or (not issubclass(kind, tuple) and is_keyed(value))


def _is_library(value: Any, package: str) -> bool:
    return issubclass(type(value), types.ModuleType) and is_library(value.__name__, package)


def _copied(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """The containers are new, and all else is shared."""
    if not (depth and type(value) in _CONTAINERS and _is_setting(value)):
        return value
    if type(value) is dict:
        return {name: _copied(item, depth - 1) for name, item in value.items()}
    return type(value)(_copied(item, depth - 1) for item in value)


def _key_of(value: Any) -> tuple[str, list[tuple[int, ...]]]:
    reading = Reading()
    return reading.of_argument(value), reading.shapes
