"""Showing each rank of a host only its own GPU, unless the program chooses GPUs itself. None of this starts CUDA.

Only `CUDA_VISIBLE_DEVICES` also holds for "cuda:0", and CUDA reads it once. Until then the choice can be undone.
"""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import torch

from disttune.comm import Communicator, DistributedError
from disttune.comm.gpus import NARROWED, LocalRank, driver_has_started, select_gpu, watch_gpus

_VISIBLE = "CUDA_VISIBLE_DEVICES"
# A script's imports may start CUDA long before it gets to its choice.
_CHOOSES = re.compile(r"local_?rank|localid|init_process_group|set_device\w*\((?!0\))", re.IGNORECASE)


def give_gpu(comm: Communicator, source: str, wish: str | None) -> None:
    """Collective. `source` is the script's text, and `wish` the value of `--gpus`."""
    local = watch_gpus(comm)
    view = _View(local, gives_way=wish is None)
    torch.cuda._lazy_call(view.select)
    for module, name in (torch.cuda, "set_device"), (torch.accelerator, "set_device_index"):
        setattr(module, name, view.choosing(getattr(module, name)))
    seen = comm.hosts[comm.rank], os.environ.get(_VISIBLE)
    is_shared = comm.allgather(seen).count(seen) > 1  # or the launcher has given out the GPUs already
    if is_shared and (wish == "own" or (wish is None and not _CHOOSES.search(source))):
        # A script that looks whether the variable is set must not find our value.
        view.narrow(at_once=wish == "own" or _VISIBLE in os.environ or _VISIBLE not in source)


class _View:
    def __init__(self, local: LocalRank, *, gives_way: bool) -> None:
        self._local, self._gives_way, self._process = local, gives_way, os.getpid()
        self._has_chosen = False
        self._own = 0  # among all the GPUs
        self.wanted = os.environ.get(_VISIBLE)  # what the variable would be without us

    def select(self) -> None:
        """When torch starts CUDA."""
        if not self._has_chosen:
            select_gpu(self._local)

    def narrow(self, *, at_once: bool) -> None:
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # or is_available() would end the time to undo it
        os.environ.__class__, _Environ.view = _Environ, self
        join = torch.distributed.init_process_group

        @functools.wraps(join)
        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            self._widen()
            return join(*args, **kwargs)

        torch.distributed.init_process_group = init_process_group
        if at_once:
            self.show_own_of(self.wanted)

    def show_own_of(self, wanted: str | None) -> None:
        _put(wanted)
        if os.getpid() != self._process or driver_has_started():  # then the value is meant for a child
            return
        count = torch.cuda._device_count_nvml()  # -1 where NVML can't tell. device_count() would then start CUDA
        gpus = [str(index) for index in range(count)] if wanted is None else wanted.split(",")
        gpus = gpus[:count] if count > 0 else gpus
        self.wanted, self._local.hidden_gpus = wanted, max(len(gpus) - 1, 0)
        if self._local.hidden_gpus:
            self._own = self._local.index % len(gpus)
            _put(gpus[self._own].strip())

    def choosing(self, set_device: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(set_device)
        def choose(device: Any) -> None:
            index = device if isinstance(device, int) else torch.device(device).index
            if index is None or index < 0:
                return set_device(device)
            self._has_chosen = True
            if index:
                self._widen()
            if index and self._local.hidden_gpus and os.getpid() == self._process:
                if self._gives_way and index != self._own:
                    raise DistributedError(f"rank {self._local.rank} can't choose GPU {index} any more: it {NARROWED}")
                device = 0
            return set_device(device)

        return choose

    def _widen(self) -> None:
        if self._gives_way and isinstance(os.environ, _Environ) and not driver_has_started():
            os.environ.__class__ = os._Environ  # type: ignore[assignment]
            if self._local.hidden_gpus:
                _put(self.wanted)
            self._local.hidden_gpus = 0


class _Environ(os._Environ):
    """The rank's GPU is one of those that the program lists, as many a script does in its first line."""

    view: _View

    def __setitem__(self, name: str, value: str) -> None:
        if name == _VISIBLE:
            self.view.show_own_of(value)
        else:
            super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        if name == _VISIBLE:
            self.view.show_own_of(None)

    def setdefault(self, name: str, value: str) -> str:  # type: ignore[override]
        if name == _VISIBLE and self.view.wanted is None:
            self[name] = value
        return super().setdefault(name, value)


def _put(value: str | None) -> None:
    if value is not None:
        os._Environ.__setitem__(os.environ, _VISIBLE, value)
    elif _VISIBLE in os.environ:
        os._Environ.__delitem__(os.environ, _VISIBLE)
