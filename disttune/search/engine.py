"""A race that can be paused, amended and resumed."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from disttune.search.result import Measurement
from disttune.search.schedule import extra_samples
from disttune.search.stats import Ints, SampleStats

MAX_ROUNDS = 12
"""The most rounds between two changes to the set of candidates. A round in which a candidate fails isn't counted."""


class Race:
    """Finds the fastest `top_k` of the candidates `0 .. count - 1`, in few rounds and with few samples.

    It is deterministic: ranks that feed it the same latencies are asked for the same batches.

    `default` names a candidate that will be kept unless the winner is `clearly_faster`. It is then sampled until that
    question has an answer, rather than only until it is unlikely to win.
    """

    def __init__(self, count: int, *, top_k: int = 1, default: int | None = None) -> None:
        if isinstance(top_k, bool) or not isinstance(top_k, int | np.integer) or top_k < 1:
            raise ValueError(f"top_k must be an int of at least 1, got {top_k!r}")
        self._top_k = int(top_k)
        self.failures: dict[int, BaseException] = {}
        self._count = 0
        self._owners: list[int] = []
        self._latencies_us: list[float] = []
        self._cached: SampleStats | None = None
        self._rounds = 0
        self._failures_seen = 0
        self._shuffler = np.random.default_rng(0)
        self.add(count)
        self._default = default

    def run(
        self,
        sample: Callable[[list[int]], Sequence[float | BaseException]],
        should_stop: Callable[[], bool] | None = None,
    ) -> bool:
        """Run rounds until the race is settled (`True`) or `should_stop()` says so (`False`).

        A round is one call of `sample`, which returns a latency in µs or an exception for each index it is given.
        `should_stop` is asked before each round, but not while a live candidate has no sample.
        """
        while len(batch := self._plan()):
            if should_stop is not None and not self.untried() and should_stop():
                return False
            indexes = self._begin_round(batch)
            self.record(indexes, sample(list(indexes)))
        return True

    def next_round(self) -> list[int]:
        """Start a round and return its batch, which is empty once the race is settled.

        With `record`, this replaces `run` for a caller that takes a round in pieces, or abandons one.
        """
        batch = self._plan()
        return self._begin_round(batch) if len(batch) else []

    def record(self, batch: Sequence[int], reply: Iterable[float | BaseException]) -> None:
        """Take in one result for each index of `batch`. A malformed reply raises, and none of it is kept."""
        outcomes = parse_reply(reply, len(batch))
        for index, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, float):
                self._owners.append(index)
                self._latencies_us.append(outcome)
            else:
                self.failures.setdefault(index, outcome)
        self._cached = None

    def disqualify(self, index: int, cause: BaseException) -> None:
        """Make `index` a failure. Those that it had beaten return at the next `run`, with the samples they have."""
        self.failures.setdefault(index, cause)
        self._candidates_changed()

    def add(self, count: int) -> range:
        """Enter `count` more candidates, and return their indexes."""
        start = self._count
        self._count += count
        if count:
            self._candidates_changed()
        return range(start, self._count)

    def ranking(self) -> list[int]:
        """Return the candidates that have samples and haven't failed, best first."""
        return self._stats.ranking()

    def untried(self) -> list[int]:
        """Return the candidates that have neither a sample nor a failure."""
        return [index for index in np.flatnonzero(self._stats.counts == 0).tolist() if index not in self.failures]

    def measurement(self, index: int, config: Any = None) -> Measurement:
        """Summarise the samples of `index`, under the label `config`."""
        if not self._stats.counts[index]:
            raise ValueError(f"Candidate {index} has no samples")
        return self._stats.measurement(index, config)

    def clearly_faster(self, a: int, b: int) -> bool:
        """Tell whether `a` beats `b` by more than the noise, and by at least 1.5%. Any success beats a failure."""
        counts = self._stats.counts
        if a in self.failures or not counts[a]:
            return False
        return b in self.failures or bool(counts[b] and self._stats.clearly_faster(a, b))

    @property
    def _stats(self) -> SampleStats:
        if self._cached is None:
            live = np.ones(self._count, dtype=bool)
            live[list(self.failures)] = False
            self._cached = SampleStats(np.array(self._owners, dtype=np.int64), np.array(self._latencies_us), live)
        return self._cached

    def _plan(self) -> Ints:
        if untried := self.untried():
            return np.array(untried)
        # A failure may have taken the leader, and its successor must not go unconfirmed for lack of rounds.
        if len(self.failures) > self._failures_seen:
            self._failures_seen = len(self.failures)
            self._rounds = max(self._rounds - 1, 0)
        if self._rounds >= MAX_ROUNDS:
            return np.empty(0, dtype=np.int64)
        default = None if self._default in self.failures else self._default
        return np.repeat(np.arange(self._count), extra_samples(self._stats, self._top_k, self._rounds, default))

    def _begin_round(self, batch: Ints) -> list[int]:
        self._rounds += 1
        # In a fixed order, drift and the after-effects of a neighbour would always hit the same candidates.
        return self._shuffler.permutation(batch).tolist()

    def _candidates_changed(self) -> None:
        self._cached = None
        self._rounds = 0
        self._failures_seen = len(self.failures)


def parse_reply(reply: Iterable[Any], expected: int) -> list[float | BaseException]:
    if not isinstance(reply, Iterable):
        raise TypeError(f"sample must return a list with one result for each candidate, got {reply!r}")
    outcomes = [parse_outcome(outcome) for outcome in reply]
    if len(outcomes) != expected:
        raise ValueError(f"sample returned {len(outcomes)} results for a batch of {expected}")
    return outcomes


def parse_outcome(outcome: Any) -> float | BaseException:
    if isinstance(outcome, BaseException):
        return outcome
    if not hasattr(outcome, "__float__"):
        raise TypeError(f"sample must return latencies in µs or exception instances, got {outcome!r}")
    latency_us = float(outcome)
    if not 0 <= latency_us < math.inf:
        return ValueError(f"Invalid latency: {latency_us} µs")
    return latency_us
