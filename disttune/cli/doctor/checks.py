"""The checks of one rank's own machine. They run in a probe process, and state facts without judging them."""

import contextlib
import functools
import glob
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable
from typing import NamedTuple

from disttune.cache import CacheError, read_cache
from disttune.cli.doctor.findings import TIMERS, Findings, Result
from disttune.comm.mpi_library import load_library, start_library, stop_library
from disttune.log import describe_error

_TOOL_LIMIT_S = 20.0


class Check(NamedTuple):
    run: Callable[[], Result]
    applies: Callable[[Findings], object] = lambda _: True


def check_mpi_library() -> Result:
    if importlib.util.find_spec("mpi4py") is None:
        return {"missing": True}
    try:
        return load_library()
    except Exception as error:
        return {"error": describe_error(error, 240)}


def _mpi_start() -> Result:
    load_library()
    started = start_library()
    stop_library()
    return started


def _mpirun() -> Result:
    if (path := shutil.which("mpirun") or shutil.which("mpiexec")) is None:
        return {"missing": True}
    text = _output_of(path, "--version")
    families = {"Open MPI": "Open MPI", "OpenRTE": "Open MPI", "HYDRA": "MPICH", "Intel(R) MPI": "MPICH"}
    family = next((family for mark, family in families.items() if mark in text), None)
    version = re.search(r"\d+(\.\d+)+", text)
    return {"path": path, "family": family, "version": version[0] if family and version else ""}


def _python() -> Result:
    try:
        ours = importlib.metadata.version("disttune")
    except importlib.metadata.PackageNotFoundError:
        ours = None
    return {"version": platform.python_version(), "disttune": ours}


def _cache() -> Result:
    try:
        entries = read_cache(os.environ["DISTTUNE_CACHE"], strict=True)
    except CacheError as error:
        return {"error": str(error)}
    return {"entries": len(entries), "environments": sorted({tuple(entry.environment) for entry in entries})}


def _torch() -> Result:
    import torch

    from disttune.serving.environment import environment_of

    return {
        "version": str(torch.__version__),
        "cuda": torch.version.cuda,
        "environment": environment_of(torch.device("cpu")),
    }


def _triton() -> Result:
    if importlib.util.find_spec("triton") is None:
        return {"missing": True}
    return {"version": importlib.import_module("triton").__version__}


def _gpu() -> Result:
    import torch

    from disttune.serving.environment import environment_of

    if not torch.cuda.is_available():
        on_host, why = _gpus_of_host(), None
        if torch.version.cuda and on_host:
            try:
                torch.cuda.init()
            except Exception as error:
                why = describe_error(error, 240)
        return {"on_host": on_host, "why": why}
    index = torch.cuda.current_device()
    torch.ones(1, device="cuda").add_(1).item()  # a build without kernels for this GPU fails only here
    properties = torch.cuda.get_device_properties(index)
    return {
        "index": index,
        "visible": torch.cuda.device_count(),
        "name": properties.name,
        "uuid": str(properties.uuid),
        "environment": environment_of(torch.device("cuda", index)),
    }


def _nvrtc() -> Result:
    import torch

    from disttune.timing.kernels import Kernels

    Kernels(torch.cuda.current_device())
    torch.cuda.synchronize()
    return {"built": True}


def _timer(name: str) -> Result:
    from disttune.cli.doctor.timers import read_delay

    return {"reading_us": read_delay(name)}


def _process_group(backend: str) -> Result:
    import torch
    import torch.distributed as dist

    if not dist.is_available() or not dist.is_backend_available(backend):
        return {"missing": True}
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        value = torch.ones(1, device="cuda" if backend == "nccl" else "cpu")
        dist.all_reduce(value)
        return {"sum": value.item()}
    finally:
        dist.destroy_process_group()


def _gpus_of_host() -> int:
    """NVIDIA's, whatever torch sees."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if listed := re.findall(r"^GPU \d+:", _output_of("nvidia-smi", "-L"), re.MULTILINE):
            return len(listed)
    return len(glob.glob("/dev/nvidia[0-9]*"))


def _output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TOOL_LIMIT_S)
    return done.stdout + done.stderr


def _has_torch(found: Findings) -> bool:
    return bool(found.of("torch"))


def _has_gpu(found: Findings) -> bool:
    return "uuid" in found.of("gpu")


def _can_time(name: str, found: Findings) -> bool:
    if name == "host":  # it waits for CUDA, so a broken GPU would only be reported again
        return bool(found.of("gpu"))
    return _has_gpu(found) and (not name.endswith("proton") or "version" in found.of("triton"))


# In the order in which they run. Proton can't start in a process that has used Kineto.
CHECKS = {
    "mpi": Check(check_mpi_library),
    "mpi start": Check(_mpi_start, lambda found: "vendor" in found.of("mpi")),
    "python": Check(_python),
    "mpirun": Check(_mpirun),
    "cache": Check(_cache, lambda found: found.variables.get("DISTTUNE_CACHE")),
    "torch": Check(_torch),
    "triton": Check(_triton, lambda found: not found.error("torch")),
    "gpu": Check(_gpu, _has_torch),
    "nvrtc": Check(_nvrtc, _has_gpu),
    **{name: Check(functools.partial(_timer, name), functools.partial(_can_time, name)) for name in TIMERS},
    "gloo": Check(functools.partial(_process_group, "gloo"), _has_torch),
    "nccl": Check(functools.partial(_process_group, "nccl"), _has_gpu),
}
_USE_GPU = ("gpu", "nvrtc", *TIMERS, "nccl")


def run_check(name: str, local_rank: int) -> Result:
    try:
        if name in _USE_GPU:  # each time, since this process may have taken over from one that crashed
            _bind_gpu(local_rank)
        return CHECKS[name].run()
    except Exception as error:
        return {"error": describe_error(error, 240)}


def _bind_gpu(local_rank: int) -> None:
    """The one that `init` would give this rank."""
    import torch

    if torch.cuda.is_available():
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
