"""The `Conv1D` of transformers, as in GPT-2: a linear layer whose weight is stored as `[in, out]`."""

import sys
from typing import Any

import torch
from torch import Tensor

from disttune.ops import linear
from disttune.ops.linear_op import PLAIN
from disttune.ops.marks import MARK, Mark, is_intercepted

_MODULE = "transformers.pytorch_utils"
_NAMES_IN_FORWARD = {"size", "nf", "torch", "addmm", "bias", "view", "weight"}


def forward(self: Any, x: Tensor) -> Tensor:
    # It is named as the method that it replaces, and takes the same inputs.
    rows, shape = x.view(-1, x.size(-1)), x.size()[:-1] + (self.nf,)  # noqa: RUF005, as fx can't unpack a size
    if not torch.jit.is_scripting():  # noqa: SIM102, as TorchScript skips only a whole branch
        if getattr(self, MARK, None) is not None and _suits_linear(rows, self.weight):
            return linear(rows, self.weight.t(), self.bias).view(shape)
    return torch.addmm(self.bias, rows, self.weight).view(shape)


def _suits_linear(x: Tensor, weight: Tensor) -> bool:
    """A subclass may know only `addmm`, and autocast would cast the weight's transposed view anew in each call."""
    is_plain = type(x) in PLAIN and type(weight) in PLAIN and torch.addmm is torch._C._VariableFunctions.addmm
    return is_plain and not torch._C._is_any_autocast_enabled() and not is_intercepted()


def is_original(function: Any) -> bool:
    """Not if a release of transformers has it do something else."""
    module = getattr(function, "__globals__", {}).get("__name__")
    is_named = module == _MODULE and function.__qualname__ == "Conv1D.forward"
    return is_named and set(function.__code__.co_names) == _NAMES_IN_FORWARD


def new_mark() -> Mark:
    """Saved models name this function, so it can't move. Whoever has such a layer has imported its class."""
    kind: Any = getattr(sys.modules.get(_MODULE), "Conv1D", None)
    if kind is not None and is_original(kind.forward):
        setattr(kind, MARK, None)
        kind.forward = forward
    return Mark(new_mark)
