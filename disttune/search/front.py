"""`race`: a whole search in one call, over candidates of any type."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from time import monotonic
from typing import Any, TypeVar

from disttune.search.budget import run_within
from disttune.search.engine import Race
from disttune.search.result import TuningResult

Candidate = TypeVar("Candidate")


def race(
    candidates: Iterable[Candidate],
    sample: Callable[[list[Candidate]], Sequence[float | BaseException]],
    *,
    top_k: int = 1,
    budget_s: float | None = None,
) -> TuningResult:
    """Find the candidate with the lowest median latency, spending samples only where they may change the answer.

    Args:
        candidates: Any objects. They may be unhashable, or equal to each other.
        sample: Gets a list of candidates, with repeats, and returns for each a latency in µs, or an exception
            instance if it failed. A latency that is negative or not finite is a failure too.
        top_k: This many of the best are measured until their order is clear or doesn't matter.
        budget_s: After this many seconds the best so far is returned, once there is one.

    Returns:
        A `TuningResult`.

    Raises:
        ValueError: There are no candidates, or all of them failed.

    >>> latency_us = {"small": 30.0, "large": 10.0}
    >>> result = disttune.race(latency_us, lambda batch: [latency_us[name] for name in batch])
    >>> result.best.config, result.best.median_us
    ('large', 10.0)
    """
    is_number = isinstance(budget_s, Real) and not isinstance(budget_s, bool)
    if budget_s is not None and not (is_number and budget_s >= 0):
        raise ValueError(f"budget_s must be None or a number of seconds, zero or more, got {budget_s!r}")
    configs = list(candidates)
    if not configs:
        raise ValueError("Search space is empty")
    engine = Race(len(configs), top_k=top_k)

    def sample_indexes(batch: list[int]) -> Sequence[float | BaseException]:
        return sample([configs[index] for index in batch])

    if budget_s is None:
        engine.run(sample_indexes)
    else:
        deadline = monotonic() + budget_s
        run_within(engine, sample_indexes, lambda: deadline - monotonic())
    return _result(engine, configs)


def _result(engine: Race, configs: Sequence[Any]) -> TuningResult:
    successes = tuple(engine.measurement(index, configs[index]) for index in engine.ranking())
    if not successes:
        cause = engine.failures[0]
        raise ValueError(
            f"No valid config found: all {len(configs)} failed. "
            f"The first, {configs[0]!r}, with {type(cause).__name__}: {cause}"
        ) from cause
    return TuningResult(
        best=successes[0],
        successes=successes,
        failures=tuple((configs[index], type(cause), str(cause)) for index, cause in sorted(engine.failures.items())),
        untried=tuple(configs[index] for index in engine.untried()),
    )
