"""One rank's launches for one bucket."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from disttune.cache import decode_tactic
from disttune.comm import DistributedError
from disttune.log import describe_error
from disttune.spec import FALLBACK, OptimizationProfile
from disttune.spec.inputs import build_inputs
from disttune.spec.runner import listing_kwargs, wants_preparation
from disttune.timing import DeviceLostError, Launch, Timer, make_timer
from disttune.tuner.budget import Deadline
from disttune.tuner.call import Call, Candidate
from disttune.tuner.guard import InputChangedError, InputGuard
from disttune.tuner.heat import Heat
from disttune.tuner.reports import Failure, Screening, Verdict, Warming
from disttune.tuner.team import Team
from disttune.tuner.verify import Verifier


class TacticTypeError(TypeError):
    """A runner listed something that can't be stored. Unlike a failure to list, a rerun won't mend it."""


class Trials:
    """Holds the bucket's inputs and scratch until `close`. `note` tells waiting ranks what this one is busy with."""

    def __init__(
        self, call: Call, profile: OptimizationProfile, rank: int, lockstep: bool, note: Callable[[str], object]
    ) -> None:
        self._call, self._rank, self._lockstep, self._note = call, rank, lockstep, note
        self._inputs = build_inputs(call.config, call.inputs, profile.get_opt_shapes())
        self.tactics = dict(self._list(profile))
        self.guard = InputGuard(call.config, self._inputs, call.kwargs)
        config = call.config
        self.timer = make_timer(
            call.device, cold_l2=config.use_cold_l2_cache, graph=config.use_cuda_graph, lockstep=lockstep
        )
        self._untimed = make_timer(call.device, cold_l2=False, graph=False, lockstep=lockstep)
        self._fallback = Candidate.of(call.identities[0], FALLBACK)
        self._launches: dict[Candidate, Launch] = {}
        self._prepared: set[str] = set()
        self._has_run: set[Candidate] = set()
        self._verifier: Verifier | None = None
        self._verdicts: dict[Candidate, Verdict] = {}
        self._share: Heat | None = None
        self.samples = 0

    def prepare(self, identities: Iterable[str]) -> None:
        for identity in identities:
            if identity in self._prepared or identity not in self._call.identities:
                continue
            runner = self._call.runner_named(identity)
            if wants_preparation(runner):
                self._note(f"preparing {identity} for {self._call.op!r}")
                self.guard.restore()
                runner(list(self._inputs), **{**self._call.kwargs, "tactic": FALLBACK, "do_preparation": True})
                self.guard.notice_writes()
            self._prepared.add(identity)

    def warm(self, candidates: Sequence[Candidate], limit_s: float) -> Warming:
        deadline, results = Deadline(limit_s), {}
        for candidate in candidates:
            # Capturing a graph launches again, and by then the guard must know what the tactic writes.
            failure = self.run_once(candidate)
            wants_graph = self._call.config.use_cuda_graph and self._call.device.type == "cuda"
            if failure is None and wants_graph and (self._lockstep or self.timer.graph):
                failure = self._first_launch(candidate, self.timer)
            results[candidate] = failure
            if deadline.passed():
                break
        return Warming(results, self.timer.graph)

    def run_once(self, candidate: Candidate) -> Failure | None:
        return None if candidate in self._has_run else self._first_launch(candidate, self._untimed)

    def sample(self, batch: Sequence[Candidate], graph: bool) -> list[float | Failure]:
        self._note(f"timing {self._call.op!r}")
        if not graph:
            self.timer.graph = False
        with self._blaming(batch):
            results = self.timer.sample([self._launch(candidate) for candidate in batch], self._before())
        self.samples += len(batch)
        return [Failure.of(self._rank, result) if isinstance(result, Exception) else result for result in results]

    def verify(self, candidate: Candidate) -> Verdict:
        # In lockstep every rank has the same history, so this skips a launch on all of them or on none.
        if candidate not in self._verdicts:
            failure = self.run_once(candidate)
            self._verdicts[candidate] = Verdict(failure) if failure else self._compare(candidate)
        return self._verdicts[candidate]

    def screen(self, share: Sequence[Candidate], banned: Mapping[Candidate, Failure], limit_s: float) -> Screening:
        """Race this rank's share alone. Called again, it goes on without the `banned`."""
        heat = self._share = self._share or Heat(Team(self, self._rank), Deadline(limit_s))
        heat.deadline = Deadline(limit_s)
        heat.enter(dict.fromkeys(share, (self._rank,)))
        for candidate in banned.keys() & set(share):
            heat.disqualify(candidate, banned[candidate])
        heat.decide()
        times_us = {measurement.config: measurement.median_us for measurement in heat.measurements()}
        return Screening(times_us, heat.failures, heat.complete, self.timer.graph)

    def close(self) -> None:
        try:
            self.guard.release()
        finally:
            self.timer.close()
            self._untimed.close()
            # Cycles would otherwise keep the tensors until the next garbage collection.
            self._launches.clear()
            self._inputs.clear()
            self._verifier = self._share = None

    def _list(self, profile: OptimizationProfile) -> Iterator[tuple[Candidate, Any]]:
        for identity, runner in zip(self._call.identities, self._call.runners, strict=True):
            kwargs = listing_kwargs(runner, self._call.kwargs)
            for tactic in runner.get_valid_tactics(list(self._inputs), profile, **kwargs):
                try:
                    candidate = Candidate.of(identity, tactic)
                except TypeError as error:
                    raise TacticTypeError(f"{identity} listed a bad tactic for {self._call.op!r}: {error}") from None
                yield candidate, tactic

    def _launch(self, candidate: Candidate) -> Launch:
        if candidate not in self._launches:
            tactic = self.tactics[candidate] if candidate in self.tactics else decode_tactic(candidate.tactic)
            runner = self._call.runner_named(candidate.runner)
            self.prepare([candidate.runner])
            self._launches[candidate] = functools.partial(_run, runner, self._inputs, tactic, self._call.kwargs)
        return self._launches[candidate]

    def _before(self) -> Callable[[], None] | None:
        return self.guard.restore if self.guard.written else None

    def _first_launch(self, candidate: Candidate, timer: Timer) -> Failure | None:
        self._note(f"in the first launch of {candidate} for {self._call.op!r}")
        with self._blaming([candidate]):
            try:
                launch = self._launch(candidate)
            except Exception as problem:
                if self._lockstep or isinstance(problem, InputChangedError):
                    raise
                return Failure.of(self._rank, problem)
            error = timer.first_launch(launch, self._before())
            self.guard.notice_writes()
        if error is not None:
            return Failure.of(self._rank, error)
        self._has_run.add(candidate)
        return None

    def _compare(self, candidate: Candidate) -> Verdict:
        check = self._call.config.verify
        if check is False:
            return Verdict(None, "verify is off")
        if candidate == self._fallback:
            return Verdict(None)
        self._note(f"verifying {candidate} for {self._call.op!r}")
        if self._verifier is None:
            matches = None if check is True else check
            fallback = lambda: self._launch(self._fallback)()  # noqa: E731 - a failure to prepare it is the fallback's
            self._verifier = Verifier(fallback, self.guard, self._untimed, self._inputs, matches)
        with self._blaming([candidate]):
            error = self._verifier.check(self._launch(candidate))
        failure = None if error is None else Failure.of(self._rank, error)
        return Verdict(failure, self._verifier.skipped_because, self._verifier.fallback_raised)

    @contextmanager
    def _blaming(self, candidates: Sequence[Candidate]) -> Iterator[None]:
        """Name the tactics in an error that ends the tuning."""
        try:
            yield
        except DeviceLostError as error:
            suspects = [c for c in candidates if self._launches.get(c) in error.suspects] or candidates
            raise DeviceLostError(f"{_names(suspects)} for {self._call.op!r} ended the tuning. {error}") from error
        except Exception as error:
            if not self._lockstep or isinstance(error, InputChangedError | DistributedError):
                raise
            raise DistributedError(
                f"the collective op {self._call.op!r} failed on rank {self._rank} in {_names(candidates)}, "
                f"and its ranks can't be brought back in step: {describe_error(error)}"
            ) from error


def _run(runner: Any, inputs: list[Any], tactic: Any, kwargs: dict[str, Any]) -> Any:
    return runner(list(inputs), tactic=tactic, **kwargs)


def _names(candidates: Sequence[Candidate]) -> str:
    names = list(map(str, dict.fromkeys(candidates)))
    return " or ".join(names[:4]) + (f" or one of {len(names) - 4} others" if len(names) > 4 else "")
