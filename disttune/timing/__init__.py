"""Timers for the CPU and for CUDA, and `bench`, which offers them to kernel authors."""

from disttune.timing.base import DeviceLostError, Launch, Timer
from disttune.timing.bench_ranks import DistributedBenchContext
from disttune.timing.benchmark import bench
from disttune.timing.delay import delay_kernel
from disttune.timing.factory import make_timer
from disttune.timing.isolation import LaunchTimeoutError, WorkerCrashError

__all__ = [
    "DeviceLostError",
    "DistributedBenchContext",
    "Launch",
    "LaunchTimeoutError",
    "Timer",
    "WorkerCrashError",
    "bench",
    "delay_kernel",
    "make_timer",
]
