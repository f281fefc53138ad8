"""How far one call's tuning has come on this rank, and how long the rest may take."""

import math
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from disttune.measure.budget import Deadline
    from disttune.measure.reports import Look
    from disttune.serving.call import Candidate


class Counts:
    """Of one bucket's race, or of an exploration."""

    def __init__(self, *, explores: bool = False, limit: int | None = None) -> None:
        self.explores, self._limit = explores, limit
        self.started_at = time.monotonic()
        self.expected: set[Candidate] = set()
        self.among = 0  # the group's candidates, if those that are expected are only this rank's share
        self.launched: set[Candidate] = set()
        self.timed: set[Candidate] = set()
        self.best: tuple[float, Candidate] | None = None  # the shortest sample
        self.launching_s = self.timing_s = 0.0
        self.samples = self.samples_due = 0
        self.bucket: tuple[int, ...] = ()  # in an exploration, that of the best

    @property
    def total(self) -> int | None:
        total = self._limit if self.explores else len(self.expected)
        return max(total, len(self.launched)) if total else None

    def note_launch(self, candidate: "Candidate") -> None:
        self.launched.add(candidate)
        self.launching_s = time.monotonic() - self.started_at - self.timing_s  # with the waits for compilations

    def note_samples(self, candidates: Sequence["Candidate"], outcomes: Sequence[object], took_s: float) -> None:
        self.samples += len(candidates)
        self.timing_s += took_s
        for candidate, outcome in zip(candidates, outcomes, strict=True):
            self._note(candidate, None if self.explores else outcome)

    def note_looks(self, looks: Iterable["Look"]) -> None:
        """Times of different buckets can't be compared, so the best is that of the largest."""
        for candidate, bucket, outcome in looks:
            if bucket > self.bucket:
                self.bucket, self.best = bucket, None
            self._note(candidate, outcome if bucket == self.bucket else None)

    def left_s(self, *, compiles: bool) -> float | None:
        """As far as it is known: each further round of a race shows only when the last has ended."""
        if self.total is None or not self.launched:
            return None
        untimed = self.total - len(self.timed)
        if self.explores:
            return untimed * (time.monotonic() - self.started_at) / len(self.timed) if self.timed else None
        sample_s = self.timing_s / self.samples if self.samples else 0.0
        launch_s = self.launching_s / len(self.launched)
        if not self.samples and not compiles:
            sample_s = launch_s
        return (self.total - len(self.launched)) * launch_s + (self.samples_due or untimed) * sample_s

    def _note(self, candidate: "Candidate", outcome: object) -> None:
        self.launched.add(candidate)
        self.timed.add(candidate)
        if isinstance(outcome, float) and (self.best is None or outcome < self.best[0]):
            self.best = outcome, candidate


class Tally:
    def __init__(self, op: str, *, compiles: bool, has_several_runners: bool) -> None:
        self.op, self.compiles, self.has_several_runners = op, compiles, has_several_runners
        self.started_at = time.monotonic()
        self.done = self.buckets = 0
        self.counts = Counts()
        self._deadline: Deadline | None = None
        self._bucket_s: float | None = None  # what the last one took

    def reach(self, done: int, total: int, deadline: "Deadline") -> None:
        if done > self.done:
            self._bucket_s = self._repeated_s() / (done - self.done)
        self.done, self.buckets, self._deadline, self.counts = done, total, deadline, Counts()

    def left_s(self) -> float | None:
        budget_s = math.inf if self._deadline is None else max(self._deadline.left_s, 0)
        left_s = self.counts.left_s(compiles=self.compiles)
        if left_s is None and self._bucket_s is not None and not self.counts.explores:
            left_s = self._bucket_s
        if left_s is None:
            return None if budget_s == math.inf else budget_s
        if not self.counts.explores:
            again_s = self._repeated_s() + (0.0 if self.compiles and not self.counts.samples else left_s)
            left_s += max(self.buckets - self.done - 1, 0) * (self._bucket_s or again_s)
        return min(left_s, budget_s)

    def _repeated_s(self) -> float:
        """Of this bucket's time so far. The first one compiles for all."""
        compiling_s = self.counts.launching_s if self.compiles and not self.done else 0.0
        return time.monotonic() - self.counts.started_at - compiling_s
