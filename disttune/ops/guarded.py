"""`linear`'s shortest path. Torch's own tensor guard checks a repeated call in one step.

A guard covers each tensor's class, sizes, strides, dtype, device and `requires_grad`. Through their dispatch keys it
also covers layouts, negated views, autocast, `torch.func` and `torch.jit.trace`.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from disttune.tuner.lookup import Lookup
from disttune.tuner.memo import remember

_MAX_VARIANTS = 8  # of dtypes, strides and modes, for one set of shapes


class Guard(NamedTuple):
    matches: Callable[..., bool]
    lookup: Lookup
    requires_grad: bool

    def allows_own_tactics(self) -> bool:
        """What the guard doesn't see. Torch's own call is right whatever these are."""
        if self.requires_grad and torch.is_grad_enabled():
            return False
        return forward_ad._current_level < 0 and not torch._C._len_torch_dispatch_stack()


def add_guard(table: dict[Hashable, list[Guard]], key: Hashable, tensors: Sequence[Tensor], lookup: Lookup) -> None:
    layouts: dict[str, Any] = {
        "dynamic_dims_sizes": [list(t.shape) for t in tensors],
        "dynamic_dims_strides": [list(t.stride()) for t in tensors],
    }
    guard = Guard(TensorGuards(*tensors, **layouts).check, lookup, any(t.requires_grad for t in tensors))
    others = [other for other in table.get(key, ()) if not other.matches(*tensors)]
    remember(table, key, [guard, *others[: _MAX_VARIANTS - 1]])
