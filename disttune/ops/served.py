"""Repeated hits. An op's checks and lookup cost microseconds, so a plain call that it has seen before skips them."""

from collections.abc import Hashable

import torch
from torch import Tensor

from disttune.integrations.compiler import is_tracing, is_transformed
from disttune.serving.lookup import Lookup
from disttune.tuner import AutoTuner, CallSite

REAL = (Tensor, torch.nn.Parameter)


def suits_kernels(*operands: Tensor | None) -> bool:
    """For dense tensors, outside transforms. A dispatch mode, such as a count of FLOPs, wouldn't see our kernels."""
    return not torch._C._len_torch_dispatch_stack() and all(t is None or _is_readable(t) for t in operands)


def _is_readable(t: Tensor) -> bool:
    """Offloading frees a tensor's memory in place."""
    return type(t) in REAL and not t.is_neg() and t.data_ptr() > t.storage_offset() * t.itemsize


def signature_of(*operands: Tensor | None) -> Hashable:
    """Equal only for calls that pass the same checks and have the same key. None unless the call is plain inference."""
    if is_transformed() or is_tracing() or torch._C._is_any_autocast_enabled():
        return None
    signature: Hashable = ()
    with_grad = torch.is_grad_enabled()
    for t in operands:
        if t is None:
            signature = (signature,)
            continue
        if type(t) not in REAL or t.layout is not torch.strided or t.is_nested or t.is_neg():
            return None
        if with_grad and t.requires_grad:
            return None
        signature = signature, t.shape, t.stride(), t.dtype, t.device
    return signature


def can_repeat(lookup: Lookup) -> bool:
    """While tuning, every call goes the long way, since an op may have more to tune than its own lookup shows."""
    return lookup.miss is None and lookup.is_settled and not AutoTuner.get().is_tuning_mode


def repeated_hit(site: CallSite, signature: Hashable) -> Lookup | None:
    if (hit := site.find(signature)) is not None:
        site.count(hit)
    return hit
