"""The launches of `exhaustive_search`: a Triton kernel or a plain callable, with fresh arguments each time."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

import torch

from disttune.isolation import watched
from disttune.measure.reports import Failure, name_any_of
from disttune.serving.call import Candidate
from disttune.spec.memory import tensors_held_by
from disttune.timing import DeviceLostError, Launch, Timer, make_timer


class KernelSpec(NamedTuple):
    kernel: Any
    has_grid: bool
    on_stream: bool
    flush_l2: bool
    rank: int


class Invocation(NamedTuple):
    """One launch."""

    config: Any  # only for a function that makes the kernel
    grid: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class KernelLauncher:
    """Each invocation is made just ahead of its launch, outside the timed span."""

    graph = False
    make_invocation: Callable[
        [Candidate], Invocation
    ]  # set afterwards, since the user's functions stay in their process

    def __init__(self, spec: KernelSpec) -> None:
        self._spec = spec
        self._kernels: dict[Candidate, Any] = {}
        self._ready: set[Candidate] = set()
        self._timer: Timer | None = None

    def make_ready(self, candidate: Candidate) -> Failure | None:
        if candidate in self._ready:
            return None
        try:
            launch = self._bind(candidate, invocation := self.make_invocation(candidate))
        except Exception as error:
            return Failure.of(self._spec.rank, error)
        if self._timer is None:
            self._timer = watched(make_timer(self._device_for(invocation), cold_l2=self._spec.flush_l2, graph=False))
        with _blaming([candidate]):
            if (failure := self._timer.first_launch(launch)) is not None:
                return Failure.of(self._spec.rank, failure)
        self._ready.add(candidate)
        return None

    def sample(self, batch: Sequence[Candidate], graph: bool) -> list[float | Failure]:
        assert self._timer is not None
        upcoming = iter(batch)
        # Only the next launch's arguments exist at any time. They are let go outside the timed span too.
        ready: list[Launch] = []

        def before() -> None:
            ready.clear()
            try:
                ready.append(self._bind(candidate := next(upcoming), self.make_invocation(candidate)))
            except Exception as error:
                ready.append(functools.partial(_raise, error))

        with _blaming(batch):
            results = self._timer.sample([_NextLaunch(candidate, ready) for candidate in batch], before)
        ready.clear()
        return [Failure.of(self._spec.rank, result) if isinstance(result, Exception) else result for result in results]

    def close(self) -> None:
        if self._timer is not None:
            self._timer.close()

    def _bind(self, candidate: Candidate, invocation: Invocation) -> Launch:
        kernel = self._spec.kernel
        if not self._spec.has_grid:
            return functools.partial(kernel, *invocation.arguments)
        if candidate not in self._kernels:
            self._kernels[candidate] = kernel if is_triton_kernel(kernel) else kernel(invocation.config)
        return functools.partial(self._kernels[candidate][invocation.grid], *invocation.arguments, **invocation.options)

    def _device_for(self, invocation: Invocation) -> torch.device:
        devices = [tensor.device for tensor in tensors_held_by(invocation.arguments)]
        if not devices and (self._spec.has_grid or self._spec.on_stream) and torch.cuda.is_available():
            return torch.device("cuda")
        return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


class _NextLaunch:
    """Runs what is ready, and says which candidate that was if it gets the blame."""

    def __init__(self, candidate: Candidate, ready: list[Launch]) -> None:
        self.candidate, self._ready = candidate, ready

    def __call__(self) -> None:
        self._ready[0]()


@contextlib.contextmanager
def _blaming(candidates: Sequence[Candidate]) -> Iterator[None]:
    try:
        yield
    except DeviceLostError as error:
        suspects = [launch.candidate for launch in error.suspects if isinstance(launch, _NextLaunch)] or candidates
        advice = "To survive such a config, set single_run_timeout_sec"
        raise DeviceLostError(f"the search stopped in {name_any_of(suspects)}. {error}. {advice}") from error


def _raise(error: Exception) -> None:
    raise error


def is_triton_kernel(kernel: Any) -> bool:
    return hasattr(type(kernel), "__getitem__") and not isinstance(kernel, Sized)
