"""Whether two tensors differ by more than rounding does.

How much that is depends on the terms of a sum, and not on its result. So it is measured: the default is run again on
inputs that are perturbed in their last place, and a candidate may differ a few times as much as those probes do.

CUDA takes up to 70 ms to load each of torch's source files, so this and `poison` keep to few of them: `where` in place
of `masked_fill`, a product in place of `square`, and the medians of all but large results on the host.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

PACKED_FLOATS = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)  # compared as bytes
BF16_ROUNDOFF = 2.0**-8

RUN = 64  # neighbouring elements, which are judged together
_WHOLE_LIMIT, _RUN_LIMIT = 4, 8
_MIN_RUNS_FOR_SCALE = 8
_PIECE = 1 << 24  # an output may be a whole KV cache
_MASK_FILL = 2.0**13
_TF32_ROUNDOFF = 2.0**-11  # Triton's float32 dot rounds its operands to TF32 by default
# Sums in float32 and float64 are rounded at every step, and not just once, which takes some of their last places.
_ROUNDOFFS = {torch.float64: 2.0**-34, torch.float32: 2.0**-17, torch.float16: 2.0**-11}


def roundoff_of(dtype: torch.dtype) -> float:
    return _ROUNDOFFS.get(dtype.to_real(), BF16_ROUNDOFF)  # fp8 is a storage format, computed on in 16 bits or more


def working_roundoff(tensors: Iterable[torch.Tensor]) -> float:
    """An op may round anything on the way to the precision of its coarsest operand."""
    floats = (tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex())
    return max(map(_roundoff_in_use, floats), default=0.0)


def is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype not in PACKED_FLOATS


class Expected(NamedTuple):
    """One of the default's results."""

    values: torch.Tensor
    untouched: torch.Tensor | None = None  # where it left an argument as it was, which may hold anything

    def noise_of(self, probe: torch.Tensor) -> torch.Tensor:
        """The mean square, in each run, of how far `probe` lies from the values."""
        squares = []
        for error, _, ignored in self._pieces(probe, 0.0):
            error = torch.where(ignored, 0.0, error.nan_to_num(0.0, 0.0, 0.0))
            squares.append(_mean_products(error, error))
        return torch.cat(squares)

    def difference(self, actual: torch.Tensor, roundoff: float, noise: torch.Tensor | None = None) -> str | None:
        """How `actual` differs, or None if it matches. `noise` is a mean of `noise_of`."""
        expected = self.values
        if (actual.shape, actual.dtype, actual.device) != (expected.shape, expected.dtype, expected.device):
            return f"it is {_kind(actual)}, not {_kind(expected)}"
        got, wanted = flat(actual), flat(expected)
        if torch.equal(got.view(torch.uint8), wanted.view(torch.uint8)):
            return None
        if not is_float(wanted.dtype):
            return f"{int((got != wanted).sum())} of {wanted.numel()} elements differ"
        roundoff = max(roundoff, roundoff_of(wanted.dtype))
        limits = torch.finfo(wanted.dtype)
        smallest = limits.smallest_normal * limits.eps
        sums, worsts = [], []
        for error, size, ignored in self._pieces(actual, roundoff):
            size = torch.where(ignored & (error == 0), 0.0, size)
            worsts.append(error.abs().max())
            slope = _mean_products(error, size)
            if wanted.element_size() == 1:  # a value that lies between two fp8 numbers may land on either
                error = torch.where(error.abs() <= limits.eps * size.abs() + smallest, 0.0, error)
            sums.append(torch.stack([_mean_products(error, error), _mean_products(size, size), slope]))
        errors, sizes, slopes = torch.cat(sums, 1).to("cpu" if wanted.numel() <= _PIECE else wanted.device)
        noise = torch.zeros_like(errors) if noise is None else noise.to(errors.device)
        scores = _scores(errors, sizes, slopes, noise, roundoff, smallest)
        whole, local, scale, slope, worst = torch.stack([*scores, torch.stack(worsts).to(errors.device).max()]).tolist()
        if not (excess := max(whole, local)) <= 1:
            return f"its elements differ by up to {worst:.3g}, which is {excess:.2g} times what rounding may cause"
        return f"its elements are off by {slope:+.2%} on average" if scale > 1 else None

    def _pieces(self, actual: torch.Tensor, roundoff: float) -> Iterator[tuple[torch.Tensor, ...]]:
        """In float64: the errors, the finite values, and which of those say nothing of the others' rounding."""
        pairs = zip(flat(actual).split(_PIECE), flat(self.values).split(_PIECE), strict=True)
        for index, (got, wanted) in enumerate(pairs):
            got, wanted = got.double(), wanted.double()
            # Where the default left NaN it may have left the element unwritten, so anything goes.
            error = (got - wanted).nan_to_num(math.inf, math.inf, -math.inf)
            error = torch.where((got == wanted) | wanted.isnan(), 0.0, error)
            size = wanted.nan_to_num(0.0, 0.0, 0.0)
            magnitude = size.abs()
            untouched = None if self.untouched is None else self.untouched.reshape(-1).split(_PIECE)[index]
            largest = (magnitude if untouched is None else torch.where(untouched, 0.0, magnitude)).max()
            is_fill = magnitude >= (0.99 * largest).clamp(min=_MASK_FILL)
            error = torch.where(is_fill & (error.abs() <= _RUN_LIMIT * roundoff * magnitude), 0.0, error)
            yield error, size, is_fill if untouched is None else is_fill | untouched


def _mean_products(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return in_runs(left * right).sum(1) * (1 / RUN)


def _scores(
    errors: torch.Tensor, sizes: torch.Tensor, slopes: torch.Tensor, noise: torch.Tensor, u: float, smallest: float
) -> list[torch.Tensor]:
    """The scores of the whole, of the worst run and of the scale, and then the slope. Above 1 is a mismatch."""

    def typical(values: torch.Tensor) -> torch.Tensor:
        # A median, so that a few noisy runs can't excuse the rest.
        return values.masked_fill(sizes == 0, math.nan).nanmedian().nan_to_num(0.0)

    whole = errors.mean().sqrt() / (_WHOLE_LIMIT * (noise.mean().sqrt() + u * sizes.mean().sqrt()) + smallest)
    rounding = noise.sqrt() + u * sizes.sqrt()
    local = (errors.sqrt() / (_RUN_LIMIT * rounding + typical(rounding) + smallest)).max()
    # Rounding is scattered, so a small bias shows long before the errors are large.
    slope, doubt = typical(slopes / sizes), typical((noise.sqrt() + smallest) / sizes.sqrt())
    scale = slope.abs() / (2 * u + doubt) * ((sizes > 0).sum() >= _MIN_RUNS_FOR_SCALE)
    return [whole, local, scale, slope]


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements in order, as real numbers."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.is_nested:
        tensor = torch.cat([part.reshape(-1) for part in tensor.unbind()])
    elif tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    tensor = tensor.view(torch.uint8) if tensor.dtype in PACKED_FLOATS else tensor
    return tensor.contiguous().as_strided((tensor.numel(),), (1,))


def in_runs(values: torch.Tensor) -> torch.Tensor:
    return (torch.nn.functional.pad(values, (0, short)) if (short := -len(values) % RUN) else values).view(-1, RUN)


def _roundoff_in_use(tensor: torch.Tensor) -> float:
    if tensor.dtype == torch.float32 and torch.is_autocast_enabled(tensor.device.type):
        return roundoff_of(torch.get_autocast_dtype(tensor.device.type))
    return _TF32_ROUNDOFF if tensor.is_cuda and tensor.dtype.to_real() == torch.float32 else roundoff_of(tensor.dtype)


def _kind(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} on {tensor.device}"
