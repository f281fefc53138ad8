"""Untried points for the model to choose among: random ones, and the neighbours of good ones."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np

from disttune.log import logger
from disttune.search.grid import EFFORTS, Code, Grid, as_tuples

_ENOUGH = 256  # random points; with fewer, the first draw is repeated with more effort
_FEW_VALUES = 16  # of a parameter with more, a neighbour takes only those 1, 2, 4, 8, ... places away
_JUMPS = 32  # neighbours that differ in two parameters, for constraints that no single change can meet


class Supply:
    """`is_new` says whether a point is wanted. It may change its mind, and a point may then be offered again."""

    def __init__(self, grid: Grid, rng: np.random.Generator, is_new: Callable[[Code], bool]) -> None:
        self._grid, self._rng, self._is_new = grid, rng, is_new
        self._sizes = list(map(len, grid.values))
        self._is_dry = False
        self._draw = grid.draw(rng, EFFORTS[0])
        self._is_plentiful = len(self._draw.codes) >= _ENOUGH
        if not self._is_plentiful and not self._draw.is_all:
            self._draw = grid.draw(rng, EFFORTS[1])
        self._unused = as_tuples(self._draw.codes)

    @property
    def total(self) -> float:
        """How many valid points there are, or infinity if that isn't known."""
        return len(self._draw.codes) if self._draw.is_all else np.inf

    def random(self, count: int) -> list[Code]:
        """Up to `count`, as far as they are cheap to find."""
        codes = self._take(count)
        if not codes and self._is_plentiful and not self._draw.is_all:
            codes = self._redraw(EFFORTS[0], count)
            self._is_plentiful = bool(codes)
        return codes

    def last_resort(self, tried: Sequence[Code], count: int) -> list[Code]:
        """Up to `count`, whatever it takes. If there are none, the space is used up."""
        if not self._is_dry and not self._draw.is_all and (codes := self.neighbours(tried, count)):
            return codes
        for effort in () if self._is_dry else EFFORTS:
            if codes := self._redraw(effort, count):
                return codes
            if self._draw.is_all:
                break
        if not self._is_dry and not self._draw.is_all:
            logger.warning(
                "the search ends, because %s more tries found no new valid point. If there are some, give the space's "
                "where as a list of functions that each take few parameters",
                f"{EFFORTS[-1]:,}",
            )
        self._is_dry = True
        return []

    def rewind(self) -> None:
        """Offer the random points again, as the pool has lost them."""
        self._unused, self._is_dry = as_tuples(self._draw.codes), False

    def neighbours(self, parents: Sequence[Code], count: int) -> list[Code]:
        """Up to `count`. Those that differ from a parent in one parameter come first, in the order of the parents."""
        codes = dict.fromkeys(code for near in (self._steps, self._jumps) for p in parents for code in near(p))
        return list(islice((code for code in codes if self._is_new(code) and self._grid.is_valid(code)), count))

    def _steps(self, parent: Code) -> Iterator[Code]:
        for axis in self._rng.permutation(len(parent)).tolist():
            size, here = self._sizes[axis], parent[axis]
            others: Sequence[int] = range(size)
            if size > _FEW_VALUES:
                steps = (sign << power for power in range(size.bit_length()) for sign in (1, -1))
                others = [here + step for step in steps if 0 <= here + step < size]
            before, after = parent[:axis], parent[axis + 1 :]
            yield from ((*before, other, *after) for other in others)

    def _jumps(self, parent: Code) -> Iterator[Code]:
        codes = np.tile(np.array(parent, np.int32), (_JUMPS, 1))
        for axes in self._rng.integers(len(parent), size=(2, _JUMPS)):
            codes[np.arange(_JUMPS), axes] = self._rng.integers(np.array(self._sizes)[axes])
        return as_tuples(codes)

    def _redraw(self, effort: int, count: int) -> list[Code]:
        if not self._draw.is_all:
            self._draw = self._grid.draw(self._rng, effort)
        self.rewind()
        return self._take(count)

    def _take(self, count: int) -> list[Code]:
        return list(dict.fromkeys(islice(filter(self._is_new, self._unused), count)))
