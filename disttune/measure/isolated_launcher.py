"""Launches in the isolated worker. A launch that costs the worker is a failure like any other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from disttune.isolation import CannotIsolateError, Isolated, WorkerLostError
from disttune.log import logger
from disttune.measure.evaluator import Launcher
from disttune.measure.kernel_launcher import Invocation, KernelLauncher, KernelSpec
from disttune.measure.local_launcher import LaunchSpec, LocalLauncher
from disttune.measure.reports import CheckResult, Failure
from disttune.serving.call import Candidate
from disttune.verify.guard import Arguments

Method = Callable[..., Any]  # takes a launcher and a candidate first


class Isolation(NamedTuple):
    timeout_s: float
    on_loss: Callable[[str], None]  # told why, before the first launch without it


class IsolatedLauncher(ABC):
    """What can't be sent to the worker goes to `local`, of which the worker has a twin."""

    def __init__(self, local: Launcher, rank: int, isolated: Isolated) -> None:
        self._local, self._rank, self._isolated = local, rank, isolated
        self._ready: set[Candidate] = set()  # in the present worker
        self.graph = local.graph

    def make_ready(self, candidate: Candidate) -> Failure | None:
        if candidate in self._ready:
            return None
        reply = self._call(_make_ready, candidate, self.graph)
        if isinstance(reply, Failure):
            return reply
        self.graph = reply
        self._ready.add(candidate)
        return None

    def sample(self, batch: Sequence[Candidate], graph: bool) -> list[float | Failure]:
        """One at a time, so that a lost worker has one suspect."""
        self.graph &= graph
        failed: dict[Candidate, Failure] = {}
        results: list[float | Failure] = []
        for candidate in batch:
            result = failed.get(candidate) or self.make_ready(candidate) or self._call(_sample, candidate, self.graph)
            if isinstance(result, Failure):
                failed[candidate] = result
            results.append(result)
        return results

    def close(self) -> None:
        try:
            self._isolated.close()
        finally:
            self._local.close()

    def _call(self, method: Method, candidate: Candidate, *arguments: Any) -> Any:
        try:
            return self._send(method, candidate, *arguments)
        except WorkerLostError as error:
            self._ready.clear()
            return Failure.of(self._rank, error)

    @abstractmethod
    def _send(self, method: Method, candidate: Candidate, *arguments: Any) -> Any: ...


class IsolatedBucketLauncher(IsolatedLauncher):
    """The worker shares the bucket's tensors, so this process's guard must notice its writes."""

    def __init__(self, local: LocalLauncher, spec: LaunchSpec, isolation: Isolation) -> None:
        super().__init__(local, spec.rank, Isolated(isolation.timeout_s, LocalLauncher, spec))
        self._guard, self._on_loss = local.guard, isolation.on_loss
        self._fatal: dict[Candidate, Failure | None] = {}  # references that cost the worker
        self.is_isolating = True

    def run_once(self, candidate: Candidate) -> Failure | None:
        return self._call(LocalLauncher.run_once, candidate)

    def sample(self, batch: Sequence[Candidate], graph: bool) -> list[float | Failure]:
        return super().sample(batch, graph) if self.is_isolating else self._local.sample(batch, graph)

    def compare(self, candidate: Candidate, reference: Candidate, further: Arguments | None = None) -> CheckResult:
        # The reference goes first, so that a candidate isn't blamed for what that does to the worker.
        if self.is_isolating and self._fatal.get(reference) is None:
            failure = self.run_once(reference)
            self._fatal[reference] = failure if self.is_isolating and not self._isolated.is_running else None
        if (failure := self._fatal.get(reference)) is not None:
            return CheckResult(None, f"the fallback failed with {failure}", True, reference)
        reply = self._call(LocalLauncher.compare, candidate, reference, further)
        return CheckResult(reply) if isinstance(reply, Failure) else reply

    def close(self) -> None:
        try:
            self._isolated.close()
            self._guard.notice_writes()
        finally:
            self._local.close()

    def _send(self, method: Method, candidate: Candidate, *arguments: Any) -> Any:
        if self.is_isolating:
            if not self._isolated.is_running:
                # A new worker takes its own snapshot, and the last one may have died halfway through a write.
                self._guard.notice_writes()
                self._guard.restore()
            try:
                return self._isolated.call(method, candidate, *arguments)
            except CannotIsolateError as error:
                self._isolated.close()
                self.is_isolating = False
                self._on_loss(str(error))
        return method(self._local, candidate, *arguments)


class IsolatedKernelLauncher(IsolatedLauncher):
    """The user's functions make each launch's arguments in this process, and those are sent with it."""

    def __init__(self, local: KernelLauncher, spec: KernelSpec, timeout_s: float) -> None:
        super().__init__(local, spec.rank, Isolated(timeout_s, KernelLauncher, spec))
        self._make_invocation = local.make_invocation
        self._unsendable: set[Candidate] = set()
        self._is_kernel_sendable = True

    def _send(self, method: Method, candidate: Candidate, *arguments: Any) -> Any:
        if self._is_kernel_sendable and candidate not in self._unsendable:
            try:
                invocation = self._make_invocation(candidate)
            except Exception as error:
                return Failure.of(self._rank, error)
            self._isolated.refresh()  # `args_fn` may have reset a tensor that the kernel has captured
            try:
                result = self._isolated.call(_with_invocation, invocation, method, candidate, *arguments)
            except CannotIsolateError as error:
                if not self._unsendable:
                    message = "exhaustive_search launches in this process and the timeout is off, because %s"
                    logger.warning(message, error)
                self._unsendable.add(candidate)
                self._is_kernel_sendable = self._isolated.is_running  # then only these arguments aren't
            else:
                self._isolated.copy_back()
                return result
        return self._local.make_ready(candidate) or method(self._local, candidate, *arguments)


def _make_ready(launcher: Launcher, candidate: Candidate, graph: bool) -> Failure | bool:
    if not graph and isinstance(launcher, LocalLauncher):
        launcher.timer.graph = False
    return launcher.make_ready(candidate) or launcher.graph


def _sample(launcher: Launcher, candidate: Candidate, graph: bool) -> float | Failure:
    return launcher.sample([candidate], graph)[0]


def _with_invocation(launcher: KernelLauncher, invocation: Invocation, method: Method, *arguments: Any) -> Any:
    launcher.make_invocation = lambda candidate: invocation
    try:
        return method(launcher, *arguments)
    finally:
        del launcher.make_invocation  # and with it the shared tensors
