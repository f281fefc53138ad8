"""Takes the right answer out of memory before a check, so that a missing write shows."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from disttune.verify.compare import is_float, roundoff_of

_PIECE = 1 << 24
_NEAR = 8  # roundoffs
_FAR = 4  # typical sizes
_FREE_BLOCKS = 2
_STRAY_ZEROS = 1e-4  # the share of a result that may be exactly zero by chance
_MIN_ROW = 8  # all of a shorter row may be nearly unchanged by chance
_DYNAMO = "torch._dynamo.eval_frame"


def poisoned(before: torch.Tensor, after: torch.Tensor, dtype: torch.dtype, roundoff: float) -> torch.Tensor | None:
    """Other starting bits for the elements that would pass unwritten, if there are such."""
    if not before.numel():
        return None
    dtype = dtype.to_real()
    if is_float(dtype):
        return _poisoned_floats(before, after, dtype, _NEAR * max(roundoff, roundoff_of(dtype)))
    if not bool((unchanged := after == before).any()):
        return None
    result = before.clone(memory_format=torch.contiguous_format)
    for bits, mask in zip(_in_pieces(result, 1), _in_pieces(unchanged, 1), strict=True):
        # Towards zero, so that an index stays in range and a packed float stays a number.
        step, size = (8, bits & 0x7F) if dtype.is_floating_point else (1, bits)
        bits.copy_(torch.where(mask, torch.where(size >= step, bits - step, bits + step), bits))
    return result


def _poisoned_floats(
    before: torch.Tensor, after: torch.Tensor, dtype: torch.dtype, tolerance: float
) -> torch.Tensor | None:
    limits, wide = torch.finfo(dtype), torch.float64 if dtype == torch.float64 else torch.float32
    width = next((size for size in reversed(before.shape) if size > 1), 1)
    width = width if width <= _PIECE else 1
    step = limits.eps if dtype.itemsize == 1 else 0.0
    result, counts = before.clone(memory_format=torch.contiguous_format), []
    for old, new in zip(_in_pieces(result, width), _in_pieces(after, width), strict=True):
        wanted, unchanged = new.view(dtype).to(wide), old == new
        size = wanted.abs().nan_to_num(0.0, 0.0, 0.0)
        # The geometric mean, which neither outliers nor what an unwritten element happens to hold can sway much.
        typical = torch.where(unchanged | (size == 0), math.nan, size).log().nanmean().exp()
        typical = torch.where(typical.isnan(), torch.where(size == 0, math.nan, size).log().nanmean().exp(), typical)
        typical = typical.nan_to_num(1.0).clamp(max=limits.max)
        allowed = size * (tolerance + step) + (2 * tolerance * typical + limits.smallest_normal * limits.eps)
        near = unchanged | ((old.view(dtype).to(wide) - wanted).abs() <= allowed)
        counts.append(torch.stack([mask.sum() for mask in (unchanged, unchanged & (old == 0), near, near.all(1))]))
        # So far from the answer that a single such element shows, but within the sizes that the op is seen to take.
        far, largest = _FAR * typical, size.max().clamp(min=typical)
        other = torch.where(size > (2 * far).clamp(max=largest / 2), size / 2, (size + far).clamp(max=largest))
        old.copy_(torch.where(near, other.copysign(wanted).to(dtype).view(old.dtype), old))
    same, zeros, close, close_rows = torch.stack(counts).sum(0).tolist()
    # An update in place leaves a few elements alone, or nearly, by chance. It should start from the caller's values.
    by_rounding = 4 * limits.eps if dtype in (torch.float16, torch.bfloat16, torch.float32) else 0.0
    shares = (same, by_rounding), (zeros, _STRAY_ZEROS), (close, 4 * tolerance)
    is_stale = any(count > share * before.numel() for count, share in shares) or (close_rows and width >= _MIN_ROW)
    return result if is_stale else None


def _in_pieces(tensor: torch.Tensor, width: int) -> tuple[torch.Tensor, ...]:
    return tensor.reshape(-1, width).split(_PIECE // width)


@contextmanager
def dirty_allocations() -> Iterator[None]:
    """Fills new, uninitialised tensors. Otherwise they tend to reuse the memory of the last right answer.

    Under a mode, a compiled function is compiled anew, into other code than was timed. So the mode ends where the
    first one is entered, which only a profile function can see.
    """
    mode, may_be_compiled = _DirtyAllocations(), _DYNAMO in sys.modules
    if may_be_compiled and sys.getprofile() is not None:  # there is room for one
        yield
        return

    def watch(frame: FrameType, event: str, _: object) -> None:
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals.get("__name__") == _DYNAMO:
            sys.setprofile(None)
            mode.leave()

    mode.__enter__()
    try:
        if may_be_compiled:
            sys.setprofile(watch)
        yield
    finally:
        if sys.getprofile() is watch:
            sys.setprofile(None)
        mode.leave()


class _DirtyAllocations(TorchFunctionMode):
    _ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, torch.empty_permuted, torch.Tensor.new_empty)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():  # this launch is the first to import the compiler
            return result
        if func in self._ALLOCATORS and result.layout is torch.strided and not result.is_quantized:
            _fill(result.data)
        return result

    def leave(self) -> None:
        """From anywhere in the stack, as the tactic may have entered modes of its own."""
        modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        for mode in reversed(modes):
            if mode is not self:
                torch._C._push_on_torch_function_stack(mode)


def dirty_free_memory(sizes: list[tuple[int, torch.device]]) -> None:
    """The mode can't see into C++ or a custom op, so this fills the blocks that the allocator will hand out next."""
    # All at once, or each would be the same block. 0xFF is NaN in every float format that has infinities, and in e4m3.
    blocks = [torch.full((size,), 0xFF, dtype=torch.uint8, device=device) for size, device in sizes * _FREE_BLOCKS]
    blocks.clear()


def _fill(tensor: torch.Tensor) -> None:
    if tensor.element_size() == 1:
        tensor.view(torch.uint8).fill_(0x7F if tensor.is_floating_point() else 1)
    else:
        tensor.fill_(math.nan if tensor.is_floating_point() or tensor.is_complex() else 1)
