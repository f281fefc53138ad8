"""`tune_module`: gives a model's `nn.Linear` layers a class whose `forward` calls `linear`.

A `forward` set on the instance would keep the layer's type, but it has to refer to the layer. That is a cycle, which
holds the weights until the collector runs, and a DataParallel replica would run the original's weights.
"""

import functools
from types import MethodType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from disttune.log import logger
from disttune.ops import linear

__all__ = ["tune_module"]

Model = TypeVar("Model", bound=nn.Module)


def tune_module(model: Model) -> Model:
    """Route the `nn.Linear` layers of `model` through `disttune.ops.linear`, in place, and return it.

    They are tuned when they run inside `autotune()`. A subclass with a `forward` of its own is left as it is.
    """
    if not isinstance(model, nn.Module):
        given = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(f"tune_module takes an instance of torch.nn.Module, not {given}")
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    for layer in layers:
        if _is_plain(type(layer)):
            _route(layer)
    if not any(type(layer).forward is forward for layer in layers):
        logger.warning("tune_module changed nothing: %s has no nn.Linear with torch's forward", type(model).__name__)
    return model


def forward(self: nn.Linear, input: Tensor) -> Tensor:
    # Both names are nn.Linear's own: callers pass `input=`, and pickle finds a bound method by its name.
    if torch.jit.is_scripting():
        return F.linear(input, self.weight, self.bias)
    else:  # TorchScript skips only a branch
        return linear(input, self.weight, self.bias)


def _is_plain(cls: type) -> bool:
    return issubclass(cls, nn.Linear) and cls.forward is nn.Linear.forward


def _route(layer: nn.Linear) -> None:
    cls: type = type(layer)
    if parametrize.is_parametrized(layer):
        # Torch has put a class on top, and removing a parametrization edits that class or goes back to its base.
        layer.__class__ = type(cls.__name__, (_tuned_class(cls.__bases__[0]),), dict(vars(cls)))
    else:
        layer.__class__ = _tuned_class(cls)
    # Wrappers such as accelerate's hooks keep the method that they replaced in an attribute.
    for name, value in vars(layer).items():
        if isinstance(value, MethodType) and value.__self__ is layer and value.__func__ is nn.Linear.forward:
            vars(layer)[name] = MethodType(forward, layer)


@functools.cache
def _tuned_class(cls: Any) -> Any:
    def __reduce_ex__(self: nn.Linear, protocol: int) -> Any:
        # Pickle can't import a class that was made here, so it gets the recipe.
        make, arguments, *state = cls.__reduce_ex__(self, max(protocol, 2))
        return (_blank_layer, (cls,), *state) if arguments == (tuned,) else (make, arguments, *state)

    members = {
        "__module__": __name__,
        "__reduce_ex__": __reduce_ex__,
        "_get_name": lambda self: f"Tuned{type(self).__name__}",
        "forward": forward,
    }
    if _is_plain(successor := getattr(cls, "cls_to_become", None) or object):  # a lazy layer's class once it has run
        members["cls_to_become"] = _tuned_class(successor)
    tuned = type(cls.__name__, (cls,), members)  # the same name, since some libraries find layers by it
    return tuned


def _blank_layer(cls: type) -> nn.Linear:
    """Saved models name this function, so it can't move."""
    tuned = _tuned_class(cls)
    return tuned.__new__(tuned)
