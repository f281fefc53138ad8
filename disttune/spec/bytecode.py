"""Which of its variables a function changes. That tells a program's counters and logs from its settings."""

import dis
import functools
import types
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
_STORES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_WRITES = ("append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popleft", "remove", "update")
_MAX_CALLS = 3  # in a row, through which a container is followed

_Place = tuple[int, int]  # a line and a column


class Uses(NamedTuple):
    """By the variables' names. The functions and comprehensions inside the code count too."""

    assigned: set[str]
    filled: set[str]
    passed: set[tuple[str, str, int]]  # with the name of the function that is called, and the position


@functools.lru_cache(maxsize=4096)
def uses_in(code: types.CodeType) -> Uses:
    """An operation belongs to the variable that its expression starts with, as `log[i].append` does to `log`."""
    uses, steps = Uses(set(), set(), set()), list(dis.get_instructions(code))
    spans = list(map(_span, steps))
    # Since Python 3.13, one step may load two variables.
    loads = {
        span: step.argval if isinstance(step.argval, str) else step.argval[0]
        for span, step in zip(spans, steps, strict=True)
        if step.opname.startswith(_LOADS)
    }
    starting = {start: name for (start, _), name in loads.items()}
    for index, step in enumerate(steps):
        if step.opname == "STORE_DEREF":
            uses.assigned.add(step.argval)
        elif (name := starting.get(spans[index][0])) is None:
            continue
        elif step.opname in _STORES or (step.opname in _ATTRIBUTES and step.argval in _WRITES):
            uses.filled.add(name)
        elif step.opname in _ATTRIBUTES and step.argval == "add" and spans[index - 1] in loads:
            uses.filled.add(name)  # an item's `add` may be a tensor's
        elif step.opname == "CALL" and all(other.opname != "KW_NAMES" for other in steps[index - 2 : index]):
            arguments = _arguments_in(spans[index], spans[:index])
            if len(arguments) == step.arg:  # a conditional argument may look like several
                uses.passed.update((loads[span], name, at) for at, span in enumerate(arguments) if span in loads)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            for own, inner in zip(uses, uses_in(constant), strict=True):
                own.update(inner)  # type: ignore[attr-defined]
    return uses


def fills(function: types.FunctionType, name: str, calls_left: int = _MAX_CALLS) -> bool:
    """Whether it writes to the container in its variable `name`, or passes that to a function which does."""
    uses = uses_in(function.__code__)
    if name in uses.filled:
        return True
    calls = [(called, position) for passed, called, position in uses.passed if passed == name and calls_left]
    for called, position in calls:
        helper = dict(closed_over(function)).get(called, function.__globals__.get(called))
        if type(helper) is not types.FunctionType or position >= helper.__code__.co_argcount:
            continue
        if fills(helper, helper.__code__.co_varnames[position], calls_left - 1):
            return True
    return False


def closed_over(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """The names and values of those variables that have been assigned."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return ((name, cell.cell_contents) for name, cell in cells if cell != types.CellType())


def _span(step: dis.Instruction) -> tuple[_Place, _Place]:
    line, end_line, column, end_column = (number or 0 for number in step.positions or (0, 0, 0, 0))
    return (line, column), (end_line, end_column)


def _arguments_in(call: tuple[_Place, _Place], spans: Sequence[tuple[_Place, _Place]]) -> list[tuple[_Place, _Place]]:
    """The outermost expressions within a call's brackets."""
    inside = sorted((span for span in spans if call[0] < span[0] < call[1]), key=lambda span: span[1], reverse=True)
    arguments: list[tuple[_Place, _Place]] = []
    for span in sorted(inside, key=lambda span: span[0]):
        if not arguments or span[0] >= arguments[-1][1]:
            arguments.append(span)
    return arguments
