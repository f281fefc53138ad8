"""One rank's side of a race."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from disttune.comm.service import Service
from disttune.comm.work_queue import WorkQueue
from disttune.measure import progress
from disttune.measure.evaluator import Evaluator
from disttune.measure.reports import CheckResult, Failure, FirstLaunches
from disttune.serving.call import Candidate

SomeEvaluator = TypeVar("SomeEvaluator", bound=Evaluator)


class Member(Generic[SomeEvaluator]):
    """Its methods are the orders that a race gives through a `RankGroup`."""

    def __init__(self, rank: int, evaluator: SomeEvaluator | None = None) -> None:
        self.rank, self._evaluator = rank, evaluator
        self.queue: WorkQueue | None = None  # its group's
        self.service: Service  # its group's
        self.local_race: Any = None  # over this rank's share, once the candidates have been dealt

    @property
    def evaluator(self) -> SomeEvaluator:
        assert self._evaluator is not None
        return self._evaluator

    def warm(self, candidates: Sequence[Candidate], limit_s: float) -> FirstLaunches:
        progress.listener.expect(candidates)
        return self.evaluator.warm(candidates, limit_s)

    def sample(self, batch: Sequence[Candidate], graph: bool) -> list[float | Failure]:
        with progress.listener.step(progress.TIMING, batch):
            progress.listener.sampled(outcomes := self.evaluator.sample(batch, graph))
        return outcomes

    def sample_at(self, batch: Sequence[Candidate], size: int) -> dict[Candidate, float | Failure] | None:
        return self.evaluator.sample_at(batch, size)

    def variants_for(self, candidate: Candidate) -> list[str]:
        return self.evaluator.variants_for(candidate)

    def verify(self, candidate: Candidate, variants: Sequence[str] | None = None) -> CheckResult:
        with progress.listener.step(progress.CHECKING, [candidate]):
            return self.evaluator.verify(candidate, variants)
