"""Running one tile on a product's operands."""

import functools
from types import ModuleType

import torch
from torch import Tensor

from disttune.ops.tiles import Tile

_SUM_BLOCK = 256
_PREFETCH_LINES = (4 << 20) // 128  # what memory delivers while a kernel starts; more only delays the real loads
_FUSED = {"enable_fp_fusion": True}  # Left unsaid, it draws a warning from Triton 3.9 that the default will change.


def multiply(
    tile: Tile,
    x: Tensor,
    weight: Tensor,
    y: Tensor,
    *,
    bias: Tensor | None = None,
    scales: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
) -> None:
    """Write `x @ weight.mT`, scaled or with a bias, to the contiguous `y`. All three are matrices, or batches."""
    *outer, n, k = weight.shape
    batch, m, parts = outer[0] if outer else 1, x.shape[-2], tile.split_k
    strides = weight.stride() if outer else (0, *weight.stride())
    x = x.contiguous()
    bias = None if bias is None else bias.contiguous()
    partials = x.new_empty((batch * m, parts, n) if parts > 1 else (0,), dtype=torch.float32)

    steps, overlap = _ceil_div(k, tile.k * parts), can_overlap(x.device)
    lines = 0
    if m <= tile.m and strides[2] == 1:
        lines = min(_ceil_div(steps * tile.k * x.element_size(), 128), _PREFETCH_LINES // (batch * n * parts))
    grid = (_ceil_div(m, tile.m) * _ceil_div(n, tile.n), parts, batch)
    arguments = (x, weight, bias, *scales, y, partials, m, n, k, *strides, steps, lines)
    constants = (tile.m, tile.n, tile.k, tile.method, 32 * tile.warps, overlap)
    kernels, options = _kernels(), {"launch_pdl": overlap, **_FUSED}
    with torch.cuda.device_of(x):  # Triton launches on the current device, wherever the tensors are.
        kernels.product_kernel[grid](*arguments, *constants, num_warps=tile.warps, num_stages=tile.stages, **options)
        if parts > 1:
            blocks = batch * m * _ceil_div(n, _SUM_BLOCK)
            kernels.sum_kernel[(blocks,)](partials, bias, y, n, parts, _SUM_BLOCK, overlap, num_warps=2, **options)


@functools.cache
def can_overlap(device: torch.device) -> bool:
    """Whether the device has programmatic dependent launch."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@functools.cache
def _kernels() -> ModuleType:
    from disttune.ops import tile_kernels  # Triton is optional, and slow to import.

    return tile_kernels


def _ceil_div(a: int, b: int) -> int:
    # `triton.cdiv` goes through a wrapper that costs microseconds on every launch.
    return -(-a // b)
