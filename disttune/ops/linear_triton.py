"""The Triton kernels of `linear`. Importing this module needs Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disttune.ops.linear_tiles import Tile

_SUM_BLOCK = 256
_FUSED = {"enable_fp_fusion": True}  # Left unsaid, it draws a warning from Triton 3.9 that the default will change.


# M and the split stay out of the compiled code, so that one binary serves every bucket and every `split_k`.
# No argument is annotated `int`: Triton would stop specialising a stride of 1, and with it vectorising the loads.
@triton.jit(do_not_specialize=["M", "steps"])
def product_kernel(
    X: tl.tensor,
    W: tl.tensor,
    Bias: tl.tensor,
    Y: tl.tensor,
    Partials: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stride_wn: tl.tensor,
    stride_wk: tl.tensor,
    steps: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    # Programs that run together cover a band of eight tiles' rows, and so share their operands in L2.
    band_size = 8 * tl.cdiv(N, BN)
    band_start = tl.program_id(0) // band_size * 8
    band_height = tl.minimum(tl.cdiv(M, BM) - band_start, 8)
    place = tl.program_id(0) % band_size
    part, parts = tl.program_id(1), tl.num_programs(1)

    # Indexes are widened before they meet a stride: any operand may hold more than 2**31 elements.
    rows = (band_start + place % band_height) * BM + tl.arange(0, BM)
    columns = place // band_height * BN + tl.arange(0, BN)
    terms = tl.arange(0, BK)
    first = part * steps * BK
    wide_rows, wide_columns, wide_terms = rows.to(tl.int64), columns.to(tl.int64), (first + terms).to(tl.int64)
    x = X + wide_rows[:, None] * K + wide_terms[None, :]
    w = W + wide_columns[None, :] * stride_wn + wide_terms[:, None] * stride_wk
    in_rows, in_columns = rows[:, None] < M, columns[None, :] < N

    total = tl.zeros((BM, BN), tl.float32)
    for step in range(steps):
        left = K - first - step * BK
        x_tile = tl.load(x, mask=in_rows & (terms[None, :] < left), other=0.0)
        w_tile = tl.load(w, mask=in_columns & (terms[:, None] < left), other=0.0)
        total = tl.dot(x_tile, w_tile, total, input_precision="ieee")
        x += BK
        w += BK * tl.cast(stride_wk, tl.int64)

    if parts == 1:
        if Bias is not None:
            total += tl.load(Bias + columns[None, :], mask=in_columns, other=0.0).to(tl.float32)
        y = Y + wide_rows[:, None] * N + columns[None, :]
        tl.store(y, total.to(Y.dtype.element_ty), mask=in_rows & in_columns)
    else:
        partial = Partials + (wide_rows[:, None] * parts + part) * N + columns[None, :]
        tl.store(partial, total, mask=in_rows & in_columns)


@triton.jit
def sum_kernel(
    Partials: tl.tensor, Bias: tl.tensor, Y: tl.tensor, N: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    blocks = tl.cdiv(N, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < N

    # A second pass in a fixed order, where atomic adds would give other bits on each run.
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(Partials + (row * PARTS + part) * N + columns, mask=inside, other=0.0)
    if Bias is not None:
        total += tl.load(Bias + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(Y + row * N + columns, total.to(Y.dtype.element_ty), mask=inside)


def run(tile: Tile, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    m, (n, k), parts = x.shape[0], weight.shape, tile.split_k
    x = x.contiguous()
    bias = None if bias is None else bias.contiguous()
    y = x.new_empty(m, n)
    partials = x.new_empty((m, parts, n) if parts > 1 else (0,), dtype=torch.float32)

    grid = (_ceil_div(m, tile.m) * _ceil_div(n, tile.n), parts)
    arguments = (x, weight, bias, y, partials, m, n, k, *weight.stride(), _ceil_div(k, tile.k * parts))
    options = {"num_warps": tile.warps, "num_stages": tile.stages, **_FUSED}
    with torch.cuda.device_of(x):  # Triton launches on the current device, wherever the tensors are.
        product_kernel[grid](*arguments, tile.m, tile.n, tile.k, **options)
        if parts > 1:
            sum_kernel[(m * _ceil_div(n, _SUM_BLOCK),)](partials, bias, y, n, parts, _SUM_BLOCK, num_warps=2, **_FUSED)
    return y


def _ceil_div(a: int, b: int) -> int:
    # `triton.cdiv` goes through a wrapper that costs microseconds on every launch.
    return -(-a // b)
