"""The host clock as a timer."""

from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any

import torch

from disttune.collector import gc_paused
from disttune.timing.base import Before, Launch, Timer, raise_if_lost

# Below this, one launch is mostly clock jitter and cold caches, so a sample is the mean of a loop.
SHORT_NS = 100_000
LOOP_NS = 200_000
MAX_LOOP = 200


class HostTimer(Timer):
    """Wall time of a launch, including the CUDA work that it queued, if any."""

    def __init__(self, *, lockstep: bool = False, flush: Callable[[], object] | None = None) -> None:
        super().__init__(lockstep=lockstep)
        self._flush = flush

    def first_launch(self, launch: Launch, before: Before | None = None) -> Exception | None:
        result = self._measure(launch, before, may_loop=False)
        return result if isinstance(result, Exception) else None

    def sample(self, batch: Sequence[Launch], before: Before | None = None) -> list[float | Exception]:
        may_loop = before is None and self._flush is None and not self.lockstep
        results = []
        with gc_paused():
            for launch in batch:
                results.append(self._measure(launch, before, may_loop=may_loop))
                if self.on_sample is not None:
                    self.on_sample(results)
        return results

    def describe(self) -> dict[str, Any]:
        return {"name": "host", "cold_l2": self._flush is not None}

    def close(self) -> None:
        self._flush = None

    def _measure(self, launch: Launch, before: Before | None, *, may_loop: bool) -> float | Exception:
        if before is not None:
            before()
        if self._flush is not None:
            self._flush()
        raise_if_lost(None, ())  # also drains earlier CUDA work, which isn't this launch's to pay for
        try:
            count = 1
            elapsed_ns = _run(launch, count)
            if may_loop and elapsed_ns < SHORT_NS:
                count = min(LOOP_NS // max(elapsed_ns, 1), MAX_LOOP)
                elapsed_ns = _run(launch, count)
        except Exception as error:
            raise_if_lost(None, [launch], wait=not self.lockstep)
            return self._failure(error)
        return elapsed_ns / count / 1e3


def _run(launch: Launch, count: int) -> int:
    start = perf_counter_ns()
    for _ in range(count):
        launch()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return perf_counter_ns() - start
