"""The points that a search can choose from, as positions among each parameter's values."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Code = tuple[int, ...]  # a point: for each parameter, the position of its value
Codes = NDArray[np.int32]  # a point in each row

EFFORTS = (2**13, 2**16, 2**20)
"""How many combinations a draw looks at. A caller goes on to the next only if it has found too few valid points."""


class Draw(NamedTuple):
    codes: Codes  # valid points in random order, perhaps with repeats
    is_all: bool  # there are no others


class Grid(Protocol):
    values: Sequence[Sequence[Any]]  # of each parameter
    default: Code

    def candidate(self, code: Code) -> Any: ...

    def code_of(self, candidate: Any) -> Code | None:
        """None if it isn't a valid point."""

    def is_valid(self, code: Code) -> bool: ...

    def draw(self, rng: np.random.Generator, effort: int) -> Draw: ...


class Constraint(NamedTuple):
    reads: tuple[int, ...]  # the parameters, by position
    holds: Callable[[Code], bool]  # gets the positions of only their values


class ProductGrid:
    """All combinations of the parameters' values that meet the constraints."""

    default: Code

    def __init__(self, parameters: Mapping[str, Sequence[Any]], constraints: Sequence[Constraint]) -> None:
        self.names = tuple(parameters)
        self.values: Sequence[Sequence[Any]] = tuple(parameters.values())
        self.positions = [{key_of(value): n for n, value in enumerate(values)} for values in self.values]
        self._sizes, self.constraints = list(map(len, self.values)), constraints

    def candidate(self, code: Code) -> dict[str, Any]:
        return {name: values[n] for name, values, n in zip(self.names, self.values, code, strict=True)}

    def code_of(self, candidate: Any) -> Code | None:
        if not isinstance(candidate, Mapping) or candidate.keys() != set(self.names):
            return None
        code = tuple(self.positions[axis].get(key_of(candidate[name]), -1) for axis, name in enumerate(self.names))
        return code if -1 not in code and self.is_valid(code) else None

    def is_valid(self, code: Code) -> bool:
        return _all_hold(self.constraints, code)

    def first(self, effort: int) -> Code | None:
        """The first valid point, counting with the last parameter fastest, if `effort` steps reach it."""
        due = [[c for c in self.constraints if max(c.reads) == axis] for axis in range(len(self._sizes))]
        read = {axis for constraint in self.constraints for axis in constraint.reads}
        sizes = [size if axis in read else 1 for axis, size in enumerate(self._sizes)]
        code = [0]
        for _ in range(effort):
            if _all_hold(due[len(code) - 1], code):
                if len(code) == len(sizes):
                    return tuple(code)
                code.append(0)
                continue
            while code and code[-1] == sizes[len(code) - 1] - 1:
                code.pop()
            if not code:
                break
            code[-1] += 1
        return None

    def draw(self, rng: np.random.Generator, effort: int) -> Draw:
        """Meets one constraint at a time, choosing only the parameters that it reads, and builds on the survivors.

        So ten constraints that each pass one combination in ten cost ten small draws, and not one of ten billion.
        """
        codes, is_all = np.zeros((1, len(self._sizes)), np.int32), True
        unset, waiting = set(range(len(self._sizes))), list(self.constraints)
        while waiting and len(codes):
            constraint = min(waiting, key=lambda c: math.prod(self._sizes[axis] for axis in unset & set(c.reads)))
            waiting.remove(constraint)
            codes, is_whole = self._extended(codes, sorted(unset & set(constraint.reads)), rng, effort)
            unset -= set(constraint.reads)
            codes, is_all = codes[_passing(constraint, codes)], is_all and is_whole
        codes, is_whole = self._extended(codes, sorted(unset), rng, effort) if len(codes) else (codes, True)
        return Draw(rng.permutation(codes), is_all and is_whole)

    def _extended(self, codes: Codes, axes: list[int], rng: np.random.Generator, effort: int) -> tuple[Codes, bool]:
        """`codes` with all combinations of values for `axes`, or with `effort` random ones if that is fewer."""
        shape = [len(codes), *(self._sizes[axis] for axis in axes)]
        count = math.prod(shape)
        if count <= effort:
            rows, *columns = np.unravel_index(np.arange(count), shape)
        else:
            rows, *columns = (rng.integers(size, size=effort) for size in shape)
        extended = codes[rows]
        for axis, column in zip(axes, columns, strict=True):
            extended[:, axis] = column
        return extended, count <= effort


def _all_hold(constraints: Sequence[Constraint], code: Sequence[int]) -> bool:
    return all(holds(tuple(code[axis] for axis in reads)) for reads, holds in constraints)


def _passing(constraint: Constraint, codes: Codes) -> NDArray[np.bool_]:
    return np.fromiter(map(constraint.holds, as_tuples(codes[:, constraint.reads])), bool, len(codes))


def as_tuples(codes: Codes) -> Iterator[Code]:
    for start in range(0, len(codes), 4096):  # a million rows as Python lists would take hundreds of megabytes
        yield from map(tuple, codes[start : start + 4096].tolist())


class ListGrid:
    """Given candidates. Their parameters are the items of a dict or tuple, or the fields of a dataclass."""

    def __init__(self, candidates: Sequence[Any]) -> None:
        if not candidates:
            raise ValueError("Search space is empty")
        rows = [dict(leaves_of(candidate)) for candidate in candidates]
        paths = dict.fromkeys(path for row in rows for path in row)
        self._positions: dict[Hashable, dict[Hashable, int]] = {}
        columns = []
        for path in paths:
            values = {key_of(value): value for value in (row.get(path, ABSENT) for row in rows)}
            self._positions[path] = {key: n for n, key in enumerate(values)}
            columns.append(list(values.values()))
        self.values: Sequence[Sequence[Any]] = columns
        self.candidates: dict[Code, Any] = {}
        for row, candidate in zip(rows, candidates, strict=True):
            self.candidates.setdefault(self._encode(row), candidate)
        self._codes = np.array(list(self.candidates), np.int32)
        self.default = next(iter(self.candidates))

    def candidate(self, code: Code) -> Any:
        return self.candidates[code]

    def code_of(self, candidate: Any) -> Code | None:
        row = dict(leaves_of(candidate))
        code = self._encode(row)
        return code if row.keys() <= self._positions.keys() and self.is_valid(code) else None

    def is_valid(self, code: Code) -> bool:
        return code in self.candidates

    def draw(self, rng: np.random.Generator, effort: int) -> Draw:
        return Draw(rng.permutation(self._codes), True)

    def _encode(self, row: dict[Hashable, Any]) -> Code:
        return tuple(known.get(key_of(row.get(path, ABSENT)), -1) for path, known in self._positions.items())


ABSENT = object()  # the value of a parameter that only other candidates have


def leaves_of(value: Any, path: tuple[Hashable, ...] = ()) -> Iterator[tuple[Hashable, Any]]:
    items = _items(value)
    for name, item in items:
        yield from leaves_of(item, (*path, (type(value).__qualname__, name)))
    if not items:
        yield path, value


def key_of(value: Any) -> tuple[Any, Any]:
    """The same for equal values of one type: 1, 1.0 and True compile to different kernels."""
    if isinstance(value, np.generic):
        value = value.item()
    if (items := _items(value)) or isinstance(value, dict | list):
        return type(value), frozenset((name, key_of(item)) for name, item in items)
    return type(value), value if isinstance(value, Hashable) else id(value)


def _items(value: Any) -> list[tuple[Hashable, Any]]:
    if type(value) in (int, str):  # most are, and the tests below are slow
        return []
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value) if field.compare]
    return []
