"""What to try next: what a model expects to be fast, or is unsure about."""

import math
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from itertools import chain, islice, zip_longest
from numbers import Integral
from typing import Any

import numpy as np

from disttune.search.engine import parse_outcome
from disttune.search.grid import Code
from disttune.search.history import History
from disttune.search.model import CAPACITY, POOL, Model
from disttune.search.similarity import Matrix, Similarity
from disttune.search.space import Space, grid_of
from disttune.search.supply import Supply

PATIENCE = 200
"""Trials without progress after which a search with no other limit ends. A space of no more is always tried whole."""

_PATIENCE_WITH_FAILURES = 5  # times as long, while nothing has succeeded
_RANDOM_START = 8  # results before the model is asked
# In turn: how many standard deviations are added to the predicted score, and whether the point must be far from the
# trials. Without that, a local best with many near equals would take all proposals.
_AIMS = (1, False), (2, False), (2, True)
_WIDEST = 0.5  # a larger spread earns a bucket no more turns, so none gets over ten times another's
_REFILL_EVERY = 8  # proposals
_PARENTS, _NEIGHBOURS, _RANDOM = 8, 256, 32  # in a refill
_KEPT = CAPACITY * 5 // 8  # trials, when a full model is replaced


class GuidedProposer:
    """Searches a `Space`, or a list of candidates that have parameters, such as dicts.

    Each candidate is handed out once, and the default, or a list's first, comes first. Results may come late, in any
    order, for some buckets only, or never. The same calls always get the same answers. `max_trials` limits the distinct
    candidates that are handed out or told of.

    The buckets take turns to choose. With `patience`, nothing is proposed once that many trials have brought no
    progress, or half as many as the progress took if that is more. A late result may then let the search go on.
    """

    def __init__(
        self, space: Space | Iterable[Any], *, max_trials: int | None = None, patience: int | None = None, seed: int = 0
    ) -> None:
        check_int(seed, "seed", 0)
        if patience is not None:
            check_int(patience, "patience", 1)
        if max_trials is not None:
            check_int(max_trials, "max_trials", 1)
        self._grid, self._max_trials, self._history = grid_of(space), max_trials or math.inf, History()
        self._taken: dict[Code, None] = {}  # handed out or told of
        self._patience, self._rng = patience, np.random.default_rng(seed)
        self._similarity = Similarity(self._grid.values)
        self._model = Model(self._similarity, len(self._grid.values))
        self._supply = Supply(self._grid, self._rng, lambda c: c not in self._taken and c not in self._model.pool)
        self._unmodelled: dict[Code, None] = {}  # trials that the model has yet to get
        self._means: dict[int, Matrix] = {}  # for the pool, by bucket, until the next result or refill
        self._recent: deque[Code] = deque(maxlen=_PARENTS // 2)
        self._turn = 0
        self._turns: Counter[int] = Counter()  # by bucket
        self._credit = np.zeros(0)  # the turns that each bucket is owed

    @property
    def trials(self) -> int:
        """How many distinct candidates have been handed out or told of."""
        return len(self._taken)

    def ask(self, count: int = 1) -> list[Any]:
        """Up to `count` new candidates. The search is over when there are none, and all results are in."""
        check_int(count, "count", 0)
        codes: list[Code] = []
        while len(codes) < count and self.trials < self._max_trials:
            if (code := self._choose() if self._grid.default in self._taken else self._grid.default) is None:
                break
            if code not in self._taken:
                self._take(code)
                codes.append(code)
        return [self._grid.candidate(code) for code in codes]

    def tell(self, candidate: Any, outcome: float | BaseException, bucket: Hashable = None) -> bool:
        """Take in one sample: a latency in µs, or a failure, which is final for that bucket.

        The candidate needn't have been handed out: a search goes on from the trials of an earlier one by being told
        them. Returns False, and does nothing, if it isn't in the space.
        """
        outcome = parse_outcome(outcome)
        if (code := self._grid.code_of(candidate)) is None:
            return False
        self._means.clear()
        self._take(code)
        self._history.add(code, bucket, outcome)
        return True

    def _take(self, code: Code) -> None:
        if code not in self._taken and code not in self._model.trials:
            self._unmodelled[code] = None
        self._taken[code] = None

    def _choose(self) -> Code | None:
        if self.has_stalled():
            return None
        self._catch_up()
        if len(self._history.points) < _RANDOM_START and (codes := self._supply.random(1)):
            return codes[0]
        if self._turn % _REFILL_EVERY == 0 or not self._model.pool:
            self._refill()
        if not self._model.pool:
            return None
        self._turn += 1
        if self._history.buckets:
            bucket, turns = self._next_bucket()
            mean, (deviations, far) = self._mean(bucket), _AIMS[(bucket + turns) % len(_AIMS)]
        else:
            mean, deviations, far = np.zeros(POOL, np.float32), 1, False
        code = self._model.highest(self._model.upper_bound(mean, deviations, far=far))
        self._recent.append(code)
        return code

    def _next_bucket(self) -> tuple[int, int]:
        """With the number of turns that it has had. One whose leaders are far apart has more to gain, and gets more."""
        shares = np.minimum(self._history.spreads(), _WIDEST)
        self._credit = np.pad(self._credit, (0, len(shares) - len(self._credit))) + shares / shares.sum()
        bucket = int(self._credit.argmax())
        self._credit[bucket] -= 1
        self._turns[bucket] += 1
        return bucket, self._turns[bucket] - 1

    def has_stalled(self) -> bool:
        if self._patience is None or self.trials < self._patience:
            return False
        last = self._history.last_progress()
        if last is None:
            return self.trials >= self._patience * _PATIENCE_WITH_FAILURES
        return self.trials >= last + max(self._patience, last // 2)

    def _mean(self, bucket: int) -> Matrix:
        if bucket not in self._means:
            scores = self._history.scores(self._model.trials)
            self._means[bucket] = self._model.mean(self._model.weights(scores, bucket))
        return self._means[bucket]

    def _catch_up(self) -> None:
        """Give the model the new trials. A full one starts over, with the best trials and a sample of the rest."""
        codes, self._unmodelled = list(self._unmodelled), {}
        if len(self._model.trials) + len(codes) > CAPACITY:
            pending = [code for code in self._taken if code not in self._history]
            everything = list(self._taken)
            sample = (everything[n] for n in self._rng.permutation(len(everything)))
            kept = chain(pending[-_KEPT // 4 :], self._leaders(_KEPT // 2), sample)
            codes = list(dict.fromkeys(kept))[:_KEPT]
            self._model = Model(self._similarity, len(self._grid.values))
            self._supply.rewind()
            self._means.clear()
        for code in codes:
            self._model.add_trial(code)

    def _leaders(self, count: int) -> list[Code]:
        """The best of each bucket, then the second best, and so on."""
        places = zip_longest(*(self._history.ranking(bucket, count) for bucket in self._history.buckets))
        return list(islice(dict.fromkeys(code for place in places for code in place if code is not None), count))

    def _refill(self) -> None:
        """Bring new points into the pool, in place of those that no bucket has any hope for."""
        model, supply = self._model, self._supply
        if len(model.pool) + self.trials >= supply.total and model.pool:
            return
        buckets = range(len(self._history.buckets))
        codes = supply.neighbours([*self._leaders(max(_PARENTS // 2, len(buckets))), *self._recent], _NEIGHBOURS)
        room = POOL - len(model.pool) - len(codes)
        codes = list(dict.fromkeys([*codes, *supply.random(max(room, _RANDOM))]))
        if not codes and not model.pool:
            codes = supply.last_resort(list(self._taken), POOL)
        worth = None
        if len(model.pool) + len(codes) > POOL and buckets:
            worth = model.upper_bound(np.max([self._mean(bucket) for bucket in buckets], axis=0), deviations=2)
        model.add_to_pool(codes, worth)
        self._means.clear()


def check_int(value: Any, name: str, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an int of at least {least}, got {value!r}")
