"""Finds the class that a stored tactic names, among those that this process has already defined."""

import sys
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType

_SCRIPT_MODULES = ("__main__", "__mp_main__")  # the second is a script's name in a spawned child
_encoded: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def remember(cls: type) -> str:
    """Return the name that `cls` is stored under, and prefer it to its namesakes from now on."""
    name = f"{cls.__module__}:{cls.__qualname__}"
    _encoded[name] = cls
    return name


def find_class(name: str, base: type, fits: Callable[[type], bool]) -> type:
    """The subclass of `base` stored as `name`. Raises LookupError unless there is one, and it `fits`."""
    module, _, qualname = name.partition(":")
    exact = _encoded.get(name)
    if exact is None:
        exact = _in_module(module, qualname)
    if exact is not None and issubclass(exact, base) and fits(exact):
        return exact

    # Of the classes that one function has made under one name, the latest is the one in use.
    namesakes = {cls.__module__: cls for cls in _subclasses(base) if cls.__qualname__ == qualname}
    if exact is None:
        exact = namesakes.get(module)
        if exact is not None and fits(exact):
            return exact

    # A script that was tuned may be imported for serving, or the reverse.
    if module in _SCRIPT_MODULES:
        others = [other for other in namesakes if other != module]
    else:
        others = [other for other in namesakes if other in _SCRIPT_MODULES and exact is None]
    encoded = [cls for other in others if (cls := _encoded.get(f"{other}:{qualname}")) is not None]
    matches = [cls for cls in encoded if issubclass(cls, base) and fits(cls)]
    matches = matches or [namesakes[other] for other in others if fits(namesakes[other])]
    if len(matches) == 1:
        return matches[0]
    if matches:
        modules = ", ".join(sorted(cls.__module__ for cls in matches))
        raise LookupError(f"the tactic's class {name} is ambiguous: it is defined in {modules}")
    if exact is not None or others:
        raise LookupError(
            f"the tactic's class {name} has changed: its kind, fields or members differ from those stored"
        )
    raise LookupError(f"the tactic's class {name} is not defined in this process")


def _in_module(module: str, qualname: str) -> type | None:
    # Namespaces are read directly: getattr could run a module's __getattr__, or finish a lazy import.
    found: object = sys.modules.get(module)
    for part in qualname.split("."):
        if not issubclass(type(found), ModuleType | type):
            return None
        found = object.__getattribute__(found, "__dict__").get(part)
    return found if issubclass(type(found), type) and isinstance(found, type) else None


def _subclasses(base: type) -> Iterator[type]:
    """Every class under `base`, with siblings in the order of their definition."""
    queue, seen = [base], set()
    for parent in queue:
        children: list[type] = type.__subclasses__(parent)
        for cls in children:
            if id(cls) not in seen:
                seen.add(id(cls))
                queue.append(cls)
                yield cls
