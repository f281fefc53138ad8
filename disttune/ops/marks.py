"""How `tune_module` marks a layer.

A subclass would hide a layer from code that tests `type(m) is nn.Linear`. A `forward` on the instance has to refer to
its layer, so it would keep the weights alive in a cycle, and a replica or a shallow copy would run the original's.
A mark refers to no layer, and goes wherever a layer's attributes are copied.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import _get_current_function_mode_stack

MARK = "_disttune_mark"


class Mark:
    def __init__(self, make: Callable[[], "Mark"]) -> None:
        self._make = make  # it also readies the process that loads a saved model

    def __reduce__(self) -> tuple[Any, ...]:
        return self._make, ()


def is_intercepted() -> bool:
    """A patch of `F.linear`, or a function mode, may change the result. Torch's own modes set a device or trace."""
    if F.linear is not torch._C._nn.linear:
        return True
    return torch._C._is_torch_function_mode_enabled() and any(
        not type(mode).__module__.startswith("torch.") for mode in _get_current_function_mode_stack()
    )
