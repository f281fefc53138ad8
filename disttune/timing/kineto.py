"""The span of a launch's GPU activity on all streams, as torch's Kineto profiler reports it."""

import bisect
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd import DeviceType

from disttune.timing.messages import brief

SAMPLE_SCOPE = "disttune.sample"
_CUDA_CALL = re.compile(r"cu(da)?[A-Z]")


@dataclass
class ActivitySpan:
    """The kernels, copies and fills of one sample."""

    start_ns: float = math.inf
    end_ns: float = -math.inf
    streams: set[int] = field(default_factory=set)

    @property
    def duration_us(self) -> float:
        """Infinite if there was no activity, which survives a maximum over ranks."""
        return (self.end_ns - self.start_ns) / 1e3 if self.streams else math.inf


class KinetoProfile:
    """Finds an `ActivitySpan` for each `sample()` block."""

    def __init__(self) -> None:
        self.spans: list[ActivitySpan] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Profile the block, and set `spans`."""
        if torch.autograd._profiler_enabled():
            raise _unusable("torch's profiler is already running")
        # Not torch.profiler.profile, which adds only schedules, and a warning about them.
        profile = torch.autograd.profiler.profile(use_device="cuda", use_kineto=True)
        try:
            profile.__enter__()
        except Exception as error:
            raise _unusable(brief(error)) from error
        try:
            yield
        finally:
            profile.__exit__(None, None, None)
        assert profile.kineto_results is not None
        self.spans = sample_spans(profile.kineto_results.events())

    def sample(self) -> AbstractContextManager[object]:
        """Mark one sample. The device must be idle when the block starts and when it ends."""
        return torch.autograd.profiler.record_function(SAMPLE_SCOPE)


def sample_spans(events: Iterable[Any]) -> list[ActivitySpan]:
    """Give each GPU activity to the sample during which the host queued it, from whatever thread."""
    windows, activities, queued_at = [], [], {}
    for event in events:
        if event.device_type() == DeviceType.CUDA:
            if not event.is_user_annotation():
                activities.append(event)
        elif event.name() == SAMPLE_SCOPE:
            windows.append((event.start_ns(), event.end_ns()))
        elif _CUDA_CALL.match(event.name()):
            queued_at[event.correlation_id()] = event.start_ns()

    windows.sort()
    spans = [ActivitySpan() for _ in windows]
    for activity in activities:
        # The device's clock is only roughly aligned with the host's, so it serves only where the call wasn't traced.
        moment = queued_at.get(activity.correlation_id(), activity.start_ns())
        index = bisect.bisect_right(windows, moment, key=lambda window: window[0]) - 1
        if index >= 0 and moment <= windows[index][1]:
            span = spans[index]
            span.start_ns = min(span.start_ns, activity.start_ns())
            span.end_ns = max(span.end_ns, activity.end_ns())
            span.streams.add(activity.device_resource_id())
    return spans


def _unusable(reason: str) -> RuntimeError:
    return RuntimeError(f"timer='kineto' can't be used ({reason}). Try timer='event', without distributed.")
