"""The compiled CPU tactics: both forms of the products' own kernel, and a direct call of torch's BLAS."""

import ctypes
import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from disttune.ops import extensions

NATIVE = "native"
PACKED = "native_packed"
BLAS = "blas"
TACTICS = (NATIVE, PACKED, BLAS)

_MIN_PACKED_ROWS = 9  # Fewer would leave half of a vector empty, so they take the plain form.
_MAX_ROWS = 512  # By here a BLAS has earned back its packing of the weight.
_MAX_BLAS_TERMS = 1 << 27  # A longer product gains under 1%, and racing the two would take many samples.
_MAX_INT = (1 << 31) - 1
_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float8_e4m3fn: 3}
_HEADERS = ("product.h", "blocks.h", "dots.h", "panels.h", "vectors.h", "references.h")
_FILES = ("product.c", "blas.c", "product_module.c", *_HEADERS)
_FLAGS = ("-O3", "-ffp-contract=fast")  # GCC's -O2 gives little more than half the speed
_TEAM_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
_TEAM = (ctypes.c_void_p * len(_TEAM_FUNCTIONS))()
_is_forked = False

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def _note_fork() -> None:
    """OpenMP would wait for ever for the parent's threads, even in a product that torch runs without them."""
    global _is_forked
    _is_forked = True


os.register_at_fork(after_in_child=_note_fork)


@functools.cache
def load_kernel(target: str = "-march=native") -> ModuleType | None:
    """Builds it once. Where that fails it warns, and returns None."""
    recipe = extensions.Recipe("product", "c", _FILES, (*_FLAGS, target))
    try:
        return extensions.load(recipe)
    except extensions.BUILD_ERRORS as error:
        extensions.warn_unbuilt(recipe, "the native CPU tactic of disttune.ops, so torch's routines are used", error)
        return None


@functools.cache
def find_team() -> int:
    """The address of a `Team` from torch's OpenMP, or 0. A second pool of threads would fight torch's for cores."""
    library = ctypes.CDLL(torch._C.__file__)
    if not all(hasattr(library, name) for name in _TEAM_FUNCTIONS):
        return 0
    _TEAM[:] = [ctypes.cast(getattr(library, name), ctypes.c_void_p) for name in _TEAM_FUNCTIONS]
    return ctypes.addressof(_TEAM)


@functools.cache
def find_sgemm() -> int:
    """The address of the `sgemm_` that torch calls, or 0."""
    sgemm = getattr(ctypes.CDLL(torch._C.__file__), "sgemm_", None)
    return 0 if sgemm is None else ctypes.cast(sgemm, ctypes.c_void_p).value or 0


def is_transposed(weight: Tensor) -> bool:
    """Whether an `[n, k]` weight is stored as `[k, n]`."""
    return weight.dim() == 2 and weight.stride(0) == 1 and weight.stride(1) != 1 and min(weight.shape) > 1


def tactics(rows: int, weight: Tensor) -> list[str]:
    """`weight` is `[..., n, k]`."""
    if weight.dtype not in _TYPES or not (weight.stride(-1) == 1 or is_transposed(weight)):
        return []
    suits = {
        NATIVE: rows <= _MAX_ROWS,
        PACKED: _MIN_PACKED_ROWS <= rows <= _MAX_ROWS and not is_transposed(weight),
        BLAS: rows * weight.numel() <= _MAX_BLAS_TERMS and _fits_blas(rows, weight),
    }
    return [tactic for tactic in TACTICS if suits[tactic] and load_kernel()]


def _fits_blas(rows: int, weight: Tensor) -> bool:
    stored = weight.mT if is_transposed(weight) else weight
    (count, length), row_stride = stored.shape[-2:], stored.stride(-2)
    has_sgemm = weight.is_cpu and weight.dtype is torch.float32 and find_sgemm() != 0
    return has_sgemm and length <= row_stride and max(rows, count, row_stride) <= _MAX_INT


def can_run(tactic: Any) -> bool:
    """False for a native pick that was tuned where there was a compiler, if there is none here."""
    return tactic not in TACTICS or load_kernel() is not None


def evictor(weight: Tensor) -> Callable[[], object] | None:
    """What takes a dense `weight` out of the CPU's caches, where that can be done."""
    is_dense = weight.is_cpu and (weight.is_contiguous() or weight.mT.is_contiguous()) and weight.data_ptr()
    if not is_dense or (kernel := load_kernel()) is None or not kernel.evict(0, 0):
        return None
    return functools.partial(_evict, kernel, weight)


def _evict(kernel: ModuleType, weight: Tensor) -> None:
    kernel.evict(weight.data_ptr(), weight.nbytes)


def linear(tactic: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return prepare_linear(tactic, x, weight, bias)(x, weight, bias)


def prepare_linear(tactic: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Product:
    """`linear` for tensors with exactly these sizes, strides and dtypes, which it doesn't check again."""
    (n, k), transposed = weight.shape, is_transposed(weight)
    row_stride, column_stride = weight.stride()[:: -1 if transposed else 1]  # as it is stored
    if not x.is_contiguous() or (column_stride != 1 and k > 1) or (bias is not None and not bias.is_contiguous()):
        return functools.partial(_on_copies, tactic)
    shape, strides, m = [n], [1], 1
    for size in x.shape[-2::-1]:
        shape, strides, m = [size, *shape], [m * n, *strides], m * size
    if tactic == BLAS and not _fits_blas(m, weight):
        return torch._C._nn.linear
    allocate = functools.partial(_empty_strided_cpu, tuple(shape), tuple(strides), torch.float32)
    product = _prepare(tactic, x, (1, m, n, k, 0, row_stride), 1.0, allocate, transposed)
    return product if x.dtype is torch.float32 else lambda x, weight, bias: product(x, weight, bias).to(x.dtype)


def _on_copies(tactic: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = weight if weight.stride(1) == 1 or is_transposed(weight) else weight.contiguous()
    return linear(tactic, x.contiguous(), weight, None if bias is None else bias.contiguous())


def scaled_bmm(tactic: str, a: Tensor, weight: Tensor, scale: float, out: Tensor) -> None:
    """Writes `a @ weight.mT`, times `scale`, to the contiguous `out`."""
    a, (batch, n, k) = a.contiguous(), weight.shape
    if weight.stride(2) != 1:
        weight = weight.contiguous()
    y = out if out.dtype is torch.float32 else torch.empty_like(out, dtype=torch.float32)
    _prepare(tactic, a, (batch, a.shape[1], n, k, *weight.stride()[:2]), scale, lambda: y)(a, weight, None)
    if y is not out:
        out.copy_(y)


def _prepare(
    tactic: str,
    x: Tensor,
    sizes: tuple[int, ...],
    scale: float,
    allocate: Callable[[], Tensor],
    transposed: bool = False,
) -> Product:
    """`sizes` are the batch, m, n and k, and the weight's strides between matrices and between rows."""
    if not x.is_cpu or x.dtype not in _TYPES:  # only a pin leads here
        raise ValueError(f"the native tactic can't take {x.dtype} on {x.device}")
    if (kernel := load_kernel()) is None:
        raise RuntimeError("the native tactic couldn't be built here")
    packs = tactic == PACKED and sizes[1] >= _MIN_PACKED_ROWS and not transposed
    sgemm = find_sgemm() if tactic == BLAS else 0
    plan = sgemm, packs, transposed, _TYPES[x.dtype], *sizes, scale, find_team(), _count_threads, allocate
    return functools.partial(kernel.multiply, plan)


def _count_threads() -> int:
    """On a new thread, asking torch also makes it tell its BLAS."""
    return 1 if _is_forked else torch.get_num_threads()
