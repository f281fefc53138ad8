"""The shapes of one bucket, as a runner sees them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class StaticDim:
    val: int


@dataclass(frozen=True)
class DynamicDim:
    """A bucket, which is tuned at `opt`. `max` is the next bucket, or infinity."""

    min: int
    opt: int
    max: int | float


@dataclass
class OptimizationProfile:
    """The dimensions of every input. An input that isn't a tensor has none."""

    shapes: list[list[StaticDim | DynamicDim]] = field(default_factory=lambda: [[]])

    def get_opt_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(dim.val if isinstance(dim, StaticDim) else dim.opt for dim in dims) for dims in self.shapes)

    def __hash__(self) -> int:
        return hash(tuple(map(tuple, self.shapes)))


@dataclass
class FakeTensor:
    """A tensor's description, without its data."""

    dtype: Any
    device: Any
    shape: Any
