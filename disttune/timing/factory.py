"""Choosing the timer for a device."""

from collections.abc import Callable

import torch

from disttune.timing.base import Timer
from disttune.timing.events import EventTimer
from disttune.timing.host import HostTimer


def make_timer(
    device: torch.device,
    *,
    cold_l2: bool,
    graph: bool,
    lockstep: bool = False,
    rehearse: bool = False,
    host_flush: Callable[[], object] | None = None,
) -> Timer:
    """Return an event timer for a CUDA device, and else the host timer, which ignores `cold_l2` and `graph`.

    `lockstep` is for launches that communicate, which every rank must run equally often. With `rehearse`, a short CUDA
    launch runs untimed ahead of its sample, so that its code is in cache whichever launch came before. The host timer
    runs `host_flush` ahead of each sample.
    """
    if device.type == "cuda":
        return EventTimer(device, cold_l2=cold_l2, graph=graph, lockstep=lockstep, rehearse=rehearse)
    return HostTimer(lockstep=lockstep, flush=host_flush)
