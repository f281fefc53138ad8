"""Holding a stream back while the host queues launches, so that the device never waits inside a timed span."""

import functools
import itertools
from time import perf_counter_ns

import torch

from disttune.timing.delay import delay_kernel
from disttune.timing.kernels import Kernels, load_kernels
from disttune.timing.messages import warn_once

MAX_LIMIT_NS = 50_000_000
MIN_LIMIT_NS = 1_000_000
# A round is cut into many gates: the device works on one while the host fills the next, and the launch queue
# can't fill up behind a closed one.
HOLD_NS = 200_000
MAX_HELD = 64

_RELEASED, _REACHED, _EXPIRED = range(3)


class Signals:
    """The pinned words through which the host and a device's gate kernels talk. Tickets only grow."""

    def __init__(self, kernels: Kernels, stream: int) -> None:
        self._kernels = kernels
        self._memory = torch.zeros(3, dtype=torch.int64, device="cpu", pin_memory=True)
        self._tickets = itertools.count(1)
        self.words = self._memory.numpy().data
        kernels.gate(stream, self._memory.data_ptr(), 0, 0)  # already open; loads the kernel

    def queue_gate(self, stream: int, limit_ns: int) -> int:
        ticket = next(self._tickets)
        self._kernels.gate(stream, self._memory.data_ptr(), ticket, limit_ns)
        return ticket


class SignalledGate:
    """Gates that the host opens once it has queued a few launches behind them.

    A launch that waits for the device sits out the gate's time limit. The limit shrinks each time that happens, so
    that an op whose tactics all synchronise stays cheap to tune.
    """

    def __init__(self, signals: Signals, *, lockstep: bool) -> None:
        self._signals = signals
        self._lockstep = lockstep
        self._limit_ns = MAX_LIMIT_NS
        self._slowest_ns = 0
        self._closed_at_ns = self._held_at_ns = 0
        self._held = 0
        self.ticket = 0

    @property
    def reached(self) -> int:
        """The last gate that the device came to. Still readable when the context is ruined."""
        return self._signals.words[_REACHED]

    def hold(self, stream: torch.cuda.Stream) -> None:
        """See to it that what is queued next stands behind a closed gate."""
        if self._held and self._is_spent():
            self.release()
        if not self._held:
            self.ticket = self._signals.queue_gate(stream.cuda_stream, self._limit_ns)
            self._closed_at_ns = perf_counter_ns()
        self._held += 1
        self._held_at_ns = perf_counter_ns()

    def queued(self) -> None:
        """Note that the launch for which `hold` was called has returned."""
        if not self._has_expired():
            self._slowest_ns = max(self._slowest_ns, perf_counter_ns() - self._held_at_ns)
        if self._is_spent():
            self.release()

    def release(self) -> None:
        """Open the gate, if one is closed."""
        if not self._held:
            return
        self._held = 0
        words = self._signals.words
        words[_RELEASED] = max(words[_RELEASED], self.ticket)  # a nested timer may have gone further
        if self._has_expired():
            self._shorten_limit()

    def _has_expired(self) -> bool:
        return self._signals.words[_EXPIRED] >= self.ticket

    def _is_spent(self) -> bool:
        # The first collective after a gate also waits for the slowest rank's host, so lockstep wants few gates.
        hold_ns = self._limit_ns // 4 if self._lockstep else HOLD_NS
        return self._held >= MAX_HELD or perf_counter_ns() - self._closed_at_ns > hold_ns or self._has_expired()

    def _shorten_limit(self) -> None:
        if self._limit_ns < MAX_LIMIT_NS:  # once may be the scheduler's doing
            warn_once("A timed launch waits for the device or is very slow to queue, so its samples include host time.")
        needed_ns = MIN_LIMIT_NS + 2 * self._slowest_ns
        self._limit_ns = min(max(self._limit_ns // 4, needed_ns), MAX_LIMIT_NS - 1)


class FixedGate:
    """Without NVRTC: a delay ahead of each launch, twice as long as the slowest took to queue."""

    MIN_US, MAX_US = 200, 5_000
    ticket = reached = 0

    def __init__(self) -> None:
        self._delay_us: float = self.MIN_US
        self._held_at_ns = 0

    def hold(self, stream: torch.cuda.Stream) -> None:
        delay_kernel(self._delay_us, stream)
        self._held_at_ns = perf_counter_ns()

    def queued(self) -> None:
        host_us = (perf_counter_ns() - self._held_at_ns) / 1e3
        self._delay_us = min(max(self._delay_us, 2 * host_us), self.MAX_US)

    def release(self) -> None:
        """Nothing to do: a delay ends by itself."""


Gate = SignalledGate | FixedGate


def make_gate(device: torch.device, *, lockstep: bool) -> Gate:
    kernels = load_kernels(device.index)
    return SignalledGate(_signals(kernels, device), lockstep=lockstep) if kernels else FixedGate()


@functools.cache
def _signals(kernels: Kernels, device: torch.device) -> Signals:
    # Kept for good: a gate kernel may still be reading them when its timer is closed.
    return Signals(kernels, torch.cuda.current_stream(device).cuda_stream)
