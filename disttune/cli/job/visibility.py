"""Showing each rank of a host only its own GPU, unless the program chooses GPUs itself. None of this starts CUDA.

Only `CUDA_VISIBLE_DEVICES` also holds for "cuda:0". The driver reads it once, and it is the program's until then.
"""

import functools
import json
import os
import re
from collections.abc import Callable
from typing import Any

import torch

from disttune.comm import Communicator, DistributedError
from disttune.comm.gpus import NARROWED, LocalRank, driver_has_started, select_gpu, watch_gpus
from disttune.startup import GPU_VARIABLE

_VISIBLE = "CUDA_VISIBLE_DEVICES"
# No call shows the choice in f"cuda:{local_rank}", and a script's imports may start CUDA long before its choice.
_CHOOSES = re.compile(r"local_?rank|localid|init_process_group|set_device\w*\((?!0\))", re.IGNORECASE)


def give_gpu(comm: Communicator, source: str, wish: str | None) -> None:
    """Collective. `source` is the script's text, and `wish` the value of `--gpus`."""
    seen = comm.hosts[comm.rank], os.environ.get(_VISIBLE)
    is_shared = comm.allgather(seen).count(seen) > 1  # or the launcher has given out the GPUs already
    narrows = is_shared and (wish == "own" or (wish is None and not _CHOOSES.search(source)))
    _View(watch_gpus(comm), narrows=narrows, gives_way=wish is None).install()


def inherit_gpu() -> None:
    """In a rank's child, which may have the rank's whole list, or set it again as it imports the script."""
    if text := os.environ.get(GPU_VARIABLE):
        rank, index, gives_way = json.loads(text)
        _View(LocalRank("", rank, index, 1), narrows=True, gives_way=gives_way).install()


class _View:
    def __init__(self, local: LocalRank, *, narrows: bool, gives_way: bool) -> None:
        self._local, self._narrows, self._gives_way = local, narrows, gives_way
        self._has_chosen = False
        self._own = 0  # among all the GPUs
        self._count_listed = torch.cuda._device_count_nvml  # -1 where NVML can't tell

    def install(self) -> None:
        os.environ.pop(GPU_VARIABLE, None)
        torch.cuda._lazy_call(lambda: None if self._has_chosen else select_gpu(self._local))
        if not _has_several_gpus():
            return
        if driver_has_started():
            torch.cuda._lazy_call(functools.partial(_check_list_is, os.environ.get(_VISIBLE)))
        # torch looks these up at each call, so they also cover its public names that a library has imported already.
        _wrap(torch._C, "_cuda_setDevice", self._choose)
        _wrap(torch._C, "_accelerator_setDeviceIndex", self._choose)
        _wrap(torch.cuda.Stream, "__new__", _after_lazy_start)
        if self._narrows:
            _wrap(torch._C, "_cuda_init", self._start)
            _wrap(torch._C, "_cuda_getDeviceCount", self._count_by_driver)
            _wrap(torch.cuda, "_device_count_nvml", self._count_by_nvml)
            _wrap(torch.distributed, "init_process_group", self._join)
            os.environ[GPU_VARIABLE] = json.dumps([self._local.rank, self._local.index, self._gives_way])

    def _will_narrow(self) -> bool:
        return self._narrows and not driver_has_started()  # native code can start it without torch

    def _settle(self, *, narrow: bool) -> None:
        if narrow and self._will_narrow():
            count, listed = self._count_listed(), os.environ.get(_VISIBLE)
            gpus = [str(index) for index in range(count)] if listed is None else listed.split(",")
            gpus = gpus if count < 0 else gpus[:count]
            if len(gpus) > 1:
                self._own, self._local.hidden_gpus = self._local.index % len(gpus), len(gpus) - 1
                os.environ[_VISIBLE] = gpus[self._own].strip()
        elif self._narrows:
            os.environ.pop(GPU_VARIABLE, None)
        self._narrows = False

    def _start(self, start: Callable[[], Any]) -> Any:
        self._settle(narrow=True)
        return start()

    def _count_by_driver(self, count: Callable[[], int]) -> int:
        """`is_available()` would start the driver, and many a library calls it before the program has had its say."""
        listed = self._count_listed() if self._will_narrow() else -1
        return self._start(count) if listed < 0 else min(listed, 1)

    def _count_by_nvml(self, count: Callable[[], int]) -> int:
        """A script that loops over `device_count()` must not be told of GPUs that it is about to lose."""
        return min(count(), 1) if self._local.hidden_gpus or self._will_narrow() else count()

    def _join(self, join: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._gives_way:
            self._settle(narrow=False)
        return join(*args, **kwargs)

    def _choose(self, set_device: Callable[[int], None], index: int) -> None:
        self._has_chosen |= index >= 0
        if index <= 0 and self._will_narrow():
            return  # it is current anyway. What follows shows whether it is LOCAL_RANK, or a script for one GPU
        self._settle(narrow=not self._gives_way)
        if index > 0 and self._local.hidden_gpus:
            if self._gives_way and index != self._own:
                raise DistributedError(f"rank {self._local.rank} can't choose GPU {index} any more: it {NARROWED}")
            index = 0
        set_device(index)


def _after_lazy_start(make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A stream that is a program's first use of CUDA goes straight to the driver, and so to GPU 0."""
    torch.cuda.init()
    return make(*args, **kwargs)


def _check_list_is(read: str | None) -> None:
    if os.environ.get(_VISIBLE) != read:
        raise DistributedError(
            f"the program set {_VISIBLE} too late: CUDA had started before it, as it may when MPI starts. "
            "Set the variable in the shell"
        )


def _has_several_gpus() -> bool:
    """On the host, since the program may yet change its list. NVML counts a GPU's MIG instances as one."""
    try:
        return torch.cuda._is_compiled() and (torch.cuda._raw_device_count_nvml() > 1 or "," in os.getenv(_VISIBLE, ""))
    except OSError:  # there is no NVIDIA driver
        return False


def _wrap(module: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(module, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(module, name, wrapped)
