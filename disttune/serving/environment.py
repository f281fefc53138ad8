"""What an entry was measured on."""

import functools
import importlib.metadata
import platform
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from disttune.cache import Environment
from disttune.comm.gpus import own_gpu_name
from disttune.spec import FakeTensor
from disttune.spec.memory import tensors_held_by

_CPU = torch.device("cpu")


def device_of(values: Iterable[Any]) -> torch.device:
    """Where an op runs: on the accelerator that holds any of its tensors, else on the CPU."""
    for value in values:
        if isinstance(value, FakeTensor) and torch.device(value.device).type != "cpu":
            return torch.device(value.device)
        for tensor in tensors_held_by(value):
            if not tensor.is_cpu:
                return tensor.device
    return _CPU


@functools.cache
def environment_of(device: torch.device) -> Environment:
    if device.type == "cuda":
        return _on_gpu(torch.cuda.get_device_name(device))
    return Environment(f"cpu: {_cpu_model()}" if device.type == "cpu" else device.type, f"torch {torch.__version__}")


def local_environment() -> Environment:
    """That of this rank's GPU, if it has one. This doesn't start CUDA."""
    if torch.cuda.is_initialized():
        return environment_of(torch.device(torch.cuda.current_device()))
    name = own_gpu_name()
    return _on_gpu(name) if name else environment_of(_CPU)


def is_local(environment: Environment) -> bool:
    """Whether this rank's own CPU or GPU is the one described."""
    return environment == (local_environment() if environment.device.startswith("cuda") else environment_of(_CPU))


@functools.cache
def _on_gpu(name: str) -> Environment:
    libraries = f"torch {torch.__version__}, cuda {torch.version.cuda}"
    for distribution in ("triton", "pytorch-triton"):
        try:
            libraries += f", triton {importlib.metadata.version(distribution)}"
            break
        except importlib.metadata.PackageNotFoundError:
            continue
    return Environment(f"cuda: {name}", libraries)


def _cpu_model() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        lines = []
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    name = fields.get("model name") or platform.processor() or platform.machine()
    # Virtual machines often give one name to several generations, and Arm gives none.
    numbers = [fields[field] for field in ("cpu family", "model", "CPU part") if field in fields]
    return f"{name} ({'/'.join(numbers)})" if numbers else name
