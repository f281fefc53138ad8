"""How alike two points are expected to perform: the covariance function of the guided search's model."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from disttune.search.grid import ABSENT, Codes, key_of, leaves_of

Matrix = NDArray[np.float32]

# The distance between two points is a sum over their parameters, of these terms.
_ORDER = 0.5  # from the least number to the greatest
_CHANGE = 0.4  # between any two different values, divided by the steps between the numbers, or by 3 if they are fewer
_ALIGNMENT = 0.3  # between a power of two and another whole number: hardware often treats them differently
_PARAMETERS = 6  # the terms are for a space with this many. With more, each counts for less


class Similarity:
    """`exp(-distance)`, which is 1 for equal points.

    Each term is `min(|a - b|, cap)` of one feature, so that numbers and categories are handled alike.
    """

    def __init__(self, values: Sequence[Sequence[Any]]) -> None:
        columns = [(axis, column) for axis, of_axis in enumerate(values) for column in _columns(of_axis)]
        scale = _PARAMETERS / max(len(columns), _PARAMETERS // 2)
        self._terms = [
            (axis, (scale * feature).astype(np.float32), np.float32(scale * cap))
            for axis, column in columns
            for feature, cap in _terms(column)
        ]

    def features(self, codes: Codes) -> Matrix:
        """A column for each point."""
        rows = [feature[codes[:, axis]] for axis, feature, _ in self._terms]
        return np.array(rows, np.float32).reshape(len(rows), len(codes))

    def between(self, first: Matrix, second: Matrix) -> Matrix:
        """A row for each of the `first` points, and a column for each of the `second`."""
        distance = np.zeros((first.shape[1], second.shape[1]), np.float32)
        term = np.empty_like(distance)
        for ours, theirs, (_, _, cap) in zip(first, second, self._terms, strict=True):
            np.abs(np.subtract(ours[:, None], theirs, out=term), out=term)
            distance -= np.minimum(term, cap, out=term) if cap < math.inf else term
        return np.exp(distance, out=distance)


def _columns(values: Sequence[Any]) -> Iterator[list[Any]]:
    """Each item of a tuple counts as a parameter, unless it never varies."""
    rows = [dict(leaves_of(value)) for value in values]
    for path in dict.fromkeys(path for row in rows for path in row):
        column = [row.get(path, ABSENT) for row in rows]
        if len(set(map(key_of, column))) > 1:
            yield [value.item() if isinstance(value, np.generic) else value for value in column]


def _terms(column: list[Any]) -> Iterator[tuple[NDArray[np.float64], float]]:
    positions: dict[Any, int] = {}
    kinds = np.array([positions.setdefault(key_of(value), len(positions)) for value in column], float)
    is_number = [type(value) in (int, float) and abs(value) < 1e300 for value in column]
    numbers = sorted({value for value, counts in zip(column, is_number, strict=True) if counts})
    change = _CHANGE / max(len(numbers) - 1, 3)
    if len(numbers) < 2 or len(positions) == 2:
        yield kinds, change + _ORDER / min(len(positions) - 1, 2)
        return
    yield kinds, change

    places = np.linspace(0, 1, len(numbers))
    if numbers[0] > 0:  # from 16 to 32 is a larger step than from 240 to 256
        logs = np.array([math.log(number) for number in numbers])
        places = (places + (logs - logs[0]) / max(logs[-1] - logs[0], 1e-9)) / 2
    place_of = dict(zip(numbers, places, strict=True))
    # Where None stands among numbers it usually means "no limit".
    yield (
        _ORDER * np.array([place_of[v] if counts else 1 for v, counts in zip(column, is_number, strict=True)]),
        math.inf,
    )

    if len(numbers) > 3 and numbers[0] > 0 and all(type(number) is int for number in numbers):
        aligned = np.array([type(value) is int and value.bit_count() == 1 for value in column])
        if 0 < aligned.sum() < len(aligned):
            yield _ALIGNMENT * aligned, math.inf
