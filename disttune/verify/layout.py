"""Where returned tensors lie in memory. Code after a call may view them, keep them, or write to them."""

import gc
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from disttune.spec.memory import storage_of, tensors_held_by, version_of

_RELEASE_MS = 20


class Memory(NamedTuple):
    address: int  # of the storage
    strides: tuple[int, ...]  # of the dimensions that have more than one element
    shares: str | None  # the argument or the earlier result that has the same storage
    is_retained: bool  # something besides the result still holds the storage
    is_borrowed: bool  # from NumPy or C, where a holder can't be seen
    version: int
    view: torch.Tensor | None  # which keeps the memory from being handed out again


def take_memory(returned: list[Any], arguments: dict[int | None, str], *, collects: bool) -> list[Memory]:
    """Empties `returned`, which must be the only reference to the results. `arguments` names storages."""
    tensors = [t for t in tensors_held_by(returned) if t.layout is torch.strided and not t.is_nested]
    facts = [
        (t.untyped_storage(), t.dtype, (t.storage_offset(), t.shape, t.stride()), version_of(t))
        for t in tensors
        if t.numel() and storage_of(t) and not t.is_quantized
    ]
    tensors.clear()
    returned.clear()
    owners, retained = dict(arguments), {}
    for storage, *_ in facts:
        if collects and storage.data_ptr() not in owners and _is_retained(storage):
            gc.collect()  # a cycle isn't a holder
            for _ in range(_RELEASE_MS):  # nor is a thread that is just finishing with it, as gloo's do
                if _is_retained(storage):
                    time.sleep(0.001)
        retained[storage.data_ptr()] = _is_retained(storage)
    memory = []
    for position, (storage, dtype, (offset, shape, strides), version) in enumerate(facts):
        address = storage.data_ptr()
        view = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
        used = tuple(stride for size, stride in zip(shape, strides, strict=True) if size > 1)
        memory.append(
            Memory(address, used, owners.get(address), retained[address], not storage.resizable(), version, view)
        )
        owners.setdefault(address, f"result {position}")
    return memory


def layout_difference(actual: Sequence[Memory], expected: Sequence[Memory]) -> str | None:
    for got, wanted in zip(actual, expected, strict=False):
        if got.strides != wanted.strides:
            return f"its result has the strides {got.strides}, and the default's has {wanted.strides}"
        if got.shares != wanted.shares:
            theirs, ours = (memory.shares or "nothing" for memory in (wanted, got))
            return f"its result shares memory with {ours}, and the default's with {theirs}"
        if got.shares is None and got.is_retained and not wanted.is_retained:
            return "it keeps the memory that it returns, and the default doesn't"
    return None


def reused(earlier: Sequence[Memory], later: Sequence[Memory]) -> list[tuple[Memory, Memory]]:
    """The results of two launches that have the same memory, which no argument has."""
    pairs = zip(earlier, later, strict=False)
    return [(one, other) for one, other in pairs if one.address == other.address and other.shares is None]


def _is_retained(storage: torch.UntypedStorage) -> bool:
    return bool(torch._C._storage_Use_Count(storage._cdata) > 1)
