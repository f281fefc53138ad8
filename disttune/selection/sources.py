"""Where an exploration's new candidates come from: a list in its order, or a model of a space or of a long list."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from disttune.cache import decode_tactic
from disttune.search import GuidedProposer, Space
from disttune.search.guided import PATIENCE
from disttune.search.space import union
from disttune.serving.call import Call, Candidate
from disttune.serving.listing import Listing, text_of
from disttune.spec.space import Bucket


def is_list_guided(call: Call, count: int, max_trials: int | None, budget_s: float) -> bool:
    """Whether a model chooses among `count` listed candidates, and may leave some of them out."""
    is_limited = max_trials is not None or budget_s < math.inf
    return count > (max_trials or math.inf) or (call.traits.is_foreign and is_limited and count > PATIENCE)


class Source:
    """Goes through a list in order."""

    is_guided = False

    def __init__(self, candidates: Iterable[Candidate]) -> None:
        self._rest = iter(candidates)

    @property
    def has_stalled(self) -> bool:
        return False

    def propose(self) -> Candidate | None:
        return next(self._rest, None)

    def learn(self, candidate: Candidate, bucket: Bucket, time_us: float) -> None:
        """The time is infinite for a failure."""


class _Guided(Source):
    is_guided = True

    def __init__(self, points: Space | list[Any], max_trials: int | None) -> None:
        self._proposer = GuidedProposer(points, patience=PATIENCE if max_trials is None else None)

    @property
    def has_stalled(self) -> bool:
        return self._proposer.has_stalled()

    def _tell(self, point: Any, bucket: Bucket, time_us: float) -> None:
        self._proposer.tell(point, RuntimeError("it failed") if time_us == math.inf else time_us, bucket)


class _FromList(_Guided):
    def __init__(self, candidates: Sequence[Candidate], max_trials: int | None) -> None:
        self._points = {candidate: (candidate.runner, candidate.tactic) for candidate in candidates}
        self._by_id = {id(point): candidate for candidate, point in self._points.items()}
        super().__init__(list(self._points.values()), max_trials)

    def propose(self) -> Candidate | None:
        return next((self._by_id[id(point)] for point in self._proposer.ask()), None)

    def learn(self, candidate: Candidate, bucket: Bucket, time_us: float) -> None:
        if candidate in self._points:
            self._tell(self._points[candidate], bucket, time_us)


class _FromSpace(_Guided):
    def __init__(self, runner: str, space: Space, max_trials: int | None, *, fallback_is_default: bool) -> None:
        super().__init__(space, max_trials)
        self._runner, self._fallback = runner, space.default if fallback_is_default else None

    def propose(self) -> Candidate | None:
        points = (point for _ in range(2) for point in self._proposer.ask() if point != self._fallback)
        return next((Candidate.of(self._runner, point) for point in points), None)

    def learn(self, candidate: Candidate, bucket: Bucket, time_us: float) -> None:
        if candidate.runner == self._runner:
            self._tell(self._fallback if candidate.is_fallback else decode_tactic(candidate.tactic), bucket, time_us)


def sources_of(
    call: Call, listed: Sequence[Candidate], listings: Iterable[Listing], max_trials: int | None, budget_s: float
) -> list[Source]:
    """A runner's spaces may differ between buckets. One model covers all that have the same parameters."""
    alike: dict[tuple[str, frozenset[str]], dict[str, Space]] = defaultdict(dict)
    for listing in listings:
        for runner, space in listing.spaces:
            alike[runner, frozenset(space.parameters)].setdefault(text_of(space), space)
    is_named = call.traits.names_its_default
    sources: list[Source] = [
        _FromSpace(runner, union(list(spaces.values())), max_trials, fallback_is_default=is_named)
        for (runner, _), spaces in alike.items()
    ]
    rivals = [candidate for candidate in listed if not candidate.is_fallback]
    is_guided = rivals and is_list_guided(call, len(listed), max_trials, budget_s)
    return [_FromList(rivals, max_trials) if is_guided else Source(listed), *sources]
