"""The products' own CPU kernel, `csrc/product.c`, as a tactic."""

import functools
import os
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from disttune.ops.native_build import Kernel, load_kernel

NATIVE = "native"

_MAX_ROWS = 512  # By here a BLAS has earned back its packing of the weight.
_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float8_e4m3fn: 3}
_NO_MEMORY = 1
_pack_call = struct.Struct("7q3Pd2Pq").pack
_is_forked = False


def _note_fork() -> None:
    """OpenMP would wait for ever for the parent's threads, even in a product that torch runs without them."""
    global _is_forked
    _is_forked = True


os.register_at_fork(after_in_child=_note_fork)


def tactics(rows: int, weight: Tensor) -> list[str]:
    """`weight` is `[..., n, k]`."""
    suits = rows <= _MAX_ROWS and weight.dtype in _TYPES and weight.stride(-1) == 1
    return [NATIVE] if suits and load_kernel() else []


def can_run(tactic: Any) -> bool:
    """False for a native pick that was tuned where there was a compiler, if there is none here."""
    return tactic != NATIVE or load_kernel() is not None


def evictor(weight: Tensor) -> Callable[[], object] | None:
    """What takes a dense `weight` out of the CPU's caches, where that can be done."""
    is_dense = weight.is_cpu and (weight.is_contiguous() or weight.mT.is_contiguous()) and weight.data_ptr()
    if not is_dense or (kernel := load_kernel()) is None or not kernel.evict(None, 0):
        return None
    return functools.partial(_evict, kernel, weight)


def _evict(kernel: Kernel, weight: Tensor) -> None:
    kernel.evict(weight.data_ptr(), weight.nbytes)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    x, (n, k) = x.contiguous(), weight.shape
    if weight.stride(1) != 1:
        weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    m, is_wide = x.shape[0], x.dtype is torch.float32
    y = x.new_empty(m, n) if is_wide else x.new_empty(m, n, dtype=torch.float32)
    _multiply(x, weight, y, (1, m, n, k, 0, weight.stride(0)), 0 if bias is None else bias.data_ptr(), 1.0)
    return y if is_wide else y.to(x.dtype)


def scaled_bmm(a: Tensor, weight: Tensor, scale: float, out: Tensor) -> None:
    """Writes `a @ weight.mT`, times `scale`, to the contiguous `out`."""
    a, (batch, n, k) = a.contiguous(), weight.shape
    if weight.stride(2) != 1:
        weight = weight.contiguous()
    y = out if out.dtype is torch.float32 else torch.empty_like(out, dtype=torch.float32)
    sizes = batch, a.shape[1], n, k, *weight.stride()[:2]
    _multiply(a, weight, y, sizes, 0, scale)
    if y is not out:
        out.copy_(y)


def _multiply(x: Tensor, weight: Tensor, y: Tensor, sizes: tuple[int, ...], bias_address: int, scale: float) -> None:
    """The arguments go packed, because ctypes takes time for each."""
    if not x.is_cpu or x.dtype not in _TYPES:  # only a pin leads here
        raise ValueError(f"the native tactic can't take {x.dtype} on {x.device}")
    if (kernel := load_kernel()) is None:
        raise RuntimeError("the native tactic couldn't be built here")
    operands = x.data_ptr(), weight.data_ptr(), bias_address, scale, y.data_ptr()
    threads = 1 if _is_forked else torch.get_num_threads()
    if failure := kernel.product(_pack_call(_TYPES[x.dtype], *sizes, *operands, kernel.team, threads)):
        if failure == _NO_MEMORY:
            raise MemoryError("the native tactic has no memory for its operands in float32")
        raise RuntimeError("the native tactic got a tensor that is empty, or has no memory of its own")
