"""The inputs on which a bucket is measured."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from disttune.spec.config import TuningConfig
from disttune.spec.memory import bits_of, rewind_version, storage_of, version_of, write_bits
from disttune.spec.space import Shapes

HOOK_SNAPSHOT_LIMIT_BYTES = 64 << 20  # for each input: hooks rewrite indexes and lengths, not weights


def stride_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The dimensions from the outermost in memory to the innermost."""
    dims = range(tensor.dim())
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return tuple(dims)
    strides, shape = tensor.stride(), tensor.shape
    # A dimension of size 1 has the same stride as the one just outside it.
    return tuple(sorted(dims, key=lambda dim: (-strides[dim], shape[dim] == 1)))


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
    lent = {i: value for i, value in enumerate(inputs) if value is built[i] and isinstance(value, torch.Tensor)}
    return _hooked(config.inputs_pre_hook, built, lent)


def _hooked(hook: Callable[[list[Any]], Any], built: list[Any], lent: dict[int, torch.Tensor]) -> list[Any]:
    """Where the hook writes to one of the caller's own tensors, the bucket keeps a copy and the write is undone."""
    versions = {index: version_of(tensor) for index, tensor in lent.items()}
    saved = {
        index: (bits, bits.clone())
        for index, tensor in lent.items()
        if (bits := bits_of(tensor)) is not None and bits.nbytes <= HOOK_SNAPSHOT_LIMIT_BYTES
    }
    try:
        hooked = hook(built)
        if not isinstance(hooked, list | tuple):
            raise TypeError(f"inputs_pre_hook must return the list of inputs, not {type(hooked).__name__}")
        for index in lent.keys() - saved.keys():
            if version_of(lent[index]) != versions[index]:
                raise ValueError(f"inputs_pre_hook wrote to input {index}, which can't be restored: return a copy")
        written = {storage_of(bits) for bits, before in saved.values() if not torch.equal(bits, before)}
        copies = {id(x): x.detach().clone() for x in hooked if isinstance(x, torch.Tensor) and storage_of(x) in written}
        return [copies.get(id(value), value) for value in hooked]
    finally:
        for index, (bits, before) in saved.items():
            if not torch.equal(bits, before):
                write_bits(bits, before)
            rewind_version(lent[index], versions[index])


def checked_index(index: int, inputs: Sequence[Any], name: str) -> int:
    if not -len(inputs) <= index < len(inputs):
        raise ValueError(f"{name} names input {index}, but the call has {len(inputs)} inputs")
    return index % len(inputs)


def _empty_like(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty_permuted(shape, stride_order(tensor), dtype=tensor.dtype, device=tensor.device)


def _initialized(made: Any, original: torch.Tensor, shape: tuple[int, ...], index: int) -> torch.Tensor:
    if not isinstance(made, torch.Tensor) or made.shape != shape:
        got = tuple(made.shape) if isinstance(made, torch.Tensor) else type(made).__name__
        raise ValueError(f"the initializer of input {index} must return a tensor of shape {shape}, not {got}")
    if (made.dtype, made.device, stride_order(made)) == (original.dtype, original.device, stride_order(original)):
        return made
    # The entry is stored under the caller's dtype and layout, so those are what must be measured.
    return _empty_like(original, shape).copy_(made)


def _resized(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Cuts or repeats the caller's own values, so that indexes stay in range."""
    result = _empty_like(tensor, shape)
    if tensor.numel() == 0:
        return result.zero_()
    filled = [slice(0, min(old, new)) for old, new in zip(tensor.shape, shape, strict=True)]
    result[tuple(filled)].copy_(tensor.detach()[tuple(filled)])
    for dim, size in enumerate(shape):
        done = filled[dim].stop
        filled[dim] = slice(0, size)
        region = result[tuple(filled)]
        while done < size:
            count = min(done, size - done)
            region.narrow(dim, done, count).copy_(region.narrow(dim, 0, count))
            done += count
    return result
