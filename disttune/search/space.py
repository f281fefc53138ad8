"""`Space`: candidates that are described by their parameters, and never listed."""

import enum
import functools
import inspect
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from itertools import islice
from typing import Any

import numpy as np

from disttune.log import describe_error
from disttune.search.grid import EFFORTS, Code, Constraint, Grid, ListGrid, ProductGrid, as_tuples, key_of

Where = Callable[..., Any]

MAX_VALUES = 100_000  # of one parameter
_VALUES_SHOWN = 8
_PROBES = 512


class Space:
    """All combinations of some parameters' values that meet a condition. Each is a dict, and there may be billions.

    Args:
        parameters: The values of each parameter, by its name: numbers, strings, bools, None, enum members, or tuples
            of those.
        where: Says whether a combination is valid. It gets the parameters that it names, or all through `**kwargs`.
            Where few are valid, give a list of such functions, each with as few parameters as it needs.
        default: The point to try first. Without it, that is the first valid one.

    Raises:
        TypeError: An argument has the wrong form.
        ValueError: No valid point was found, `default` isn't one, or `where` raised.

    >>> space = disttune.Space({"BM": (128, 64, 32), "BN": (128, 64)}, where=lambda BM, BN: BM * BN <= 4096)
    >>> space.default
    {'BM': 64, 'BN': 64}
    >>> {"BM": 32, "BN": 128} in space, {"BM": 128, "BN": 128} in space
    (True, False)
    """

    def __init__(
        self,
        parameters: Mapping[str, Iterable[Any]],
        where: Where | Sequence[Where] | None = None,
        default: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(parameters, Mapping):
            raise TypeError(f"parameters must be a dict from each name to its values, not {type(parameters).__name__}")
        if not parameters:
            raise ValueError("the space is empty: it has no parameters")
        self._parameters = {name: _checked_values(name, values) for name, values in parameters.items()}
        functions = [] if where is None else where if isinstance(where, list | tuple) else [where]
        self._grid = ProductGrid(self._parameters, [_constraint(f, self._parameters) for f in functions])
        self._grid.default = _first_valid(self._grid) if default is None else _checked_default(self._grid, default)

    @property
    def parameters(self) -> dict[str, tuple[Any, ...]]:
        """The values of each parameter, by its name."""
        return dict(self._parameters)

    @property
    def default(self) -> dict[str, Any]:
        """The point that is tried first."""
        return self._grid.candidate(self._grid.default)

    def __contains__(self, point: object) -> bool:
        return self._grid.code_of(point) is not None

    def __repr__(self) -> str:
        return f"Space({', '.join(f'{name}={_shown(values)}' for name, values in self._parameters.items())})"


def grid_of(space: Space | Iterable[Any]) -> Grid:
    if isinstance(space, Space):
        return space._grid
    if isinstance(space, Mapping):
        raise TypeError(
            "a dict isn't a search space: for all combinations of its values, pass disttune.Space(the dict)"
        )
    if isinstance(space, str | bytes | Set) or not isinstance(space, Iterable):
        raise TypeError(f"space must be a disttune.Space or a list of candidates, not {type(space).__name__}")
    return ListGrid(list(space))


def listed(space: Space, limit: int) -> list[dict[str, Any]] | None:
    """The points in order, with the default first. None if there are over `limit`, or if some may have been missed."""
    grid, rng = space._grid, np.random.default_rng(0)
    for effort in EFFORTS:
        codes, is_all = grid.draw(rng, effort)
        if len(found := set(as_tuples(codes))) > limit:
            break
        if is_all:
            return [grid.candidate(code) for code in sorted(found, key=lambda code: (code != grid.default, code))]
    return None


def sampled(space: Space, count: int) -> list[dict[str, Any]]:
    """The same points each time: the default, then those that show each parameter's values, then random ones."""
    grid, rng = space._grid, np.random.default_rng(0)
    for effort in EFFORTS:
        codes, is_all = grid.draw(rng, effort)
        if is_all or len(codes) >= count:
            break
    chosen, unseen = [grid.default], codes != np.array(grid.default)
    while len(chosen) < count and unseen.any():
        chosen += as_tuples(best := codes[[unseen.sum(axis=1).argmax()]])
        unseen &= codes != best
    return [grid.candidate(code) for code in islice(dict.fromkeys([*chosen, *as_tuples(codes)]), count)]


def probe(space: Space) -> list[bool]:
    """What each constraint says of some fixed combinations, so that an edit of it shows, unless it changes very few."""
    grid, rng = space._grid, random.Random(0)  # `random()` is the same in every release of Python
    return [
        holds(tuple(int(rng.random() * len(grid.values[axis])) for axis in reads))
        for reads, holds in grid.constraints
        for _ in range(_PROBES)
    ]


def union(spaces: Sequence[Space]) -> Space:
    """Of spaces that have the same parameters' names. Its default is the first one's."""
    if len(spaces) == 1:
        return spaces[0]
    values = {name: [v for space in spaces for v in space._parameters[name]] for name in spaces[0]._parameters}
    distinct = {name: list({key_of(value): value for value in own}.values()) for name, own in values.items()}
    return Space(distinct, lambda **point: any(point in space for space in spaces), spaces[0].default)


def _checked_values(name: Any, values: Any) -> tuple[Any, ...]:
    if not isinstance(name, str):
        raise TypeError(f"a parameter's name must be a string, not {name!r}")
    if isinstance(values, Set):
        raise TypeError(f"the values of {name} must be a tuple or a list: a set's order differs between processes")
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"the values of {name} must be a tuple or a list, such as ({values!r},)")
    checked = [_checked_value(name, value) for value in islice(values, MAX_VALUES + 1)]
    if not checked:
        raise ValueError(f"the space is empty: {name} has no values")
    if len(checked) > MAX_VALUES:
        raise ValueError(f"{name} has over {MAX_VALUES:,} values: take larger steps between them")
    return tuple({key_of(value): value for value in checked}.values())


def _checked_value(name: str, value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, tuple):
        items = [_checked_value(name, item) for item in value]
        return tuple(items) if type(value) is tuple else value
    if not isinstance(value, int | float | str | enum.Enum | None):
        kinds = "a number, a string, a bool, None, an enum member or a tuple of those"
        raise TypeError(f"a value of {name} must be {kinds}, not the {type(value).__name__} {value!r}")
    if value != value:
        raise ValueError(f"a value of {name} can't be NaN, which isn't equal to itself")
    return value


def _constraint(function: Any, parameters: dict[str, tuple[Any, ...]]) -> Constraint:
    if not callable(function):
        raise TypeError(f"where must be a function of the parameters, or a list of such functions, not {function!r}")
    names = _names_read(function, list(parameters))
    holds = functools.partial(_holds, function, {name: parameters[name] for name in names})
    return Constraint(tuple(map(list(parameters).index, names)), holds)


def _names_read(function: Where, known: list[str]) -> list[str]:
    names = []
    for name, argument in inspect.signature(function).parameters.items():
        if argument.kind is argument.VAR_KEYWORD:
            return known
        if argument.kind in (argument.POSITIONAL_ONLY, argument.VAR_POSITIONAL):
            raise TypeError(f"where gets the parameters by name, so it can't take {name} by position")
        if name in known:
            names.append(name)
        elif argument.default is argument.empty:
            raise TypeError(f"where takes {name}, which isn't a parameter. The space has {', '.join(known)}")
    if not names:
        raise TypeError(f"where takes no parameter. The space has {', '.join(known)}")
    return names


def _holds(function: Where, parameters: dict[str, tuple[Any, ...]], code: Code) -> bool:
    point = dict(zip(parameters, map(tuple.__getitem__, parameters.values(), code), strict=True))
    try:
        answer = function(**point)
        if not isinstance(answer, tuple | list):  # `a < b, c < d` would always be true
            return bool(answer)
    except Exception as error:
        raise ValueError(f"where failed for {point}: {describe_error(error)}") from error
    raise TypeError(f"where must return True or False, but for {point} it returned {answer!r}")


def _first_valid(grid: ProductGrid) -> Code:
    if (code := grid.first(EFFORTS[1])) is not None:
        return code
    rng = np.random.default_rng(0)
    size = math.prod(map(len, grid.values))
    for effort in EFFORTS:
        codes, is_all = grid.draw(rng, effort)
        if len(codes):
            return min(as_tuples(codes))
        if is_all:
            raise ValueError(f"the space is empty: where is false for all its {size:,} combinations")
    raise ValueError(
        f"no valid point was found in {EFFORTS[-1]:,} tries among the space's {size:,} combinations. If there are "
        "some, give where as a list of functions that each take few parameters, or list values that belong together "
        "as tuples in one parameter"
    )


def _checked_default(grid: ProductGrid, default: Any) -> Code:
    if not isinstance(default, Mapping):
        raise TypeError(f"default must be a dict with a value for each parameter, not {default!r}")
    if unknown := [name for name in default if name not in grid.names]:
        raise ValueError(f"default has {unknown[0]!r}, which isn't a parameter. The space has {', '.join(grid.names)}")
    for name, values, positions in zip(grid.names, grid.values, grid.positions, strict=True):
        if name not in default:
            raise ValueError(f"default has no value for {name}")
        if key_of(default[name]) not in positions:
            raise ValueError(f"default has {name}={default[name]!r}, which isn't one of {_shown(values)}")
    if (code := grid.code_of(default)) is None:
        raise ValueError(f"default isn't valid: where is false for {dict(default)}")
    return code


def _shown(values: Sequence[Any]) -> str:
    if len(values) <= _VALUES_SHOWN:
        return repr(values)
    return f"({', '.join(map(repr, values[: _VALUES_SHOWN - 1]))}, ..., {values[-1]!r})"
