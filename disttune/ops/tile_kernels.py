"""The Triton kernels of the products. Importing this module needs Triton.

From Hopper on, each may start before the previous kernel has ended. Until `gdc_wait` it must neither load nor store.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

LINE_BYTES = tl.constexpr(128)


@triton.jit
def _prefetch(
    W: tl.tensor,
    stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    lines: tl.tensor,
    THREADS: tl.constexpr,
) -> None:
    """Has L2 fetch the first `lines` of each row. L2 is coherent, so an earlier kernel may still be writing them."""
    per_line: tl.constexpr = LINE_BYTES * 8 // W.dtype.element_ty.primitive_bitwidth
    for start in range(0, height * lines, THREADS):
        line = tl.minimum(start + tl.arange(0, THREADS), height * lines - 1)
        address = W + (line // lines).to(tl.int64) * stride + tl.minimum(line % lines * per_line, width - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [address], tl.int32, is_pure=False, pack=1)


@triton.jit
def _load(
    base: tl.tensor, index: tl.tensor, count: tl.tensor, stride: tl.tensor, offsets: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    # Indexes are widened before they meet a stride: any operand may hold more than 2**31 elements.
    return tl.load(base + index.to(tl.int64) * stride + offsets, mask=(index < count) & inside, other=0.0)


@triton.jit
def _inner_sum(
    X: tl.tensor,
    W: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stride_wn: tl.tensor,
    stride_wk: tl.tensor,
    width: tl.tensor,
    steps: tl.tensor,
    BK: tl.constexpr,
    METHOD: tl.constexpr,
) -> tl.tensor:
    """The first `width` terms of `X[rows] @ W[columns].T`, in float32."""
    terms = tl.arange(0, BK)
    if METHOD == "fma":
        rows, columns = rows[:, None, None], columns[None, :, None]
        x_terms, w_terms = terms[None, None, :], terms[None, None, :]
        total = tl.zeros((rows.shape[0], columns.shape[1], BK), tl.float32)
    elif METHOD == "swapped":
        rows, columns, x_terms, w_terms = rows[None, :], columns[:, None], terms[:, None], terms[None, :]
        total = tl.zeros((columns.shape[0], rows.shape[1]), tl.float32)
    else:
        rows, columns, x_terms, w_terms = rows[:, None], columns[None, :], terms[None, :], terms[:, None]
        total = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)

    # Hopper adds fp8 products with few bits, so each step's sum is moved to float32.
    imprecise: tl.constexpr = BK if W.dtype.element_ty.primitive_bitwidth == 8 else 0
    for step in tl.range(steps, loop_unroll_factor=2 if METHOD == "fma" else None):
        done = step * BK
        w = _load(W, columns, N, stride_wn, (done + w_terms).to(tl.int64) * stride_wk, w_terms < width - done)
        x = _load(X, rows, M, K, done + x_terms, x_terms < width - done)
        if METHOD == "fma":
            total += w.to(tl.float32) * x.to(tl.float32)
        elif METHOD == "swapped":
            total = tl.dot(w, x, total, input_precision="ieee", max_num_imprecise_acc=imprecise)
        else:
            total = tl.dot(x, w, total, input_precision="ieee", max_num_imprecise_acc=imprecise)

    if METHOD == "fma":
        total = tl.sum(total, 2)
    elif METHOD == "swapped":
        total = tl.trans(total)
    return total


# M and the split stay out of the compiled code, so that one binary serves every bucket and every `split_k`.
# No argument is annotated `int`: Triton would stop specialising a stride of 1, and with it vectorising the loads.
@triton.jit(do_not_specialize=["M", "steps", "lines"], do_not_specialize_on_alignment=["XScale", "WScale"])
def product_kernel(
    X: tl.tensor,
    W: tl.tensor,
    Bias: tl.tensor,
    XScale: tl.tensor,
    WScale: tl.tensor,
    Y: tl.tensor,
    Partials: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stride_wb: tl.tensor,
    stride_wn: tl.tensor,
    stride_wk: tl.tensor,
    steps: tl.tensor,
    lines: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    METHOD: tl.constexpr,
    THREADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if BM < 32:
        row_tile, column_tile = tl.program_id(0) // tl.cdiv(N, BN), tl.program_id(0) % tl.cdiv(N, BN)
    else:
        # Programs that run together cover a band of eight tiles' rows, and so share their operands in L2.
        band_size = 8 * tl.cdiv(N, BN)
        band_start = tl.program_id(0) // band_size * 8
        band_height = tl.minimum(tl.cdiv(M, BM) - band_start, 8)
        place = tl.program_id(0) % band_size
        row_tile, column_tile = band_start + place % band_height, place // band_height
    part, parts, matrix = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    rows, columns = row_tile * BM + tl.arange(0, BM), column_tile * BN + tl.arange(0, BN)
    first = part * steps * BK
    X += matrix * M * K + first
    W += matrix * stride_wb + first.to(tl.int64) * stride_wk

    if OVERLAP:
        height = tl.where(first < K, tl.minimum(N - column_tile * BN, BN), 0)
        _prefetch(W + (column_tile * BN).to(tl.int64) * stride_wn, stride_wn, height, K - first, lines, THREADS)
        gdc_wait()
        gdc_launch_dependents()

    if XScale is not None:
        scale = tl.load(XScale).to(tl.float32) * tl.load(WScale).to(tl.float32)
    total = _inner_sum(X, W, rows, columns, M, N, K, stride_wn, stride_wk, K - first, steps, BK, METHOD)
    if XScale is not None:
        total *= scale

    inside = (rows[:, None] < M) & (columns[None, :] < N)
    rows_of_all = matrix * M + rows[:, None]
    if parts == 1:
        if Bias is not None:
            total += tl.load(Bias + columns[None, :], mask=columns[None, :] < N, other=0.0).to(tl.float32)
        tl.store(Y + rows_of_all * N + columns[None, :], total.to(Y.dtype.element_ty), mask=inside)
    else:
        tl.store(Partials + (rows_of_all * parts + part) * N + columns[None, :], total, mask=inside)


@triton.jit
def sum_kernel(
    Partials: tl.tensor,
    Bias: tl.tensor,
    Y: tl.tensor,
    N: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    blocks = tl.cdiv(N, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < N
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()

    # A second pass in a fixed order, where atomic adds would give other bits on each run.
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(Partials + (row * PARTS + part) * N + columns, mask=inside, other=0.0)
    if Bias is not None:
        total += tl.load(Bias + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(Y + row * N + columns, total.to(Y.dtype.element_ty), mask=inside)
