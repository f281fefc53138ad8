"""The inputs on which a bucket is measured."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from disttune.spec.config import TuningConfig
from disttune.spec.memory import bits_of, copy_of, rewind_version, storage_of, tensors_held_by, version_of, write_bits
from disttune.spec.profile import FakeTensor
from disttune.spec.space import Shapes

_ALIGNMENT = 128  # elements. A larger gap is cut to one with the same remainder


def stride_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The dimensions from the outermost in memory to the innermost."""
    dims = range(tensor.dim())
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return tuple(dims)
    strides, shape = tensor.stride(), tensor.shape
    # A dimension of size 1 has the same stride as the one just outside it.
    return tuple(sorted(dims, key=lambda dim: (-strides[dim], shape[dim] == 1)))


def has_gaps(tensor: torch.Tensor, shape: Sequence[int]) -> bool:
    """Whether, at `shape`, it skips or repeats memory, as a slice of columns or an expanded tensor does."""
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return False
    dense = 1
    for dim in reversed(stride_order(tensor)):
        if min(tensor.shape[dim], shape[dim]) > 1 and tensor.stride(dim) != dense:
            return True
        dense *= tensor.shape[dim]
    return False


def tensor_text(value: torch.Tensor | FakeTensor, shape: Sequence[int], *, takes_gaps: bool = False) -> str:
    """What a key has of a tensor at `shape`, apart from that shape."""
    text = str(value.dtype).removeprefix("torch.")
    if isinstance(value, FakeTensor):
        return text
    if value.layout is not torch.strided:
        return f"{text} {str(value.layout).removeprefix('torch.')}"
    # Where a dimension of size 1 sits makes no difference to the layout.
    order = [dim for dim in stride_order(value) if shape[dim] != 1]
    text = text if order == sorted(order) else f"{text} order {'>'.join(map(str, order))}"
    return f"{text} with gaps" if not takes_gaps and has_gaps(value, shape) else text


def build_inputs(config: TuningConfig, inputs: Sequence[Any], shapes: Shapes) -> list[Any]:
    """`inputs` at a bucket's `shapes`. Those that keep their shape and have no initializer aren't copied."""
    initializers = {checked_index(i, inputs, "tensor_initializers"): make for i, make in config.tensor_initializers}
    resized: dict[tuple[int, tuple[int, ...]], torch.Tensor] = {}
    built = list(inputs)
    for index, (value, shape) in enumerate(zip(inputs, shapes, strict=True)):
        if not isinstance(value, torch.Tensor):
            continue
        if index in initializers:
            built[index] = _initialized(initializers[index](shape, value.dtype, value.device), value, shape, index)
        elif value.shape != shape:
            # A tensor that is passed twice stays one tensor.
            if (id(value), shape) not in resized:
                resized[id(value), shape] = _resized(value, shape)
            built[index] = resized[id(value), shape]
    if config.inputs_pre_hook is None:
        return built
    return hooked_inputs(config.inputs_pre_hook, built, inputs)


def hooked_inputs(hook: Callable[[list[Any]], Any], built: list[Any], given: Sequence[Any]) -> list[Any]:
    """Where the hook writes to one of the `given` tensors, the result has a copy and the write is undone."""
    lent = list(tensors_held_by([value for index, value in enumerate(given) if value is built[index]]))
    versions = [(tensor, version_of(tensor)) for tensor in lent]
    saved = {id(tensor): (bits, copy_of(bits)) for tensor in lent if (bits := bits_of(tensor)) is not None}
    try:
        hooked = hook(built)
        if not isinstance(hooked, list | tuple):
            raise TypeError(f"inputs_pre_hook must return the list of inputs, not {type(hooked).__name__}")
        written = {storage_of(bits) for bits, before in saved.values() if not torch.equal(bits, before)}
        copies = {id(x): x.detach().clone() for x in hooked if isinstance(x, torch.Tensor) and storage_of(x) in written}
        result = [copies.get(id(value), value) for value in hooked]
        if any(storage_of(tensor) in written for tensor in tensors_held_by(result)):
            raise ValueError("inputs_pre_hook wrote to a tensor inside one of the caller's objects: return a copy")
        return result
    finally:
        for bits, before in saved.values():
            if not torch.equal(bits, before):
                write_bits(bits, before)
        for tensor, version in versions:
            if id(tensor) in saved:
                rewind_version(tensor, version)


def checked_index(index: int, inputs: Sequence[Any], name: str) -> int:
    if not -len(inputs) <= index < len(inputs):
        raise ValueError(f"{name} names input {index}, but the call has {len(inputs)} inputs")
    return index % len(inputs)


def _empty_like(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    order = stride_order(tensor)
    if not has_gaps(tensor, shape):
        return torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device)
    # With the same gaps, so that a kernel which takes it for dense shows that.
    strides, span, own_span = [0] * len(shape), 1, 1
    for dim in reversed(order):
        gap = 0 if tensor.shape[dim] == 1 else tensor.stride(dim) - own_span
        strides[dim] = span + min(abs(gap), 1 if span == 1 else gap % _ALIGNMENT + _ALIGNMENT)
        span, own_span = strides[dim] * shape[dim], (own_span + gap) * tensor.shape[dim]
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)


def _initialized(made: Any, original: torch.Tensor, shape: tuple[int, ...], index: int) -> torch.Tensor:
    if not isinstance(made, torch.Tensor) or made.shape != shape:
        got = tuple(made.shape) if isinstance(made, torch.Tensor) else type(made).__name__
        raise ValueError(f"the initializer of input {index} must return a tensor of shape {shape}, not {got}")
    is_alike = made.dtype == original.dtype and made.device == original.device
    if is_alike and stride_order(made) == stride_order(original) and not has_gaps(original, shape):
        return made
    # The entry is stored under the caller's dtype and layout, so those are what must be measured.
    return _empty_like(original, shape).copy_(made)


def _resized(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Cuts or extends the caller's own values, so that indexes stay in range."""
    result = _empty_like(tensor, shape)
    if tensor.numel() == 0 or result.numel() == 0:
        return result.zero_()
    filled = [slice(0, min(old, new)) for old, new in zip(tensor.shape, shape, strict=True)]
    result[tuple(filled)].copy_(tensor.detach()[tuple(filled)])
    bits = result if result.is_complex() else bits_of(result)  # not every dtype can be indexed
    assert bits is not None
    rotates = result.is_floating_point() or result.is_complex()
    for dim, size in enumerate(shape):
        if size > tensor.shape[dim]:
            filled[dim] = slice(0, size)
            _extend(bits[tuple(filled)].movedim(dim, 0), tensor.shape[dim], rotates)
    return result


def _extend(rows: torch.Tensor, count: int, rotates: bool) -> None:
    """Fills `rows` with random ones of its first `count`. Repeated in order, they would hide a wrong row index.

    A single row is rotated, as nothing else makes the rows differ. That isn't for integers, whose columns may each
    have their own range, or for square matrices, which may be symmetric or triangular.
    """
    rows = rows.squeeze(tuple(range(1, rows.dim())))
    source, added = rows[:count], rows[count:]
    # One seed, so that the rows of linked inputs stay together, and all ranks build the same.
    generator = np.random.default_rng(0)
    picks = [generator.integers(count, size=len(added))]
    picks[0][0] = count - 1  # not row 0, which an index that wraps around would read
    if rotates and count == 1 and rows.dim() > 1 and not (rows.dim() > 2 and rows.shape[-1] == rows.shape[-2]):
        width = rows.shape[-1]
        source = torch.cat([source, source], -1).unfold(-1, width, 1).movedim(-2, 1)  # a view of every rotation
        picks.append(generator.integers(1, width, size=len(added)))
    added.copy_(source[torch.from_numpy(np.stack(picks)).to(rows.device, non_blocking=True).unbind()])
