"""`race` and `explore`: a whole search in one call."""

import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from time import monotonic
from typing import Any, TypeVar

from disttune.search.budget import run_within
from disttune.search.engine import Race, parse_reply
from disttune.search.guided import PATIENCE, GuidedProposer
from disttune.search.result import TuningResult
from disttune.search.space import Space

Candidate = TypeVar("Candidate")

BATCH = 4
"""How many new candidates `explore` samples at a time."""

_SEARCH_SHARE = 0.9  # of a budget; the rest is for the race among the best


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
    _check_budget(budget_s)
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


def explore(
    space: Space | Iterable[Any],
    sample: Callable[[list[Any]], Sequence[float | BaseException]],
    *,
    max_trials: int | None = None,
    seed: int = 0,
    top_k: int = 1,
    budget_s: float | None = None,
) -> TuningResult:
    """Find a fast point of a space without trying all. A model proposes candidates, and a race decides among them.

    With neither `max_trials` nor `budget_s`, it stops after at least 200 candidates in a row have brought no progress.

    Args:
        space: A `Space`, or a list of candidates that are dicts, tuples or dataclasses.
        sample: As for `race`: gets a list of candidates, with repeats, and returns for each a latency in µs, or an
            exception instance if it failed.
        max_trials: The most distinct candidates to try.
        seed: The same seed and latencies give the same search.
        top_k: This many of the best are measured until their order is clear or doesn't matter.
        budget_s: After this many seconds the best so far is returned, once there is one.

    Returns:
        A `TuningResult` of the candidates that were tried.

    Raises:
        ValueError: All that were tried failed.

    >>> space = disttune.Space({"BM": range(8, 257, 8), "BN": range(8, 257, 8), "stages": (1, 2, 3, 4)})
    >>> def latency_us(BM, BN, stages):
    ...     return 100 + abs(BM - 128) + abs(BN - 64) + 10 * abs(stages - 3)
    >>> result = disttune.explore(space, lambda batch: [latency_us(**point) for point in batch], max_trials=150)
    >>> result.best.config
    {'BM': 128, 'BN': 64, 'stages': 3}
    """
    _check_budget(budget_s)
    started, limit_s = monotonic(), math.inf if budget_s is None else budget_s
    engine = Race(0, top_k=top_k)
    patience = PATIENCE if max_trials is None and budget_s is None else None
    proposer = GuidedProposer(space, max_trials=max_trials, patience=patience, seed=seed)
    configs: list[Any] = []

    def sample_indexes(batch: list[int]) -> list[float | BaseException]:
        # A point is copied, since `sample` may well pop items from it.
        given = [dict(configs[index]) if isinstance(space, Space) else configs[index] for index in batch]
        outcomes = parse_reply(sample(given), len(batch))
        for index, outcome in zip(batch, outcomes, strict=True):
            proposer.tell(configs[index], outcome)
        return outcomes

    def batch_size() -> int:
        """Under a budget, as many as fit into half of the time left."""
        spent_s = monotonic() - started
        left_s = _SEARCH_SHARE * limit_s - spent_s
        if left_s <= 0:
            return int(len(engine.failures) == len(configs) < PATIENCE)
        return BATCH if budget_s is None else max(int(min(BATCH, len(configs) * left_s / (2 * spent_s + 1e-9))), 1)

    while proposed := proposer.ask(batch_size()):
        configs += proposed
        batch = list(engine.add(len(proposed)))
        engine.record(batch, sample_indexes(batch))
        # One delayed sample would keep the model away from a good region, so close candidates get their second now.
        if budget_s is None and (batch := engine.next_round()):
            engine.record(batch, sample_indexes(batch))
    if budget_s is None:
        engine.run(sample_indexes)
    else:
        run_within(engine, sample_indexes, lambda: started + limit_s - monotonic())
    return _result(engine, configs)


def _check_budget(budget_s: Any) -> None:
    is_number = isinstance(budget_s, Real) and not isinstance(budget_s, bool)
    if budget_s is not None and not (is_number and budget_s >= 0):
        raise ValueError(f"budget_s must be None or a number of seconds, zero or more, got {budget_s!r}")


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
