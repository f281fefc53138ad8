"""Trying a timer on a delay of known length."""

from contextlib import nullcontext

import torch

from disttune.cli.doctor.findings import DELAY_US, reads_true
from disttune.timing import DistributedBenchContext, bench, delay_kernel, make_timer
from disttune.timing.base import current_device, sample_or_raise
from disttune.timing.locks import gpu_lock

_ATTEMPTS = 3
_SAMPLES = 20


def read_delay(name: str) -> float:
    """What the timer makes of `DELAY_US`. Other work only adds time, so the least of several readings counts."""
    read = _with_tuner if name in ("host", "cuda_event", "cuda_graph") else _with_bench
    with gpu_lock(current_device()) if torch.cuda.is_available() else nullcontext():
        readings = [read(name)]
        while not reads_true(min(readings)) and len(readings) < _ATTEMPTS:
            readings.append(read(name))
    return min(readings)


def _delay() -> None:
    delay_kernel(DELAY_US)


def _with_tuner(name: str) -> float:
    device = torch.device("cpu") if name == "host" else current_device()
    with make_timer(device, cold_l2=True, graph=name == "cuda_graph") as timer:
        if (error := timer.first_launch(_delay)) is not None:
            raise error
        if timer.describe()["name"] != name:
            raise RuntimeError("a delay kernel can't be captured in a CUDA graph")
        return min(sample_or_raise(timer, _delay, _SAMPLES))


def _with_bench(name: str) -> float:
    if name == "kineto":
        alone = DistributedBenchContext(0, 1, lambda: None, lambda us: us, torch.cuda.current_stream())
        result = bench({"delay": _delay}, distributed=alone, cooldown_s=0)
    else:
        result = bench({"delay": _delay}, timer=name, warmup=5, repeat=20, cooldown_s=0)
    return float(result["impls"]["delay"])
