"""One rank's work on one bucket: its inputs, its candidates, and where they are launched."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from disttune.spec import OptimizationProfile, TuningConfig
from disttune.spec.inputs import build_inputs
from disttune.spec.runner import listing_kwargs
from disttune.timing.isolation import CannotIsolateError
from disttune.tuner.budget import Deadline
from disttune.tuner.call import Call, Candidate
from disttune.tuner.isolated_station import IsolatedStation
from disttune.tuner.parallel import Screener
from disttune.tuner.reports import Failure, Screening, Verdict, Warming
from disttune.tuner.station import LocalStation, Problem


class Isolation(NamedTuple):
    timeout_s: float
    on_loss: Callable[[str], None]  # told why, before the first launch without it


class TacticTypeError(TypeError):
    """A runner listed something that can't be stored. Unlike a failure to list, a rerun won't mend it."""


class Trials:
    """Holds the bucket's inputs and scratch until `close`. `note` tells waiting ranks what this one is busy with."""

    def __init__(
        self,
        call: Call,
        profile: OptimizationProfile,
        rank: int,
        lockstep: bool,
        note: Callable[[str], object],
        isolation: Isolation | None,
    ) -> None:
        inputs = build_inputs(call.config, call.inputs, profile.get_opt_shapes())
        self.tactics = dict(_list_tactics(call, inputs, profile))
        runners = dict(zip(call.identities, call.runners, strict=True))
        config = _launch_config(call.config)
        problem = Problem(call.op, runners, self.tactics, inputs, call.kwargs, config, call.device, rank, lockstep)
        self._op, self._note, self._fallback, self._verifies = (
            call.op,
            note,
            problem.fallback,
            config.verify is not False,
        )
        self._local = LocalStation(problem)
        self.guard, self.timer = self._local.guard, self._local.timer
        self._isolated = isolation and IsolatedStation(problem, self.guard, isolation.timeout_s)
        self._isolation = isolation
        self._verdicts: dict[Candidate, Verdict] = {}
        self._screener: Screener | None = Screener(self, rank)
        self.samples = 0

    def prepare(self, identities: Iterable[str]) -> None:
        self._note(f"preparing the runners of {self._op!r}")
        self._local.prepare(identities)

    def run_here(self, candidate: Candidate) -> Failure | None:
        """Run a pick once in this process, which will serve it."""
        self._note(f"in the first launch of {candidate} for {self._op!r}")
        return self._local.run_once(candidate)

    def warm(self, candidates: Sequence[Candidate], limit_s: float) -> Warming:
        deadline, results = Deadline(limit_s), {}
        for candidate in candidates:
            self._note(f"in the first launch of {candidate} for {self._op!r}")
            results[candidate] = self._at_station("make_ready", candidate)
            if deadline.passed():
                break
        if self._isolated is not None and not self._isolated.graph:
            self.timer.graph = False
        return Warming(results, self.timer.graph)

    def sample(self, batch: Sequence[Candidate], graph: bool) -> list[float | Failure]:
        self._note(f"timing {self._op!r}")
        if not graph:
            self.timer.graph = False
        self.samples += len(batch)
        return self._at_station("sample", batch, graph)

    def verify(self, candidate: Candidate) -> Verdict:
        # In lockstep every rank has the same history, so this skips a launch on all of them or on none.
        if candidate not in self._verdicts:
            self._note(f"verifying {candidate} for {self._op!r}")
            failure = self._at_station("run_once", candidate)
            if failure or candidate == self._fallback or not self._verifies:
                self._verdicts[candidate] = Verdict(failure, None if self._verifies else "verify is off")
            else:
                self._verdicts[candidate] = self._at_station("compare", candidate)
        return self._verdicts[candidate]

    def screen(self, share: Sequence[Candidate], banned: Mapping[Candidate, Failure], limit_s: float) -> Screening:
        assert self._screener is not None
        return self._screener.screen(share, banned, limit_s)

    def close(self) -> None:
        isolated, self._isolated, self._screener = self._isolated, None, None
        try:
            if isolated is not None:
                isolated.close()
        finally:
            self._local.close()

    def _at_station(self, method: str, *arguments: Any) -> Any:
        if self._isolation is not None and self._isolated is not None:
            try:
                return getattr(self._isolated, method)(*arguments)
            except CannotIsolateError as error:
                self._isolated.close()
                self._isolated = None
                self._isolation.on_loss(str(error))
        return getattr(self._local, method)(*arguments)


def _list_tactics(call: Call, inputs: list[Any], profile: OptimizationProfile) -> Iterator[tuple[Candidate, Any]]:
    for identity, runner in zip(call.identities, call.runners, strict=True):
        for tactic in runner.get_valid_tactics(list(inputs), profile, **listing_kwargs(runner, call.kwargs)):
            try:
                candidate = Candidate.of(identity, tactic)
            except TypeError as error:
                raise TacticTypeError(f"{identity} listed a bad tactic for {call.op!r}: {error}") from None
            yield candidate, tactic


def _launch_config(config: TuningConfig) -> TuningConfig:
    """Without the hooks and the communicator, which a worker has no use for."""
    names = ("use_cold_l2_cache", "use_cuda_graph", "mutates", "scratch", "verify")
    return TuningConfig(**{name: getattr(config, name) for name in names})
