"""A launch's arguments, copied to the host, so that the program has all of the GPU's memory while they wait."""

import functools
import itertools
import mmap
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from disttune.spec.memory import copy_storages, require_room
from disttune.triton_internals.frozen_call import CannotFreeze, FrozenCall, is_constant
from disttune.verify.addresses import possible_distances, room_for_distances

_ALIGNMENT = 16  # Triton compiles another kernel for a pointer that is aligned in another way


class _View(NamedTuple):
    """In place of a tensor."""

    storage: int
    dtype: torch.dtype
    geometry: tuple[Any, ...]


class Snapshot:
    """Whole storages are copied, since arguments may overlap, and a kernel may read past the end of a view."""

    def __init__(self, call: FrozenCall, device: torch.device) -> None:
        """Copies nothing yet."""
        self.device = device
        self._tensors: list[torch.Tensor] = []
        self._storages: dict[int, torch.Tensor] = {}
        self.call = call.exchanged(self._stored)
        spans = sorted((start, start + storage.nbytes) for start, storage in self._storages.items())
        if any(end > start for (_, end), (start, _) in itertools.pairwise(spans)):
            raise CannotFreeze
        numbers = (value for value in call.arguments.values() if type(value) is int)
        self._room_behind = room_for_distances(self._tensors, possible_distances(self._tensors, numbers))
        self._tensors.clear()
        self.nbytes = sum(end - start for start, end in spans)

    def take(self) -> None:
        require_room(self.nbytes, torch.device("cpu"))
        for start, storage in self._storages.items():
            # Shared memory, whose pages a fork doesn't have to copy the tables of.
            host = torch.frombuffer(mmap.mmap(-1, max(storage.nbytes, 1)), dtype=torch.uint8)
            self._storages[start] = host[: storage.nbytes].copy_(storage)

    def restored(self) -> FrozenCall:
        """Raises torch.OutOfMemoryError."""
        hosts = [host.untyped_storage()[: host.nbytes] for host in self._storages.values()]
        storages = dict(zip(self._storages, copy_storages(hosts, self.device, self._room_behind), strict=True))

        @functools.cache  # a tensor that was passed twice is one object again
        def tensor(view: _View) -> torch.Tensor:
            return torch.empty(0, dtype=view.dtype, device=self.device).set_(storages[view.storage], *view.geometry)

        return self.call.exchanged(functools.partial(_rebuilt, tensor))

    def _stored(self, value: Any) -> Any:
        if is_constant(value):
            return value
        if isinstance(value, tuple):
            return _each(self._stored, value)
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.device != self.device:
            raise CannotFreeze
        self._tensors.append(value)
        storage = value.untyped_storage()
        whole = torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage)
        start = storage.data_ptr()
        if start % _ALIGNMENT or self._storages.setdefault(start, whole).nbytes != whole.nbytes:
            raise CannotFreeze
        return _View(start, value.dtype, (value.storage_offset(), tuple(value.shape), value.stride()))


def _rebuilt(tensor: Callable[[_View], torch.Tensor], value: Any) -> Any:
    if isinstance(value, _View):
        return tensor(value)
    return _each(functools.partial(_rebuilt, tensor), value) if isinstance(value, tuple) else value


def _each(function: Callable[[Any], Any], values: tuple[Any, ...]) -> tuple[Any, ...]:
    made: tuple[Any, ...] = getattr(values, "_make", tuple)(map(function, values))
    return made
