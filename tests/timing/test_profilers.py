"""Reading the profilers' output, from scripted traces."""

import json
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.autograd import DeviceType

from disttune.timing.kineto import SAMPLE_SCOPE, sample_spans
from disttune.timing.proton import ProtonProfile


def event(name, start_us, end_us, correlation=0, stream=None, is_annotation=False):
    return SimpleNamespace(
        name=lambda: name,
        start_ns=lambda: start_us * 1000,
        end_ns=lambda: end_us * 1000,
        correlation_id=lambda: correlation,
        device_type=lambda: DeviceType.CPU if stream is None else DeviceType.CUDA,
        device_resource_id=lambda: stream,
        is_user_annotation=lambda: is_annotation,
    )


def test_kineto_spans_cover_all_streams_and_only_the_samples_own_work():
    spans = sample_spans(
        [
            event(SAMPLE_SCOPE, 2000, 2100),
            event(SAMPLE_SCOPE, 1000, 1500),
            event(SAMPLE_SCOPE, 900, 1600, stream=7, is_annotation=True),
            # Skew between the clocks puts the flush inside the sample, and a real kernel outside it.
            event("cuLaunchKernel", 800, 805, correlation=1),
            event("flush", 1001, 1002, correlation=1, stream=7),
            event("cudaLaunchKernel", 1010, 1015, correlation=2),
            event("custom::op", 0, 1, correlation=2),
            event("late", 1510, 1550, correlation=2, stream=7),
            event("untraced", 1300, 1520, correlation=3, stream=9),
            event("prepare", 1800, 1900, correlation=4, stream=7),
        ]
    )
    assert [(span.duration_us, span.streams) for span in spans] == [(250, {7, 9}), (math.inf, set())]


class ScriptedProton:
    """Writes a profile with a flush in the first scope that was opened, and the given kernels beside it."""

    def __init__(self, kernels, session=0):
        self.kernels, self.session = kernels, session

    def start(self, name, **options):
        self.path = Path(f"{name}.hatchet")
        return self.session

    def scope(self, name):
        self.untimed = name

    def finalize(self, session):
        root = node("ROOT", 0, node(self.untimed, 0, node("flush", 90_000)), *self.kernels)
        self.path.write_text(json.dumps([root, {"CUDA": {}}]))


def node(name, time_ns, *children):
    return {"frame": {"name": name}, "metrics": {"time (ns)": time_ns} if time_ns else {}, "children": children}


def proton_total_us(monkeypatch, proton):
    monkeypatch.setitem(sys.modules, "triton.profiler", proton)
    profile = ProtonProfile("proton")
    with profile.recording():
        profile.untimed()
    return profile.total_us


def test_proton_adds_up_all_but_the_untimed_kernels(monkeypatch):
    kernels = [node("gemm", 5000), node("a user's scope", 0, node("softmax", 2000))]
    assert proton_total_us(monkeypatch, ScriptedProton(kernels)) == 7


@pytest.mark.parametrize(
    "proton", [None, ScriptedProton([], session=None), ScriptedProton([])], ids=["missing", "disabled", "blind"]
)
def test_an_unusable_proton_suggests_events(monkeypatch, proton):
    with pytest.raises(RuntimeError, match="timer='event'"):
        proton_total_us(monkeypatch, proton)
