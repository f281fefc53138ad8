"""What all timers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch

from disttune.timing.messages import brief

Launch = Callable[[], object]
Before = Callable[[], None]


class DeviceLostError(RuntimeError):
    """The CUDA context is ruined, so that nothing more can run on it in this process.

    `suspects` holds the launches that may have done it.
    """

    def __init__(self, message: str, suspects: Iterable[Launch] = ()) -> None:
        super().__init__(message)
        self.suspects = tuple(dict.fromkeys(suspects))

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        # Launches hold tensors of the dead context, which can't be sent anywhere.
        return type(self), self.args


class Timer(ABC):
    """Times launches, in µs.

    A launch's exception is returned as its result. In lockstep it is raised, as the other ranks can't be kept in
    step after it. `DeviceLostError` and exceptions from `before` are always raised.
    """

    graph: bool = False
    """Whether samples replay CUDA graphs. It can be switched off, so that ranks agree on one mode, but not on."""

    on_sample: Callable[[Sequence[float | Exception]], None] | None = None
    """Gets a batch's results so far, between its samples, from a timer that takes them one by one."""

    def __init__(self, *, lockstep: bool = False) -> None:
        self.lockstep = lockstep

    @abstractmethod
    def first_launch(self, launch: Launch, before: Before | None = None) -> Exception | None:
        """Run `launch` untimed, and wait for the device, so that its errors aren't blamed on a later one."""

    @abstractmethod
    def sample(self, batch: Sequence[Launch], before: Before | None = None) -> list[float | Exception]:
        """Time each item of `batch`. `before` runs, untimed, ahead of every launch."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return how samples are taken: the timer's `name`, and `cold_l2`."""

    def close(self) -> None:  # noqa: B027 - not every timer holds something
        """Free all graphs and scratch memory."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _failure(self, error: Exception) -> Exception:
        """Turn a launch's exception into its result."""
        if self.lockstep or isinstance(error, DeviceLostError):
            raise error
        # The result outlives the launch, and must not keep the launch's tensors alive.
        error.__cause__ = error.__context__ = None
        return error.with_traceback(None)


def sample_or_raise(timer: Timer, launch: Launch, count: int, before: Before | None = None) -> list[float]:
    samples = []
    for result in timer.sample([launch] * count, before):
        if isinstance(result, Exception):
            raise result
        samples.append(result)
    return samples


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def raise_if_lost(device: torch.device | None, suspects: Iterable[Launch], *, wait: bool = True) -> None:
    """Tell a ruined context from a passing error, which a second call no longer reports.

    Without `wait` it doesn't block, and sees only the damage that is already done.
    """
    if not torch.cuda.is_initialized():
        return
    for is_last in (False, True):
        try:
            if wait:
                torch.cuda.synchronize(device)
            else:
                torch.cuda.current_stream(device).query()
            return
        except RuntimeError as error:
            if is_last:
                raise DeviceLostError(f"The CUDA context is ruined ({brief(error)})", suspects) from error


@contextmanager
def device_loss_first() -> Iterator[None]:
    """Once the context is ruined, any clean-up on the way out may raise too, and would hide the cause."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, DeviceLostError):
            cause = cause.__context__
        if cause is None or cause is error:
            raise
        raise cause from cause.__cause__
