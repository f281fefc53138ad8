"""What a function's code does with its variables, which tells a program's settings from its counters and logs."""

import dis
import functools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF", "DELETE_GLOBAL", "DELETE_DEREF")
_STORES = ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_SUBSCR", "DELETE_ATTR")
_CHANGING_METHODS = frozenset(
    ("add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft", "remove")
) | {"setdefault", "update"}
_MAX_CALLS = 3  # in a row, through which a container is followed


class Uses(NamedTuple):
    """By the variables' names. The functions and comprehensions inside the code count too."""

    assigned: set[str]
    stored_in: set[str]  # an item or an attribute is set
    refilled: set[str]  # by a method of a container
    passed: set[tuple[str, str]]  # with the name of the function that is called
    paths: set[tuple[str, ...]]  # a global or a closure, and the attributes that are read from it in turn


@functools.lru_cache(maxsize=4096)
def uses_in(code: types.CodeType) -> Uses:
    """An operation belongs to the variable that its expression starts with, as `log[i].append` does to `log`."""
    uses, steps = Uses(set(), set(), set(), set(), set()), list(dis.get_instructions(code))
    loads: dict[tuple[int, int], str] = {}
    path: tuple[str, ...] = ()
    for step in steps:
        start, end = _span(step)
        if step.opname in _ATTRIBUTES and path:
            path += (step.argval,)
        elif step.opname != "EXTENDED_ARG":
            uses.paths.update([path] if path else [])
            path = (step.argval,) if step.opname in _LOADS[:2] else ()
        if step.opname.startswith(_LOADS):  # since Python 3.13, one step may load two
            loads[start] = step.argval if isinstance(step.argval, str) else step.argval[0]
        elif step.opname in _ASSIGNMENTS:
            uses.assigned.add(step.argval)
        elif (name := loads.get(start)) is None:
            continue
        elif step.opname in _STORES:
            uses.stored_in.add(name)
        elif step.opname in _ATTRIBUTES and step.argval in _CHANGING_METHODS:
            uses.refilled.add(name)
        elif step.opname.startswith("CALL"):
            uses.passed.update((other, name) for at, other in loads.items() if start < at < end)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            for own, inner in zip(uses, uses_in(constant), strict=True):
                own.update(inner)  # type: ignore[attr-defined]
    return uses


def changed_by(function: types.FunctionType) -> set[str]:
    """The variables whose contents it may change, or which it hands to a function that fills an argument."""
    uses = uses_in(function.__code__)
    return uses.assigned | uses.stored_in | _refilled_by(function, _MAX_CALLS)


def cells_of(function: types.FunctionType) -> Iterator[tuple[str, types.CellType]]:
    """Those of its closure that have been assigned."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return ((name, cell) for name, cell in cells if cell != types.CellType())


def _refilled_by(function: types.FunctionType, calls_left: int) -> set[str]:
    def fills_an_argument(helper: Any) -> bool:
        if type(helper) is not types.FunctionType or not calls_left:
            return False
        parameters = helper.__code__.co_varnames[: helper.__code__.co_argcount + helper.__code__.co_kwonlyargcount]
        return not _refilled_by(helper, calls_left - 1).isdisjoint(parameters)

    uses = uses_in(function.__code__)
    filling = {
        called for called in {called for _, called in uses.passed} if fills_an_argument(_value_of(function, called))
    }
    return uses.refilled | {name for name, called in uses.passed if called in filling}


def _value_of(function: types.FunctionType, name: str) -> Any:
    cell = dict(cells_of(function)).get(name)
    return function.__globals__.get(name) if cell is None else cell.cell_contents


def _span(step: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (number or 0 for number in step.positions or (0, 0, 0, 0))
    return (line, column), (end_line, end_column)
