"""Takes the right answer out of memory before a check, so that a missing write shows."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_CHUNK = 1 << 24
_FREE_BLOCKS = 2
_STRAY_ZEROS = 1e-4  # the share of a result that may be exactly zero by chance


def disturbed(before: torch.Tensor, after: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
    """Other starting bits for the elements that a launch left as they were, if there are such."""
    dtype = dtype.to_real()
    # An update in place leaves a few elements alone by rounding, but not zeros.
    by_rounding = 4 * torch.finfo(dtype).eps if dtype in (torch.float16, torch.bfloat16, torch.float32) else 0.0
    unchanged = after == before
    if int(unchanged.count_nonzero()) <= by_rounding * before.numel():
        unchanged &= before == 0
        if int(unchanged.count_nonzero()) <= _STRAY_ZEROS * before.numel():
            return None
    result = before.clone(memory_format=torch.contiguous_format)
    # In pieces, as a declared output may be a whole KV cache.
    for bits, mask in zip(result.view(-1).split(_CHUNK), unchanged.reshape(-1).split(_CHUNK), strict=True):
        bits.copy_(torch.where(mask, _other_bits(bits, dtype), bits))
    return result


def _other_bits(bits: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype.is_floating_point and bits.element_size() > 1:
        values = bits.view(dtype).nan_to_num(0.0, 0.0, 0.0)
        return torch.where(values == 0, 1.0, values / 2).to(dtype).view(bits.dtype)
    # Towards zero, so that an index stays in range and an fp8 stays a number. 8 is one fp8 exponent step.
    step, size = (8, bits & 0x7F) if dtype.is_floating_point else (1, bits)
    return torch.where(size >= step, bits - step, bits + step)


class DirtyAllocations(TorchFunctionMode):
    """Fills new, uninitialised tensors. Otherwise they tend to reuse the memory of the last right answer."""

    _ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, torch.empty_permuted, torch.Tensor.new_empty)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in self._ALLOCATORS and result.layout is torch.strided and not result.is_quantized:
            _fill(result.data)
        return result


def dirty_free_memory(results: Iterable[torch.Tensor]) -> None:
    """The mode can't see into C++ or a custom op, so this fills the blocks that the allocator will hand out next."""
    sizes = [(result.nbytes, result.device) for result in results if result.layout is torch.strided]
    # All at once, or each would be the same block. 0xFF is NaN in every float format that has infinities, and in e4m3.
    blocks = [torch.full((size,), 0xFF, dtype=torch.uint8, device=device) for size, device in sizes * _FREE_BLOCKS]
    blocks.clear()


def _fill(tensor: torch.Tensor) -> None:
    if tensor.element_size() == 1:
        tensor.view(torch.uint8).fill_(0x7F if tensor.is_floating_point() else 1)
    else:
        tensor.fill_(math.nan if tensor.is_floating_point() or tensor.is_complex() else 1)
