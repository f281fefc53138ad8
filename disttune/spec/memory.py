"""The tensors in a value, and their raw bits and version counters, for putting them back unnoticed."""

import dataclasses
import itertools
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from disttune.spec.runner import attributes_of

_SURELY_FITS = 64 << 20
_PIECE = 1 << 26
_BLOCK = 512  # bytes, of CUDA's allocator
_INTS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def tensors_held_by(value: Any, parents: tuple[int, ...] = ()) -> Iterator[torch.Tensor]:
    """Through containers and plain records. Other objects may lead to a whole model, and aren't entered."""
    if isinstance(value, torch.Tensor):
        yield value
    elif id(value) not in parents:
        parents = (*parents, id(value))
        if isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value)):
            value = attributes_of(value)
        if isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                yield from tensors_held_by(item, parents)


def bits_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The same memory as ints, if it can be had: NaN equals NaN, and writing doesn't disturb autograd."""
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return None
    try:
        data = torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data
        for dim, stride in enumerate(data.stride()):
            if stride == 0 and data.shape[dim] > 1:  # an expanded tensor can't be copied into
                data = data.narrow(dim, 0, 1)
        return data.view(_INTS[data.element_size()])
    except (RuntimeError, TypeError, NotImplementedError):
        return None


def write_bits(target: torch.Tensor, source: torch.Tensor) -> None:
    if target.is_inference() == torch.is_inference_mode_enabled():  # entering the mode costs as much as the launch
        target.copy_(source)
        return
    with torch.inference_mode(target.is_inference()):
        target.copy_(source)


def copy_of(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """Raises torch.OutOfMemoryError on the host too, where the system would kill the process instead."""
    device = device or tensor.device
    require_room(tensor.nbytes, device)
    return tensor.clone() if device == tensor.device else tensor.to(device)


def copy_storages(
    storages: Sequence[torch.UntypedStorage], device: torch.device, room_behind: int
) -> list[torch.UntypedStorage]:
    """In one allocation, at addresses that no other tensor gets, as an op may keep packed weights by their address."""
    sizes = [storage.nbytes() for storage in storages]
    *starts, end = itertools.accumulate((size + -size % _BLOCK for size in sizes), initial=_BLOCK // 2)
    require_room(end, device)
    if device.type == "cpu":
        pages = mmap.mmap(-1, end + room_behind, flags=mmap.MAP_PRIVATE)
        memory = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    else:
        memory = torch.UntypedStorage(end + room_behind, device=device)
    parts = (memory[start : start + size] for start, size in zip(starts, sizes, strict=True))
    return [part.copy_(storage) for part, storage in zip(parts, storages, strict=True)]


def require_room(size: int, device: torch.device) -> None:
    if device.type == "cpu" and size > _SURELY_FITS:
        available = next(line for line in Path("/proc/meminfo").read_text().splitlines() if "MemAvailable" in line)
        if size > int(available.split()[1]) * 1024 // 2:
            raise torch.OutOfMemoryError(f"{size >> 20} MiB is more than half of the host's free memory")


def equal_bits(bits: torch.Tensor, other: torch.Tensor) -> bool:
    """In pieces, as `other` may be on the host because the device has no room."""
    if bits.numel() <= _PIECE:
        return torch.equal(bits, other.to(bits.device))
    longest = max(range(bits.dim()), key=bits.size)
    return all(map(equal_bits, bits.chunk(2, longest), other.chunk(2, longest)))


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def rewind_version(tensor: torch.Tensor, version: int) -> None:
    """Otherwise autograd refuses a saved tensor that was written, although its values are back."""
    if version_of(tensor) != version:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def storage_of(tensor: torch.Tensor) -> int | None:
    """Equal for a tensor and its views."""
    try:
        return tensor.untyped_storage().data_ptr() or None
    except (RuntimeError, NotImplementedError):
        return None
