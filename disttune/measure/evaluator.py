"""Compiles, launches, times and checks candidates on one rank. A race reaches measurement only through this."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from disttune.measure import progress
from disttune.measure.budget import Deadline
from disttune.measure.reports import CheckResult, Failure, FirstLaunches
from disttune.serving.call import Candidate
from disttune.timing.compiling import first_launches


class Launcher(Protocol):
    """Runs candidates, in this process or in the isolated worker."""

    @property
    def graph(self) -> bool:
        """Whether its samples replay CUDA graphs."""

    def make_ready(self, candidate: Candidate) -> Failure | None:
        """All that comes before a candidate's first sample, such as its compilation."""

    def sample(self, batch: Sequence[Candidate], graph: bool) -> list[float | Failure]: ...

    def close(self) -> None: ...


class Evaluator:
    """It has no default to compare with, so every candidate passes. `note` tells waiting ranks what it is busy with."""

    def __init__(self, launcher: Launcher, subject: str, note: Callable[[str], object]) -> None:
        self._launcher, self._subject, self._note = launcher, subject, note
        self._warmed: dict[Candidate, Failure | None] = {}

    def warm(self, candidates: Sequence[Candidate], limit_s: float) -> FirstLaunches:
        """Launch the new ones once, as many as `limit_s` allows."""
        self._launch_first([candidate for candidate in candidates if candidate not in self._warmed], Deadline(limit_s))
        return FirstLaunches({c: self._warmed[c] for c in candidates if c in self._warmed}, self._launcher.graph)

    def warm_each(self, candidates: Iterator[Candidate]) -> None:
        """As `warm`, but it asks for the next candidate only when it can start on it."""
        self._launch_first((candidate for candidate in candidates if candidate not in self._warmed), Deadline(math.inf))

    def sample(self, batch: Sequence[Candidate], graph: bool) -> list[float | Failure]:
        self._note(f"timing {self._subject}")
        return self._launcher.sample(batch, graph)

    def launch_again(self, candidate: Candidate) -> None:
        """For a caller that watches which kernels it launches in this process."""
        self.sample([candidate], self._launcher.graph)

    def sample_at(self, batch: Sequence[Candidate], size: int) -> dict[Candidate, float | Failure] | None:
        """One sample of each, on inputs that are cut to `size`. None if they can't be."""
        return None

    def variants_for(self, candidate: Candidate) -> list[str]:
        """The names of the other arguments on which `verify` would check it."""
        return []

    def verify(self, candidate: Candidate, variants: Sequence[str] | None = None) -> CheckResult:
        return CheckResult(None)

    def close(self) -> None:
        self._launcher.close()

    def _launch_first(self, candidates: Iterable[Candidate], deadline: Deadline) -> None:
        self._warmed.update(first_launches(candidates, self._make_ready, deadline.passed))

    def _make_ready(self, candidate: Candidate) -> Failure | None:
        self._note(f"in the first launch of {candidate} for {self._subject}")
        with progress.listener.step(progress.LAUNCHING, [candidate]):
            return self._launcher.make_ready(candidate)
