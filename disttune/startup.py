"""How a process under `disttune tune` or `run` learns of it. Unrelated children run this too, so it imports little."""

import functools
import importlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from disttune.imports import ImportWatch, on_destroying_groups

JOB_VARIABLE = "DISTTUNE_JOB"
GPU_VARIABLE = "DISTTUNE_GPU"  # tells the children of a rank with one GPU which it is
KERNELS_VARIABLE = "DISTTUNE_KERNELS"
MISS_LOG_VARIABLE = "DISTTUNE_MISS_LOG"


class Job(NamedTuple):
    """What the command hands down to the processes that its program starts."""

    folder: str  # for their reports and messages. The command removes it when it ends
    prefix: str  # of the command's Python
    cache: str
    triton: bool
    tunes: bool
    strict: bool = False
    strategy: str | None = None
    budget: float | None = None
    max_trials: int | None = None
    skip: Sequence[str] = ()
    retune: bool = False
    isolate: float | None = None
    quiet: bool = True
    tp: int | None = None
    pp: int = 1
    timeout: float | None = None
    kernels: str | None = None
    miss_log: str | None = None
    flashinfer: bool = True
    check_all: bool = False


job: Job | None = None


def stand_by() -> None:
    """On the import of disttune."""
    if folder := os.environ.get(KERNELS_VARIABLE):
        _kernels().use(folder)
    if JOB_VARIABLE in os.environ:
        take_part(Job(**json.loads(os.environ[JOB_VARIABLE])))
        if GPU_VARIABLE in os.environ:
            ImportWatch("torch", _inherit_gpu).start()
    else:
        # A cache's Triton picks are served without `install`, and replace those that Triton has made since now.
        _switch().stand_by()


def take_part(described: Job) -> None:
    """From now on the process's tuner, once there is one, works for this job."""
    global job
    job = described
    if job.triton:
        _switch().install()
    else:
        _switch().uninstall()  # or a cache with Triton picks would turn the takeover on
    flashinfer = importlib.import_module("disttune.integrations.flashinfer")
    (flashinfer.install if job.flashinfer else flashinfer.uninstall)()
    if job.kernels is not None and job.tunes:
        _kernels().recorder_of(job.kernels, job.cache)
    elif job.kernels is not None:
        _kernels().use(job.kernels)
    _watch_groups()


def enlist(tuner: Any) -> None:
    _worker().open(tuner)


def _inherit_gpu(_: ModuleType) -> None:
    if job is not None:  # or this is a command, which gives GPUs to its own ranks
        importlib.import_module("disttune.cli.job.visibility").inherit_gpu()


def _worker() -> Any:
    return importlib.import_module("disttune.cli.job.worker").this_process()


def _kernels() -> ModuleType:
    return importlib.import_module("disttune.kernels")


def _switch() -> ModuleType:
    return importlib.import_module("disttune.integrations.triton.switch")


@functools.cache
def _watch_groups() -> None:
    ImportWatch("torch.distributed.distributed_c10d", _patch_groups).start()


def _patch_groups(c10d: ModuleType) -> None:
    holders: list[Any] = [c10d, *map(sys.modules.get, ("torch.distributed", "torch.distributed.device_mesh"))]
    for module in holders:
        if "init_process_group" in getattr(module, "__dict__", ()):
            module.init_process_group = _then_share(module.init_process_group)
    on_destroying_groups(c10d, lambda: job and _worker().leave_group())


def _then_share(init_process_group: Callable[..., Any]) -> Callable[..., Any]:
    """It is the one call that all the members are sure to make."""

    @functools.wraps(init_process_group)
    def joined(*args: Any, **kwargs: Any) -> Any:
        result = init_process_group(*args, **kwargs)
        if job is not None:
            _worker().share_with_group()
        return result

    return joined
