"""What a function does with its closure. That tells a program's counters and logs from its settings."""

import dis
import functools
import re
import types
from collections.abc import Iterator

_OPERAND = r"LOAD_(CONST|SMALL_INT|GLOBAL|DEREF|FAST(_BORROW|_CHECK)?)"
_ATTRIBUTE = r"LOAD_(ATTR|METHOD)"
# The steps after a container's load, if nothing comes out of it. An item's `add` or `update` may be a tensor's.
_WRITE = re.compile(
    rf"{_ATTRIBUTE}:(add|append|appendleft|clear|discard|extend|insert|update) "
    rf"|{_OPERAND}:\S* (STORE_SUBSCR:|COPY:2 |(BINARY_SUBSCR:None|BINARY_OP:\d+) {_ATTRIBUTE}:(append|extend) )"
)


@functools.lru_cache(maxsize=4096)
def assigned_in(code: types.CodeType) -> frozenset[str]:
    return frozenset(step.argval for steps in _steps(code) for step in steps if step.opname == "STORE_DEREF")


@functools.lru_cache(maxsize=4096)
def read_in(code: types.CodeType) -> frozenset[str]:
    """Those with any use but `log.append(...)`, `log[key].append(...)`, `log[key] = ...` or `log[key] += ...`."""
    return frozenset(
        step.argval
        for steps in _steps(code)
        for index, step in enumerate(steps)
        if step.opname.startswith("LOAD_") and step.opname.endswith("DEREF")
        if not _WRITE.match("".join(map(_text, steps[index + 1 : index + 4])))
    )


def closed_over(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """The names and values of those variables that have been assigned."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return ((name, cell.cell_contents) for name, cell in cells if cell != types.CellType())


def _steps(code: types.CodeType) -> Iterator[list[dis.Instruction]]:
    """Its own, and those of each function and comprehension inside it."""
    yield [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _steps(constant)


def _text(step: dis.Instruction) -> str:
    return f"{step.opname}:{step.argval if step.opname.startswith(('LOAD_ATTR', 'LOAD_METHOD')) else step.arg} "
