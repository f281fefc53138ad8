"""Launching in a worker process, which can hang, crash or ruin its CUDA context without taking the tuner along."""

from disttune.timing.isolation.errors import CannotIsolateError, LaunchTimeoutError, WorkerCrashError, WorkerLostError
from disttune.timing.isolation.isolated import Isolated, stop_idle_worker
from disttune.timing.isolation.watch import watched

__all__ = [
    "CannotIsolateError",
    "Isolated",
    "LaunchTimeoutError",
    "WorkerCrashError",
    "WorkerLostError",
    "stop_idle_worker",
    "watched",
]
