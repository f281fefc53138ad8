"""The arguments of `autotune`, checked, inherited, and agreed between ranks."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from disttune.comm import DistributedError
from disttune.comm.errors import list_by_state
from disttune.search.guided import check_int
from disttune.spec import DistributedTuningStrategy
from disttune.spec.buckets import checked_sizes


class Settings(NamedTuple):
    tune: bool = True
    strategy: DistributedTuningStrategy | None = None
    budget_s: float | None = None
    skip_ops: frozenset[str] = frozenset()
    retune: bool = False
    tuning_buckets: tuple[int, ...] = ()
    strict: bool = False
    max_trials: int | None = None

    def within(self, outer: "Settings") -> "Settings":
        """What the inner scope leaves unset stays as it was. Budgets are chained, not copied."""
        return self._replace(
            strategy=self.strategy or outer.strategy,
            skip_ops=self.skip_ops or outer.skip_ops,
            retune=self.retune or outer.retune,
            tuning_buckets=self.tuning_buckets or outer.tuning_buckets,
            max_trials=self.max_trials or outer.max_trials,
        )


def checked_settings(
    tune_mode: Any,
    strategy: Any,
    budget_s: Any,
    skip_ops: str | Iterable[str] | None,
    retune: bool,
    tuning_buckets: Iterable[int] | None,
    strict: bool,
    max_trials: Any,
) -> Settings:
    if tune_mode not in (True, False):
        raise TypeError(f"tune_mode must be True or False, not {tune_mode!r}: a path goes in cache_path")
    is_number = isinstance(budget_s, int | float) and not isinstance(budget_s, bool)
    if budget_s is not None and (not is_number or math.isnan(budget_s) or budget_s < 0):
        raise ValueError(f"budget_s must be a number of seconds from 0 up, not {budget_s!r}")
    if max_trials is not None:
        check_int(max_trials, "max_trials", 1)
    skipped = frozenset([skip_ops] if isinstance(skip_ops, str) else skip_ops or ())
    if not all(isinstance(op, str) for op in skipped):
        raise TypeError(f"skip_ops must hold the names of ops, not {skip_ops!r}")
    buckets = () if tuning_buckets is None else checked_sizes(tuning_buckets, "tuning_buckets")
    if tuning_buckets is not None and (not buckets or buckets[0] == 0):
        raise ValueError(f"tuning_buckets must hold one or more positive sizes, not {tuning_buckets!r}")
    strategy = None if strategy is None else DistributedTuningStrategy(strategy)
    return Settings(
        bool(tune_mode),
        strategy,
        budget_s,
        skipped,
        bool(retune),
        buckets,
        bool(strict),
        max_trials and int(max_trials),
    )


def joint_settings(wishes: Sequence[Settings]) -> Settings:
    """The smallest limits, and any rank's skips, buckets and wish to retune. Strictness stays each rank's own."""
    strategies = {rank: f"strategy={wish.strategy.name}" for rank, wish in enumerate(wishes) if wish.strategy}
    if len(set(strategies.values())) > 1:
        raise DistributedError(f"the ranks entered autotune() with different strategies. {list_by_state(strategies)}")
    return Settings(
        tune=wishes[0].tune,
        strategy=next((wish.strategy for wish in wishes if wish.strategy), None),
        budget_s=min((wish.budget_s for wish in wishes if wish.budget_s is not None), default=None),
        skip_ops=frozenset().union(*(wish.skip_ops for wish in wishes)),
        retune=any(wish.retune for wish in wishes),
        tuning_buckets=tuple(sorted({size for wish in wishes for size in wish.tuning_buckets})),
        max_trials=min((wish.max_trials for wish in wishes if wish.max_trials), default=None),
    )
