"""Whether two results differ by more than honest rounding."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

PACKED_FLOATS = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)  # compared as bytes

_CHUNK = 1 << 24
_MASK_FILL = 1e4
_MIN_LINE = 16  # a row or column with fewer elements has no scale of its own
_BF16_TOLERANCE = 2**-5
_TF32_TOLERANCE = 5e-3  # Triton's float32 dot rounds its operands to TF32 by default
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2**-7, torch.bfloat16: _BF16_TOLERANCE}


def working_tolerance(tensors: Iterable[torch.Tensor]) -> float:
    """An op may round anything on the way to the precision of its coarsest operand."""
    return max((_tolerance(tensor) for tensor in tensors if tensor.is_floating_point()), default=0.0)


class Margin:
    """How far a result may lie from the floating-point values `expected`."""

    def __init__(self, expected: torch.Tensor, tolerance: float) -> None:
        limits = torch.finfo(expected.dtype)
        self.tolerance = max(tolerance, _tolerance(expected))
        # A value that lies between two fp8 numbers may land on either.
        self.step = limits.eps if expected.element_size() == 1 else 0.0
        self.smallest = limits.smallest_normal * limits.eps
        self.wide = torch.float64 if expected.dtype == torch.float64 else torch.float32

    def around(self, wanted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For one of `in_pieces`, in the wide dtype: each element's allowed error, its size, and the typical size."""
        size = wanted.abs().nan_to_num(0.0, 0.0, 0.0)
        # Sums that cancel err in proportion to their terms, for which the typical element stands in.
        typical = _typical(size)
        return size * (self.tolerance + self.step) + (typical * self.tolerance + self.smallest), size, typical


def row_width(shape: Iterable[int]) -> int:
    width = next((size for size in reversed(tuple(shape)) if size > 1), 1)
    return width if width <= _CHUNK else 1


def in_pieces(tensor: torch.Tensor, width: int) -> tuple[torch.Tensor, ...]:
    """As matrices that are small enough to work on: an output may be a whole KV cache."""
    return tensor.reshape(-1, width).split(_CHUNK // width)


def difference(actual: Any, expected: Any, tolerance: float) -> str | None:
    """How `actual` differs, or None if it matches. Objects that aren't data aren't compared."""
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray) and expected.dtype.kind in "biufc":
        actual, expected = torch.tensor(actual), torch.tensor(expected)
    if isinstance(expected, torch.Tensor):
        if not isinstance(actual, torch.Tensor):
            return f"it is {type(actual).__name__}, not a tensor"
        return _tensor_difference(actual, expected, tolerance)
    if _is_record(expected):
        if type(actual) is not type(expected):
            return f"it is {type(actual).__name__}, not {type(expected).__name__}"
        actual, expected = fields_of(actual), fields_of(expected)
    if isinstance(expected, dict):
        if not isinstance(actual, dict) or actual.keys() != expected.keys():
            return "it has other keys"
        actual, expected = [actual[name] for name in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        if not isinstance(actual, list | tuple) or len(actual) != len(expected):
            return f"it doesn't have {len(expected)} items"
        found = ((i, difference(a, e, tolerance)) for i, (a, e) in enumerate(zip(actual, expected, strict=True)))
        return next((f"in item {index}, {text}" for index, text in found if text), None)
    if isinstance(expected, float) and isinstance(actual, int | float):
        matches = math.isnan(expected) or math.isclose(actual, expected, rel_tol=max(tolerance, 1e-9))
    else:
        matches = not is_data(expected) or (is_data(actual) and _is_scalar(actual) and bool(actual == expected))
    return None if matches else f"it is {actual!r}, not {expected!r}"


def is_data(value: Any) -> bool:
    """Whether `difference` has anything to compare in `value`."""
    value = fields_of(value) if _is_record(value) else value
    if isinstance(value, list | tuple | dict):
        return any(map(is_data, value.values() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    return isinstance(value, torch.Tensor) or _is_scalar(value)


def is_all_nan(value: Any) -> bool:
    """Whether all the data in `value` is NaN, which anything would match."""
    value = fields_of(value) if _is_record(value) else value
    if isinstance(value, list | tuple | dict):
        return all(map(is_all_nan, filter(is_data, value.values() if isinstance(value, dict) else value)))
    if isinstance(value, torch.Tensor):
        flat = _flat(value)
        return flat.numel() > 0 and all(bool(part.float().isnan().all()) for part in (flat[:1], *flat.split(_CHUNK)))
    return isinstance(value, float) and math.isnan(value)


def fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record) if field.compare}


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | complex | str | bytes | np.number | np.bool_)


def _tolerance(tensor: torch.Tensor) -> float:
    if tensor.dtype == torch.float32 and tensor.is_cuda:
        return _TF32_TOLERANCE
    return _TOLERANCES.get(tensor.dtype, _BF16_TOLERANCE)  # fp8 is a storage format, computed on in 16 bits or more


def _tensor_difference(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> str | None:
    if (actual.shape, actual.dtype, actual.device) != (expected.shape, expected.dtype, expected.device):
        return f"it is {_kind(actual)}, not {_kind(expected)}"
    width = row_width(expected.shape)
    actual, expected = _flat(actual), _flat(expected)
    if not expected.is_floating_point():
        wrong = int((actual != expected).sum())
        return f"{wrong} of {expected.numel()} elements differ" if wrong else None
    if not expected.numel():
        return None
    margin = Margin(expected, tolerance)
    wrong, worst, error_squares = 0, 0.0, 0.0
    for got, wanted in zip(in_pieces(actual, width), in_pieces(expected, width), strict=True):
        got, wanted = got.to(margin.wide), wanted.to(margin.wide)
        # Where the fallback left NaN it may have left the element unwritten, so anything goes.
        error = (got - wanted).abs().nan_to_num(math.inf, math.inf).masked_fill((got == wanted) | wanted.isnan(), 0.0)
        allowed, size, typical = margin.around(wanted)
        relative = (error / (size + typical + margin.smallest)).double()
        count, largest, squares = torch.stack([(error > allowed).sum(), error.max(), relative.square().sum()]).tolist()
        wrong, worst = wrong + int(count), max(worst, largest)
        error_squares += squares
    if wrong:
        return f"{wrong} of {expected.numel()} elements differ, by up to {worst:.3g}"
    # Rounding is scattered, so on average it stays well inside the limit for one element. A bias doesn't.
    overall = math.sqrt(error_squares / expected.numel())
    if expected.numel() >= 64 and overall > (margin.tolerance + margin.step) / 3:
        return f"its elements are off by {2 * overall:.2%} on average"
    return None


def _typical(size: torch.Tensor) -> torch.Tensor:
    """The root mean square, without outliers and a mask's huge fill values, which would excuse everything.

    A row or column that is larger throughout, as an outlier token's is, was summed from larger terms, and gets more.
    """
    size = size.masked_fill((size >= _MASK_FILL) & (size == size.max()), 0.0)
    counted, logs = size > 0, size.log().nan_to_num(neginf=0.0)
    nonzero = counted.sum().clamp(min=1)
    mean_log = logs.sum() / nonzero
    geometric = mean_log.exp()
    ordinary = size.masked_fill(size > 1e3 * geometric, 0.0) / geometric
    overall = (ordinary.square().sum() / nonzero).sqrt() * geometric

    def excess(dim: int) -> torch.Tensor:
        count = counted.sum(dim, keepdim=True)
        return torch.where(count >= _MIN_LINE, logs.sum(dim, keepdim=True) / count - mean_log, 0.0).clamp(min=0.0)

    # The geometric mean ignores a line's single outliers. For normal values it is half the root mean square.
    above = excess(0) + excess(1)
    return torch.where(above > math.log(2), torch.maximum(overall, 2 * geometric * above.exp()), overall)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype in PACKED_FLOATS:
        tensor = tensor.view(torch.uint8)
    return tensor.reshape(-1)


def _kind(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} on {tensor.device}"
