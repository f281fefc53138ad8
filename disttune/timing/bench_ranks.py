"""How `bench` measures across ranks: a fixed protocol, so that all make the same calls."""

import math
import statistics
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from disttune.collector import gc_paused
from disttune.timing.base import Launch, sample_or_raise
from disttune.timing.delay import StreamLike, as_torch_stream
from disttune.timing.flush import BENCH_FLUSH_BYTES, L2Flush
from disttune.timing.host import HostTimer
from disttune.timing.kineto import KinetoProfile

WARMUPS = 5
SAMPLES = 30

_SPAN_DEFINITIONS = {
    "kineto": "from the earliest start to the latest end of the launch's GPU activity, on all streams",
    "host": "from the call of the launch to its return, on the host's clock",
}


@dataclass(frozen=True)
class DistributedBenchContext:
    """The ranks of a distributed `bench`, for callers who have no `Communicator`.

    Args:
        rank: This process's rank.
        world_size: The number of ranks.
        barrier: Returns once all ranks have called it.
        max_reduce: Gets one sample's µs, and returns its maximum over the ranks.
        stream: The CUDA stream to launch on, or None on the CPU.

    >>> alone = disttune.DistributedBenchContext(0, 1, barrier=lambda: None, max_reduce=lambda us: us, stream=None)
    >>> result = disttune.bench({"ones": lambda: torch.ones(64)}, distributed=alone, cooldown_s=0)
    >>> result["benchmark_protocol"]["world_size"]
    1
    """

    rank: int
    world_size: int
    barrier: Callable[[], object]
    max_reduce: Callable[[float], float]
    stream: StreamLike | None

    def __post_init__(self) -> None:
        if not is_int(self.world_size) or self.world_size < 1:
            raise ValueError(f"world_size must be a positive int, got {self.world_size!r}")
        if not is_int(self.rank) or not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank must be an int from 0 to {self.world_size - 1}, got {self.rank!r}")
        for name in ("barrier", "max_reduce"):
            if not callable(getattr(self, name)):
                raise TypeError(f"{name} must be callable, got {getattr(self, name)!r}")
        if self.stream is not None and not (isinstance(self.stream, StreamLike) and callable(self.stream.synchronize)):
            raise TypeError(f"stream must be None or have cuda_stream and synchronize(), got {self.stream!r}")


@runtime_checkable
class Ranks(Protocol):
    """The part of a `Communicator` that `bench` needs."""

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def barrier(self) -> object: ...

    def allreduce_max(self, array: Any, /) -> Any: ...


class RankBench:
    """Measures one implementation at a time, on all ranks at once."""

    def __init__(
        self, ranks: DistributedBenchContext | Ranks, timer: str | None, prepare: Mapping[str, Launch]
    ) -> None:
        if isinstance(ranks, DistributedBenchContext):
            stream = ranks.stream
        elif isinstance(ranks, Ranks):
            stream = torch.cuda.current_stream() if torch.cuda.is_available() else None
        else:
            raise TypeError(f"distributed must be a Communicator or a DistributedBenchContext, got {ranks!r}")
        self.timer = "host" if stream is None else "kineto"
        if timer not in (None, self.timer):
            where = "on the CPU" if stream is None else "on CUDA"
            raise ValueError(f"With distributed {where}, timer must be {self.timer!r}, got {timer!r}")
        if stream is not None and not torch.cuda.is_available():
            raise RuntimeError(
                "timer='kineto' can't start without a CUDA device. Pass stream=None here, or try timer='event', "
                "without distributed, on a GPU."
            )
        self._ranks = ranks
        self._stream = None if stream is None else as_torch_stream(stream)
        self._prepare = prepare
        self._stream_counts: dict[str, list[dict[str, int]]] = {}

    def agree_on_failures(self, failed: list[bool]) -> list[bool]:
        """Spread the failure of a reference's builder, so that no rank waits for another to run it."""
        if isinstance(self._ranks, DistributedBenchContext) or not failed:
            return failed  # max_reduce is for samples only
        return [bool(flag) for flag in self._ranks.allreduce_max(np.array(failed, dtype=np.float64))]

    def measure(self, name: str, launch: Launch) -> float:
        prepare = self._prepare.get(name, lambda: None)
        if self._stream is None:
            samples, stream_counts = self._sample_host(launch, prepare), [0]
        else:
            samples, stream_counts = self._sample_kineto(launch, prepare, self._stream)
        self._stream_counts.setdefault(name, []).append({"min": min(stream_counts), "max": max(stream_counts)})
        maxima = self._maxima(samples)
        if math.inf in maxima:  # checked after the exchange, so that all ranks raise
            raise RuntimeError(
                f"timer='kineto' saw no GPU activity in a sample of {name!r} on some rank: it launched none, or "
                "another profiler is attached. Try timer='event', without distributed."
            )
        return statistics.median(maxima)

    def protocol(self) -> dict[str, Any]:
        return {
            "warmup": WARMUPS,
            "repeat": SAMPLES,
            "cudagraph_rep": None,
            "budget_unit": "launches",
            "l2_flush_bytes": 0 if self._stream is None else BENCH_FLUSH_BYTES,
            "sample_aggregate": "median",
            "world_size": self._ranks.world_size,
            "rank_aggregate": "sample_wise_max",
            "timing_scope": "one launch, without the flush, barrier and prepare ahead of it",
            "span_definition": _SPAN_DEFINITIONS[self.timer],
            "rank_local_scope_stream_counts": self._stream_counts,
        }

    def _maxima(self, samples: list[float]) -> list[float]:
        if isinstance(self._ranks, DistributedBenchContext):
            return [float(self._ranks.max_reduce(sample)) for sample in samples]
        return [float(sample) for sample in self._ranks.allreduce_max(np.array(samples))]

    def _sample_host(self, launch: Launch, prepare: Launch) -> list[float]:
        def before() -> None:
            self._ranks.barrier()
            prepare()

        return sample_or_raise(HostTimer(lockstep=True), launch, WARMUPS + SAMPLES, before)[WARMUPS:]

    def _sample_kineto(
        self, launch: Launch, prepare: Launch, stream: torch.cuda.Stream
    ) -> tuple[list[float], list[int]]:
        profile = KinetoProfile()
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            flush = L2Flush(stream.device, BENCH_FLUSH_BYTES)
            # The warm-ups run under the profiler too, and absorb its start-up, which differs between ranks.
            with profile.recording(), gc_paused():
                for step in range(WARMUPS + SAMPLES):
                    flush(stream)
                    torch.cuda.synchronize()
                    self._ranks.barrier()
                    prepare()
                    torch.cuda.synchronize()
                    with profile.sample() if step >= WARMUPS else nullcontext():
                        launch()
                        torch.cuda.synchronize()
        return [span.duration_us for span in profile.spans], [len(span.streams) for span in profile.spans]


def is_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)
