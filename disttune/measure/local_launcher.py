"""The launches of one bucket, in this process."""

import functools
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from disttune.cache import decode_tactic
from disttune.comm import DistributedError
from disttune.isolation import watched
from disttune.kernels import Launched, unrecorded
from disttune.log import describe_error
from disttune.measure import crashes, progress
from disttune.measure.reports import CheckResult, Failure, name_any_of
from disttune.serving.call import Candidate
from disttune.spec import FALLBACK, TunableRunner, TuningConfig
from disttune.spec.runner import wants_preparation
from disttune.spec.traits import Traits, traits_of
from disttune.timing import DeviceLostError, Launch, Timer, make_timer
from disttune.timing.base import device_loss_first
from disttune.timing.locks import gpu_lock
from disttune.verify.captured import guard_captured
from disttune.verify.guard import Arguments, InputGuard
from disttune.verify.randomness import RandomState
from disttune.verify.state import CannotRestoreError
from disttune.verify.verifier import CannotCheck, Rules, VerificationError, Verifier

_STALL_S = 0.005


class LaunchSpec(NamedTuple):
    """All that it takes to launch a bucket's candidates, here or in a worker."""

    op: str
    runners: dict[str, TunableRunner]  # by name, in the caller's order
    tactics: dict[Candidate, Any]
    inputs: list[Any]
    kwargs: dict[str, Any]
    config: TuningConfig  # only how to time, protect and verify
    device: torch.device
    rank: int
    lockstep: bool

    @property
    def fallback(self) -> Candidate:
        return Candidate.of(next(iter(self.runners)), FALLBACK)

    @property
    def traits(self) -> Traits:
        return traits_of(next(iter(self.runners.values())))

    def tactic_of(self, candidate: Candidate) -> Any:
        return self.tactics[candidate] if candidate in self.tactics else decode_tactic(candidate.tactic)

    def family_of(self, candidate: Candidate) -> Hashable:
        return self.traits.family_of(self.tactic_of(candidate)) if self.traits.is_foreign else candidate

    def guard(self, arguments: Arguments, outer: InputGuard | None = None) -> InputGuard:
        declares_all, addresses = self.traits.is_ready_made, self.traits.integers()
        return InputGuard(self.config, arguments, declares_all=declares_all, addresses=addresses, outer=outer)

    def rules(self, *, is_further: bool) -> Rules:
        traits, matches = self.traits, self.config.verify if callable(self.config.verify) else None
        by_id = (frozenset(map(id, tensors)) for tensors in (traits.overwritable(), traits.outputs()))
        return Rules(matches, traits.is_foreign, traits.is_ready_made, traits.returns_to_program, is_further, *by_id)


class LocalLauncher:
    def __init__(self, spec: LaunchSpec) -> None:
        self._spec = spec
        config, device, lockstep = spec.config, spec.device, spec.lockstep
        self._arguments = Arguments(spec.inputs, spec.kwargs)
        self.guard = spec.guard(self._arguments)
        self._randomness = RandomState(device)
        cold_l2, graph = config.use_cold_l2_cache, config.use_cuda_graph
        rehearse, flush = spec.traits.is_repeatable, spec.traits.host_flush(spec.inputs)
        if spec.traits.waits_for_device:
            device = torch.device("cpu")
        self.timer = watched(
            make_timer(device, cold_l2=cold_l2, graph=graph, lockstep=lockstep, rehearse=rehearse, host_flush=flush)
        )
        if not lockstep:  # where the other ranks would time this one's drawing
            self.timer.on_sample = progress.listener.sampled
        self._untimed = watched(make_timer(device, cold_l2=False, graph=False, lockstep=lockstep))
        self._launches: dict[Candidate, Launch] = {}
        self._cut_launches: dict[tuple[Candidate, int], Launch | None] = {}
        self._prepared: set[str] = set()
        self._has_started = False
        self._has_run: set[Candidate] = set()
        self._kernels: dict[Candidate, Launched] = {}
        self._verifier: tuple[Candidate, Verifier] | None = None  # with its reference

    @property
    def graph(self) -> bool:
        return self.timer.graph

    def prepare(self, names: Iterable[str]) -> None:
        for name in names:
            runner = self._spec.runners.get(name)
            if runner is None or name in self._prepared:
                continue
            if wants_preparation(runner):
                try:
                    self._prepare_with(runner, FALLBACK)
                except Exception:
                    # A runner that doesn't list the fallback need not have one.
                    listed = {c: tactic for c, tactic in self._spec.tactics.items() if c.runner == name}
                    if self._spec.lockstep or not listed or any(candidate.is_fallback for candidate in listed):
                        raise
                    self._prepare_with(runner, next(iter(listed.values())))
            self._prepared.add(name)

    def run_once(self, candidate: Candidate, *, again: bool = False) -> Failure | None:
        return self._obstacle() or (
            None if candidate in self._has_run and not again else self._first_launch(candidate, self._untimed)
        )

    def make_ready(self, candidate: Candidate) -> Failure | None:
        """What comes before a candidate's first sample."""
        # Capturing a graph launches again, and by then the guard must know what the tactic writes.
        failure = self.run_once(candidate)
        wants_graph = self._spec.config.use_cuda_graph and self._spec.device.type == "cuda"
        if failure is None and wants_graph and (self._spec.lockstep or self.timer.graph):
            return self._first_launch(candidate, self.timer)
        return failure

    def sample(self, batch: Sequence[Candidate], graph: bool) -> list[float | Failure]:
        if not graph:
            self.timer.graph = False
        if failure := self._obstacle():
            return [failure] * len(batch)
        with self._blaming(batch):
            results = self.timer.sample([self._launch(candidate) for candidate in batch], self._before())
        return [self._failure(result) if isinstance(result, Exception) else result for result in results]

    def sample_at(self, batch: Sequence[Candidate], size: int) -> dict[Candidate, float | Failure] | None:
        """One sample of each, on inputs that are cut to `size`. None unless their runners ask for that."""
        launches = [launch for candidate in batch if (launch := self._launch_at(candidate, size)) is not None]
        if len(launches) < len(batch):
            return None
        with self._blaming(batch):
            results = zip(batch, self.timer.sample(launches, self._before()), strict=True)
        return {c: self._failure(result) if isinstance(result, Exception) else result for c, result in results}

    def sample_unlaunched(self, batch: Sequence[Candidate]) -> list[float | Failure] | None:
        """A round that is also its candidates' first launch. None if one of them still had work to do for that."""
        stalled = False

        def watching(launch: Launch) -> None:
            nonlocal stalled
            if not stalled:
                started = time.perf_counter()
                launch()
                stalled = time.perf_counter() - started > _STALL_S

        with self._blaming(batch):
            launches = [functools.partial(watching, self._launch(candidate)) for candidate in batch]
            try:
                results = self.timer.sample(launches, self._before())
            except DeviceLostError as error:
                error.suspects = tuple(launch.args[0] for launch in launches if launch in error.suspects)
                raise
            self.guard.notice_writes()
        if stalled:
            return None
        self._has_run.update(c for c, result in zip(batch, results, strict=True) if not isinstance(result, Exception))
        return [self._failure(result) if isinstance(result, Exception) else result for result in results]

    def compare(self, candidate: Candidate, reference: Candidate, further: Arguments | None = None) -> CheckResult:
        """Run `candidate` beside `reference`, on the bucket's arguments or on `further` ones."""
        with self._blaming([candidate]), self._clear_of_timing():
            try:
                error = self._check(candidate, reference, further)
            except (torch.OutOfMemoryError, CannotRestoreError, RecursionError) as cause:
                if self._spec.lockstep:
                    raise
                self._verifier, error = None, _cannot_check(cause)
        # The candidate has run before, so it is the check's copies that don't fit.
        if isinstance(error, torch.OutOfMemoryError):
            self._verifier, error = None, _cannot_check(error)
        if isinstance(error, CannotCheck):
            return CheckResult(None, str(error), error.default_raised, reference, error.may_pass)
        coverage = error.coverage if isinstance(error, VerificationError) else 0
        return CheckResult(None if error is None else self._failure(error), coverage=coverage)

    def write_same_bits(self, candidates: Sequence[Candidate]) -> bool:
        guard, first = self.guard, None
        for candidate in candidates:
            with self._blaming([candidate]), self._clear_of_timing():
                if self._untimed.first_launch(self._launch(candidate), guard.restore) is not None:
                    return False
                guard.notice_writes(large_too=True)
                first = {item: item.read() for item in guard.written} if first is None else first
                if any(item not in first or item.has_changed_since(first[item]) for item in guard.written):
                    return False
        return guard.obstacle is None

    def launched_by(self, candidate: Candidate) -> Launched:
        """The Triton kernels of its first launch and of its checks, which are also made at the bucket's other sizes."""
        if candidate not in self._kernels and not self._spec.lockstep and self._obstacle() is None:
            self._first_launch(candidate, self._untimed)
        return self._kernels.get(candidate, {})

    def close(self) -> None:
        try:
            self.guard.release()
            self._randomness.restore()
        finally:
            self.timer.close()
            self._untimed.close()
            # Cycles would otherwise keep the tensors until the next garbage collection.
            self._launches.clear()
            self._cut_launches.clear()
            self._spec.inputs.clear()
            self._verifier = None

    def _clear_of_timing(self) -> AbstractContextManager[None]:
        """Another rank may be timing on the same GPU."""
        device = self._spec.device
        return gpu_lock(device).shared() if device.type == "cuda" and not self._spec.lockstep else nullcontext()

    def _prepare_with(self, runner: TunableRunner, tactic: Any) -> None:
        kwargs = {**self._spec.kwargs, "do_preparation": True}
        prepare = functools.partial(_run, runner, self._spec.inputs, tactic, kwargs)
        self.guard.restore()
        try:
            prepare()
            self._randomness.attribute(None if self._spec.lockstep else prepare)
        finally:
            self.guard.notice_writes()

    def _check(self, candidate: Candidate, reference: Candidate, further: Arguments | None) -> Exception | None:
        def verifier(arguments: Arguments, guard: InputGuard) -> Verifier:
            default, rules = functools.partial(self._run_on, reference), self._spec.rules(is_further=bool(further))
            return Verifier(default, arguments, guard, self._untimed, self._randomness, rules)

        run = functools.partial(self._run_on, candidate)
        if further is None:
            self.guard.notice_others()
            self.guard.notice_writes(large_too=True)  # a loser's
            if self._verifier is None or self._verifier[0] != reference:
                self._verifier = reference, verifier(self._arguments, self.guard)
            return self._verifier[1].check(run, self._spec.family_of(candidate))
        self.guard.restore()
        guard = self._spec.guard(further, self.guard)
        try:
            return verifier(further, guard).check(run)
        finally:
            guard.release()

    def _run_on(self, candidate: Candidate, arguments: Arguments, others: Mapping[int, Any]) -> Any:
        with unrecorded(self._kernels.setdefault(candidate, {})):
            if arguments is self._arguments:
                return self._launch(candidate)()
            runner = self._spec.traits.with_arguments(others) or self._spec.runners[candidate.runner]
            return self._bound(runner, candidate, arguments)()

    def _launch(self, candidate: Candidate) -> Launch:
        if candidate not in self._launches:
            if candidate.runner not in self._spec.runners:
                raise LookupError(f"this rank's call has no runner {candidate.runner}")
            self.prepare([candidate.runner])
            self._launches[candidate] = self._bound(self._spec.runners[candidate.runner], candidate, self._arguments)
        return self._launches[candidate]

    def _bound(self, runner: TunableRunner, candidate: Candidate, arguments: Arguments) -> Launch:
        tactic = self._spec.tactic_of(candidate)
        served = self._spec.traits.as_served(arguments.inputs, tactic)
        return served or functools.partial(_run, runner, arguments.inputs, tactic, arguments.kwargs)

    def _launch_at(self, candidate: Candidate, size: int) -> Launch | None:
        """Kept, since the timer rehearses only a launch that it has seen."""
        if (candidate, size) not in self._cut_launches:
            spec = self._spec
            try:
                launch = spec.traits.at_size(spec.inputs, spec.tactics[candidate], size)
            except torch.OutOfMemoryError:  # cutting may copy, and the check isn't worth the user's call
                launch = None
            if launch is not None and spec.device.type == "cuda":
                # cuBLAS may load a kernel, which can't be done behind a gate. An error shows again in the sample.
                with self._blaming([candidate]):
                    self._untimed.first_launch(launch, self._before())
            self._cut_launches[candidate, size] = launch
        return self._cut_launches[candidate, size]

    def _obstacle(self) -> Failure | None:
        """In lockstep a rank can't stop by itself."""
        return None if self.guard.obstacle is None or self._spec.lockstep else self._failure(self.guard.obstacle)

    def _before(self) -> Callable[[], None] | None:
        return self.guard.restore if self.guard.has_writes else None

    def _failure(self, error: Exception) -> Failure:
        return Failure.of(self._spec.rank, error)

    def guard_captured(self) -> None:
        """Done once, before the first launch at the latest."""
        is_first, self._has_started = not self._has_started, True
        if is_first and (variables := self._spec.traits.variables()) is not None:
            launch = functools.partial(self._first_launch, self._spec.fallback, self._untimed)
            guard_captured(self.guard, variables, launch, always=self._spec.lockstep)

    def _first_launch(self, candidate: Candidate, timer: Timer) -> Failure | None:
        self.guard_captured()
        if objection := crashes.objection_to(candidate):
            return self._failure(objection)
        with self._blaming([candidate]):
            try:
                launch = self._launch(candidate)
            except Exception as cause:
                if self._spec.lockstep:
                    raise
                return self._failure(cause)
            self.guard.notice_others()
            if failure := self._obstacle():
                return failure
            try:
                with unrecorded(self._kernels.setdefault(candidate, {})):
                    error = timer.first_launch(launch, self._before())
            except Exception:
                raise
            except BaseException:  # abandoned for a compilation, perhaps after a write or a kernel's hook
                self.guard.notice_writes()
                raise
            again = functools.partial(self._untimed.first_launch, launch, self.guard.restore)
            repeat = None if self._spec.lockstep else again
            self.guard.notice_writes(repeat=repeat)
            self._randomness.attribute(repeat)
        if error is not None:
            return self._failure(error)
        self._has_run.add(candidate)
        return None

    @contextmanager
    def _blaming(self, candidates: Sequence[Candidate]) -> Iterator[None]:
        """Name the tactics in an error that ends the tuning."""
        op = self._spec.op
        try:
            with crashes.launching(candidates), device_loss_first():
                yield
        except DeviceLostError as error:
            suspects = [c for c in candidates if self._launches.get(c) in error.suspects] or candidates
            raise DeviceLostError(
                f"tuning {op!r} stopped in {name_any_of(suspects)}. {error}. To survive such a tactic, tune with "
                f"--isolate SECONDS, or set timeout_s in the TuningConfig"
            ) from error
        except Exception as error:
            if not self._spec.lockstep or isinstance(error, DistributedError):
                raise
            raise DistributedError(
                f"the collective op {op!r} failed on rank {self._spec.rank} in {name_any_of(candidates)}, "
                f"and its ranks can't be brought back in step: {describe_error(error)}"
            ) from error


def _cannot_check(error: Exception) -> CannotCheck:
    if isinstance(error, torch.OutOfMemoryError):
        return CannotCheck("there wasn't enough memory for the check", may_pass=True)
    return CannotCheck(f"the check raised {describe_error(error)}", may_pass=True)


def _run(runner: TunableRunner, inputs: list[Any], tactic: Any, kwargs: dict[str, Any]) -> Any:
    return runner(list(inputs), tactic=tactic, **kwargs)
