"""The tactics of `bmm_fp8`: which can take a call, and how each runs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from disttune.integrations.compiler.modes import never_traced
from disttune.ops import native, tile_launch, tiles
from disttune.ops.linear_runner import least_lead_of_product
from disttune.ops.ready_made import ReadyMadeRunner
from disttune.spec import FALLBACK

AUTO = "auto"
CUBLAS = "cublas"
TRITON = "triton"
DEQUANTIZE = "dequantize"
SHIFT = "shift"
SHIFT_TRANSPOSED = "shift_transposed"

Tactic = str | tiles.Tile

_ALL_ROUND_TILE = tiles.Tile(64, 64, 64, warps=4, stages=6)
_CUBLAS_DRIFT = 0.06  # its fp8 kernels can read slow for a whole race, and let a losing tile lead by 3%
_SHIFTED_SCALE = 256.0  # the exponent's bias is 7 in e4m3 and 15 in float16
_SHIFTED_NAN = 480.0 / _SHIFTED_SCALE
_PLAIN_SCALES = (1e-20, 1e20)  # a BLAS may scale an operand first, and it skips the product, NaNs and all, for 0
_BLOCK_ELEMENTS = 1 << 18  # a block of `b` stays in a core's cache from its conversion to its product


class Fp8Runner(ReadyMadeRunner):
    """Takes `[a, b, a_scale, b_scale, out, backend]`, and writes the contiguous `out`."""

    version = 5  # Raise it when a tactic's code changes, since stored times then no longer hold.
    is_repeatable = True

    def get_valid_tactics(self, inputs: Sequence[Any], profile: Any, **kwargs: Any) -> list[int | Tactic]:
        a, b, *_, backend = inputs
        (batch, m, k), n = a.shape, b.shape[2]
        if a.device.type == "cpu":
            return [FALLBACK, *native.tactics(m, b.mT), SHIFT, SHIFT_TRANSPOSED]
        gpu = tiles.describe_gpu(a.device) if backend in (AUTO, TRITON) and _has_fp8(a.device) else None
        # cuBLAS takes a launch for each matrix, where converting takes four in all.
        converting = [DEQUANTIZE] if backend == AUTO and batch > 4 and _fits_cublas(a.device, k, n) else []
        return [FALLBACK, *converting, *(() if gpu is None else tiles.tactics(m, n, k, 1, gpu, batch))]

    def forward(self, inputs: Sequence[Any], *, tactic: Any = FALLBACK, **kwargs: Any) -> None:
        a, b, a_scale, b_scale, out, backend = inputs
        if tactic == FALLBACK:
            tactic = default_tactic(backend, a.device, b.shape)
        if isinstance(tactic, tiles.Tile):
            tile_launch.multiply(tactic, a, b.mT, out, scales=(a_scale, b_scale))
            increment_version(out)  # as torch's own writes do, for autograd
        elif tactic == CUBLAS:
            _cublas(a, b, a_scale, b_scale, out)
        elif tactic == DEQUANTIZE:
            _scaled_product(a.float(), b.float(), a_scale * b_scale, out)
        elif tactic in (native.NATIVE, native.PACKED):
            native.scaled_bmm(tactic, a, b.mT, a_scale.item() * b_scale.item(), out)
            increment_version(out)
        elif tactic in (SHIFT, SHIFT_TRANSPOSED):
            _in_shifted_blocks(a, b, a_scale * b_scale, out, transposed=tactic == SHIFT_TRANSPOSED)
        else:
            raise ValueError(f"bmm_fp8 has no tactic {tactic!r}")

    def at_size(self, inputs: list[Any], tactic: Any, size: int) -> Callable[[], None] | None:
        a, b, a_scale, b_scale, out, backend = inputs
        cut = [a[:, :size].contiguous(), b, a_scale, b_scale, out[:, :size].contiguous(), backend]
        return functools.partial(self.forward, cut, tactic=tactic)

    def least_lead(self, bucket: tuple[int, ...], device_type: str) -> float:
        return max(least_lead_of_product(bucket[0], device_type), _CUBLAS_DRIFT if device_type == "cuda" else 0.0)

    def host_flush(self, inputs: list[Any]) -> Callable[[], object] | None:
        return native.evictor(inputs[1])

    def is_valid(self, tactic: Any, shapes: tuple[tuple[int, ...], ...]) -> bool:
        return native.can_run(tactic)


RUNNER = Fp8Runner()


def prepare_pick(tactic: Any, inputs: Sequence[Any], *, allocates: bool) -> Callable[..., Tensor]:
    """The quickest way to run `tactic` on inputs like these, outside autocast. It takes `bmm_fp8`'s arguments."""
    a, b, *_, out, backend = inputs
    if tactic == FALLBACK:
        tactic = default_tactic(backend, a.device, b.shape)
    if tactic == DEQUANTIZE and allocates and out.dtype == torch.float32:
        return _dequantized
    return functools.partial(_run_pick, tactic, tuple(out.shape))


@never_traced
def _run_pick(tactic: Tactic, shape: tuple[int, ...], *call: Any) -> Tensor:
    a, b, a_scale, b_scale, dtype, out, backend = call
    result: Tensor = a.new_empty(shape, dtype=dtype) if out is None else out
    RUNNER.forward((a, b, a_scale, b_scale, result, backend), tactic=tactic)
    return result


@never_traced
def _dequantized(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *_: Any) -> Tensor:
    """Torch's own calls. Allocating the result first, for `_scaled_product`, costs 2% on a small weight."""
    return torch.bmm(a.float(), b.float()).mul_(a_scale * b_scale)


@functools.lru_cache(maxsize=1024)
def default_tactic(backend: str, device: torch.device, b_shape: tuple[int, ...]) -> Tactic:
    """What runs on a miss. Raises if `backend` can't take the call."""
    batch, k, n = b_shape
    cublas_fits = _fits_cublas(device, k, n)
    if backend == AUTO:
        return CUBLAS if cublas_fits else DEQUANTIZE
    if backend == DEQUANTIZE or (backend == CUBLAS and cublas_fits):
        return backend
    if backend == TRITON and _has_fp8(device) and tiles.describe_gpu(device) and batch <= tiles.MAX_BATCH:
        return _ALL_ROUND_TILE
    needs = "k and n that are multiples of 16" if backend == CUBLAS else "Triton and a batch of at most 65,535"
    raise ValueError(
        f"backend={backend!r} needs an NVIDIA GPU from Ada on, with {needs}, "
        f"but b is {list(b_shape)} on {device}: use backend='auto'"
    )


def _has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 9)


def _fits_cublas(device: torch.device, k: int, n: int) -> bool:
    return _has_fp8(device) and k % 16 == 0 and n % 16 == 0


def _cublas(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor) -> None:
    a, b, a_scale, b_scale = _aligned(a), _aligned(b.mT).mT, _aligned(a_scale), _aligned(b_scale)
    result = out if out.data_ptr() % 16 == 0 else torch.empty_like(out)
    for left, right, product in zip(a, b, result, strict=True):
        torch._scaled_mm(left, right, a_scale, b_scale, out_dtype=out.dtype, out=product)
    if result is not out:
        out.copy_(result)


def _aligned(t: Tensor) -> Tensor:
    """cuBLAS wants each row to be dense, and to start at a multiple of 16 bytes. The key doesn't say if they do."""
    fits = t.data_ptr() % 16 == 0
    if t.dim():
        between_matrices, between_rows, between_items = t.stride()
        fits &= between_items == 1 and between_rows >= t.shape[2] and between_rows % 16 == between_matrices % 16 == 0
    return t if fits else t.clone(memory_format=torch.contiguous_format)


def _scaled_product(left: Tensor, right: Tensor, scale: Tensor, out: Tensor) -> None:
    """Of float32 operands. The unscaled sums would overflow in float16, but a buffer for them costs page faults."""
    if _holds_sums(out):
        sums = out = _with_standard_strides(out)
    else:
        sums = out.new_empty(out.shape, dtype=torch.float32)
    torch.bmm(left, right, out=sums)  # autocast leaves a call with `out` alone
    torch.mul(sums, scale, out=out)


def _holds_sums(out: Tensor) -> bool:
    return out.dtype == torch.float32 and out.is_contiguous()


def _with_standard_strides(out: Tensor) -> Tensor:
    """With another stride in a dimension of 1, torch's oneDNN product is wrong, and so are later ones of that shape."""
    return out.view(-1).view(out.shape)


def _in_shifted_blocks(a: Tensor, b: Tensor, scale: Tensor, out: Tensor, *, transposed: bool) -> None:
    """Torch converts fp8 one element at a time on the CPU, which takes longer than the product."""
    batch, m, k, n = *a.shape, b.shape[2]
    columns = min(n, max(_BLOCK_ELEMENTS // k, m, 16))
    matrices = max(_BLOCK_ELEMENTS // (k * columns), 1)
    left, scale = _shifted(a), scale * _SHIFTED_SCALE**2
    factor = scale.item()
    blas_scales = _PLAIN_SCALES[0] < abs(factor) < _PLAIN_SCALES[1]
    for first in range(0, batch, matrices):
        some = slice(first, first + matrices)
        for start in range(0, n, columns):
            block = slice(start, start + columns)
            right, result = _shifted(b[some, :, block].mT), out[some, :, block]
            if transposed:
                _scaled_product(right, left[some].mT, scale, result.mT)
            elif blas_scales and _holds_sums(result):  # saves a pass over the result
                _with_standard_strides(result).baddbmm_(left[some], right.mT, beta=0, alpha=factor)
            else:
                _scaled_product(left[some], right.mT, scale, result)


def _shifted(t: Tensor) -> Tensor:
    """`t.float() / 256`: moved into a float16's place, the bits are that number exactly, unless they are NaN."""
    bits = t.view(torch.int8).to(torch.int16).mul_(1 << 7).bitwise_and_(~(1 << 14))
    values = bits.view(torch.float16).float()
    if values.amax() == _SHIFTED_NAN or values.amin() == -_SHIFTED_NAN:
        return t.float() / _SHIFTED_SCALE
    return values
