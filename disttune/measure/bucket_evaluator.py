"""One rank's work on one bucket: its inputs, its candidates, and where they are launched."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from disttune.cache import decode_tactic, encode_tactic
from disttune.kernels import Launched
from disttune.measure import crashes
from disttune.measure.budget import Deadline
from disttune.measure.check import BucketCheck
from disttune.measure.evaluator import Evaluator
from disttune.measure.isolated_launcher import IsolatedBucketLauncher, Isolation
from disttune.measure.local_launcher import LaunchSpec, LocalLauncher
from disttune.measure.reports import CheckResult, Failure, FirstLaunches
from disttune.measure.variants import Variants, built_inputs
from disttune.serving.call import Call, Candidate
from disttune.serving.relisting import listed_candidates
from disttune.spec import TuningConfig
from disttune.spec.space import Bucket, BucketSpace
from disttune.timing.compiling import Launches, compiling_in_place, first_launches
from disttune.verify.guard import Arguments

_WORTH_SKIPPING = 8  # first launches; a wrong guess costs one compilation while the GPU is held


@dataclass
class History:
    """What a call's earlier buckets have shown."""

    launched: set[Candidate] = field(default_factory=set)
    written: set[tuple[str, int]] = field(default_factory=set)
    listings: set[str] = field(default_factory=set)  # their digests
    depends_on_shape: bool = False  # a first launch was slow again in a later bucket


class BucketEvaluator(Evaluator):
    """Holds the bucket's inputs and scratch until `close`."""

    def __init__(
        self,
        call: Call,
        space: BucketSpace,
        bucket: Bucket,
        rank: int,
        lockstep: bool,
        note: Callable[[str], object],
        isolation: Isolation | None,
        history: History,
    ) -> None:
        profile = space.profile(bucket)
        inputs = built_inputs(call, call.inputs, profile.get_opt_shapes())
        self.tactics: dict[Candidate, Any] = {}
        runners = dict(zip(call.names, call.runners, strict=True))
        config = _launch_config(call.config)
        spec = LaunchSpec(call.op, runners, self.tactics, inputs, call.kwargs, config, call.device, rank, lockstep)
        self.bucket, self._call, self._inputs = bucket, call, inputs
        self._stateless = call.names if call.traits.is_foreign else ()
        self._local = LocalLauncher(spec)
        self._guard = self._local.guard
        try:  # under the guard, as listing may write too
            listing = functools.partial(listed_candidates, call, Arguments(inputs, call.kwargs), profile)
            self.listing = listing()
            self.tactics.update(self.listing.tactics)
            self._guard.notice_writes(repeat=listing)
        except BaseException:
            self._local.close()
            raise
        history.listings.add(self.listing.digest)
        self._isolated = isolation and IsolatedBucketLauncher(self._local, spec, isolation)
        launcher = self._isolated or self._local
        super().__init__(launcher, repr(call.op), note)
        self._run_once = launcher.run_once
        self._check = BucketCheck(spec, self.listing, Variants(call, space, bucket), self._local, launcher)
        self._lockstep, self._history = lockstep, history
        # On CUDA the host's cost stays out of a sample, so a kernel that is loaded needs no untimed launch.
        is_plain = call.device.type == "cuda" and not (lockstep or isolation or config.use_cuda_graph)
        self._may_skip_first_launches = is_plain and not history.depends_on_shape
        self._guard.expect_writes(history.written)
        self._unlaunched: set[Candidate] = set()
        self._exits = contextlib.ExitStack()
        self._exits.enter_context(compiling_in_place())
        self._checks: dict[Candidate, CheckResult] = {}
        self.samples = 0

    def prepare(self, runners: Iterable[str]) -> None:
        self._note(f"preparing the runners of {self._subject}")
        self._local.prepare(runners)

    def admit(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Those that it lists. Points of its spaces are among its `tactics` from now on."""
        listed = [candidate for candidate in candidates if candidate in self.tactics or candidate in self.listing]
        self.tactics.update((c, decode_tactic(c.tactic)) for c in listed if c not in self.tactics)
        return listed

    def as_listed(self, tactic: Any) -> Any:
        """Raises UnusablePick where serving, too, would see that the runner doesn't list `tactic`."""
        return self._call.traits.as_listed(tactic, self._inputs, self._call.kwargs)

    def named_default(self) -> list[Any]:
        return list(map(encode_tactic, self._call.traits.named_default(self._inputs, self._call.kwargs)))

    def run_here(self, candidate: Candidate) -> Failure | None:
        """Run a pick once in this process, which will serve it."""
        self._note(f"in the first launch of {candidate} for {self._subject}")
        return self._local.run_once(candidate)

    def launched_by(self, candidate: Candidate) -> Launched:
        return self._local.launched_by(candidate)

    def launch_again(self, candidate: Candidate) -> None:
        if not self._is_isolating():  # a sample may replay a graph, which shows no launch
            self._local.run_once(candidate, again=True)

    def warm(self, candidates: Sequence[Candidate], limit_s: float) -> FirstLaunches:
        if self._may_skip_first_launches and limit_s == math.inf:
            # The fallback is usually a library, which loads other kernels for other shapes.
            known = [c for c in candidates if c in self._history.launched and not (c in self._warmed or c.is_fallback)]
            if len(known) >= _WORTH_SKIPPING:
                self._unlaunched.update(known)
                self._warmed.update(dict.fromkeys(known))
        return super().warm(candidates, limit_s)

    def get_ready(self) -> None:
        """Do now what would otherwise count towards some candidate's first launch."""
        if not self._is_isolating():
            self._local.guard_captured()

    def try_first_launch(
        self, candidate: Candidate, launches: Launches[Candidate], *, may_defer: bool = True
    ) -> list[Failure | None]:
        """Its result, or nothing if it has to wait for a compilation."""
        if candidate not in self._warmed:
            for failure in launches.attempt(candidate, self._make_ready, may_defer=may_defer):
                self._warmed[candidate] = failure
                self._history.launched.update([] if failure else [candidate])
        return [self._warmed[candidate]] if candidate in self._warmed else []

    def sample(self, batch: Sequence[Candidate], graph: bool) -> list[float | Failure]:
        self.samples += len(batch)
        if unlaunched := [candidate for candidate in dict.fromkeys(batch) if candidate in self._unlaunched]:
            self._note(f"timing {self._subject}")
            self._unlaunched.difference_update(unlaunched)
            if (results := self._local.sample_unlaunched(batch)) is not None:
                return results
            self._history.depends_on_shape = True
            self._launch_first(unlaunched, Deadline(math.inf))
        return super().sample(batch, graph)

    def describe_timer(self) -> dict[str, Any]:
        self._local.timer.graph &= self._launcher.graph  # the worker's may have given graphs up
        return self._local.timer.describe()

    def sample_at(self, batch: Sequence[Candidate], size: int) -> dict[Candidate, float | Failure] | None:
        """For verified candidates, which need no isolation."""
        self._note(f"timing {self._subject}")
        results = self._local.sample_at(batch, size)
        self.samples += len(results or ())
        return results

    def variants_for(self, candidate: Candidate) -> list[str]:
        return self._check.variants_for(candidate)

    def verify(self, candidate: Candidate, variants: Sequence[str] | None = None) -> CheckResult:
        """In lockstep, `variants` are those that all ranks have."""
        # In lockstep every rank has the same history, so this skips a launch on all of them or on none.
        if candidate not in self._checks or self._checks[candidate].fallback_raised:
            self._note(f"verifying {candidate} for {self._subject}")
            if failure := self._run_once(candidate):
                checked = CheckResult(failure)
            else:
                if self._is_isolating():
                    self._guard.notice_writes()  # the worker's
                launched = [c for c, failure in self._warmed.items() if failure is None]
                checked = self._check.result_for(candidate, launched, variants)
            if checked.failure is None and checked.default is None and self._is_isolating():
                self._guard.notice_writes()  # the worker's
                crashes.clear_of_suspicion(candidate)
                checked = checked._replace(failure=self.run_here(candidate))
            has_one_list = checked.has_one_list and len(self._history.listings) == 1
            self._checks[candidate] = checked._replace(has_one_list=has_one_list)
        return self._checks[candidate]

    def mismatch(self, candidate: Candidate) -> Failure | None:
        """The first part of `verify`, on the bucket's own inputs, for a candidate that has been launched."""
        self._note(f"verifying {candidate} for {self._subject}")
        if self._is_isolating():
            self._guard.notice_writes()  # the worker's
        launched = [c for c, failure in self._warmed.items() if failure is None]
        return self._check.result_for(candidate, launched, ()).failure

    def are_interchangeable(self, candidates: Sequence[Candidate]) -> bool:
        """Whether they write the same bits to the arguments, and reach no other memory. They have run here before."""
        return not self._guard.has_addresses and self._local.write_same_bits(candidates)

    def close(self) -> None:
        self._history.written.update(self._guard.written_names)
        with self._exits:
            super().close()

    def _is_isolating(self) -> bool:
        return self._isolated is not None and self._isolated.is_isolating

    def _launch_first(self, candidates: Iterable[Candidate], deadline: Deadline) -> None:
        if self._lockstep:  # every rank must launch the same ones, in the same order
            results = {candidate: self._make_ready(candidate) for candidate in candidates}
        else:
            results = first_launches(candidates, self._make_ready, deadline.passed, lambda c: c.runner, self._stateless)
        self._warmed.update(results)
        self._history.launched.update(candidate for candidate, failure in results.items() if failure is None)


def _launch_config(config: TuningConfig) -> TuningConfig:
    """Without the hooks and the communicator, which a worker has no use for."""
    names = ("use_cold_l2_cache", "use_cuda_graph", "mutates", "scratch", "verify")
    return TuningConfig(**{name: getattr(config, name) for name in names})
