"""A tensor's raw bits and version counter, for putting it back unnoticed."""

import torch

_INTS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The same memory as ints, if it can be had: NaN equals NaN, and writing doesn't disturb autograd."""
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return None
    try:
        data = torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data
        for dim, stride in enumerate(data.stride()):
            if stride == 0 and data.shape[dim] > 1:  # an expanded tensor can't be copied into
                data = data.narrow(dim, 0, 1)
        return data.view(_INTS[data.element_size()])
    except (RuntimeError, TypeError, NotImplementedError):
        return None


def write_bits(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode(target.is_inference()):
        target.copy_(source)


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def rewind_version(tensor: torch.Tensor, version: int) -> None:
    """Otherwise autograd refuses a saved tensor that was written, although its values are back."""
    if version_of(tensor) != version:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def storage_of(tensor: torch.Tensor) -> int | None:
    """Equal for a tensor and its views."""
    try:
        return tensor.untyped_storage().data_ptr() or None
    except (RuntimeError, NotImplementedError):
        return None
