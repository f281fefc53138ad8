"""Timers for the CPU and for CUDA."""

from disttune.timing.base import DeviceLostError, Launch, Timer
from disttune.timing.delay import delay_kernel
from disttune.timing.factory import make_timer

__all__ = ["DeviceLostError", "Launch", "Timer", "delay_kernel", "make_timer"]
