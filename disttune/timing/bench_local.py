"""How `bench` measures in one process: for as long as a budget lasts."""

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Any

import torch

from disttune.timing.base import Launch, Timer, current_device, sample_or_raise
from disttune.timing.events import EventTimer
from disttune.timing.flush import BENCH_FLUSH_BYTES, L2Flush
from disttune.timing.graphs import Graphs
from disttune.timing.host import HostTimer
from disttune.timing.locks import gpu_lock
from disttune.timing.messages import brief
from disttune.timing.proton import ProtonProfile

TIMERS = ("proton", "event", "cudagraph_proton", "host")
DEFAULT_BUDGETS_MS = {"warmup": 25, "repeat": 100, "cudagraph_rep": 20}
_MAX_BATCH = 256


class LocalBench:
    """Measures one implementation at a time, with one of `TIMERS`."""

    def __init__(self, timer: str | None, budgets_ms: dict[str, float]) -> None:
        if timer is None:
            timer = "proton" if torch.cuda.is_available() else "host"
        if timer == "kineto":
            raise ValueError("timer='kineto' needs distributed, which may be a group of one")
        if timer not in TIMERS:
            raise ValueError(f"Unknown timer {timer!r}; choose from {', '.join(map(repr, TIMERS))}")
        if timer != "host" and not torch.cuda.is_available():
            raise RuntimeError(
                f"timer={timer!r} can't start without a CUDA device. Use timer='host' here, or timer='event' on a GPU."
            )
        self.timer = timer
        self._profile = ProtonProfile(timer) if timer.endswith("proton") else None
        self._budgets_ms = DEFAULT_BUDGETS_MS | budgets_ms
        self._timed_budget = "cudagraph_rep" if timer == "cudagraph_proton" else "repeat"

    def agree_on_failures(self, failed: list[bool]) -> list[bool]:
        return failed

    def measure(self, name: str, launch: Launch) -> float:
        if self._profile is not None:
            return self._profile_mean(self._profile, launch)
        if self.timer == "host":
            return self._sample_median(HostTimer(), launch, nullcontext())
        device = current_device()
        with EventTimer(device, cold_l2=True, graph=False, flush_bytes=BENCH_FLUSH_BYTES) as timer:
            return self._sample_median(timer, launch, gpu_lock(device))

    def protocol(self) -> dict[str, Any]:
        in_force = ("warmup", self._timed_budget)
        return {
            **{name: value if name in in_force else None for name, value in self._budgets_ms.items()},
            "budget_unit": "ms",
            "l2_flush_bytes": 0 if self.timer == "host" else BENCH_FLUSH_BYTES,
            "sample_aggregate": "median" if self._profile is None else "mean",
        }

    def _sample_median(self, timer: Timer, launch: Launch, lock: AbstractContextManager[None]) -> float:
        samples: list[float] = []

        def run_batch(count: int) -> None:
            samples.extend(sample_or_raise(timer, launch, count))

        if (error := timer.first_launch(launch)) is not None:
            raise error
        with lock:  # taken here, so that waiting for it doesn't use up the budgets
            _run_for(self._budgets_ms["warmup"], run_batch)
            samples.clear()
            _run_for(self._budgets_ms["repeat"], run_batch)
        return statistics.median(samples)

    def _profile_mean(self, profile: ProtonProfile, launch: Launch) -> float:
        device = current_device()
        stream = torch.cuda.current_stream(device)
        flush = L2Flush(device, BENCH_FLUSH_BYTES)
        graphs = Graphs(device)

        def run_batch(count: int, untimed: Callable[[], AbstractContextManager[object]] = profile.untimed) -> None:
            run = graphs[launch].replay if graphs else launch
            for _ in range(count):
                with untimed():
                    flush(stream)
                run()
            torch.cuda.synchronize(device)

        launch()
        torch.cuda.synchronize(device)
        try:
            with gpu_lock(device):
                _run_for(self._budgets_ms["warmup"], lambda count: run_batch(count, nullcontext))
                with profile.recording():
                    if self.timer == "cudagraph_proton":
                        with profile.untimed():  # Proton follows only graphs that it saw being made
                            _capture(graphs, launch)
                    launches = _run_for(self._budgets_ms[self._timed_budget], run_batch)
        finally:
            graphs.free()
        return profile.total_us / launches


def _capture(graphs: Graphs, launch: Launch) -> None:
    try:
        graphs.capture(launch)
    except Exception as error:
        raise RuntimeError(
            f"timer='cudagraph_proton' can't capture the launch in a CUDA graph ({brief(error)}). Try timer='event'."
        ) from error


def _run_for(budget_ms: float, run_batch: Callable[[int], None]) -> int:
    """Run growing batches, at least one, until the budget is spent. Return how many launches that made."""
    start = perf_counter()
    total, count = 0, 1
    while count > 0:
        run_batch(count)
        total += count
        spent_ms = max((perf_counter() - start) * 1e3, 1e-6)
        affordable = round((budget_ms - spent_ms) * total / spent_ms)
        count = min(affordable, 4 * total, _MAX_BATCH)
    return total
