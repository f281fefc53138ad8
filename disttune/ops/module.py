"""`tune_module`: marks a model's linear layers, and has their classes' `forward` send marked layers to `linear`."""

import logging
from collections import Counter
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from disttune.cache.text import counted
from disttune.log import logger
from disttune.ops import conv1d, linear
from disttune.ops.marks import MARK, Mark, is_intercepted

__all__ = ["tune_module"]

Model = TypeVar("Model", bound=nn.Module)

_WARN_BELOW = 0.9  # of the weights


def tune_module(model: Model) -> Model:
    """Route the `nn.Linear` and `Conv1D` layers of `model` through `disttune.ops.linear`, in place, and return it.

    They are tuned when they run inside `autotune()`. A subclass with a `forward` of its own is left as it is. The share
    of the weights that is routed is logged, as a warning if it is under 90%.

    >>> model = disttune.tune_module(torch.nn.Sequential(torch.nn.Linear(8, 2), torch.nn.ReLU()))
    >>> model(torch.ones(4, 8)).shape
    torch.Size([4, 2])
    """
    if not isinstance(model, nn.Module):
        given = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(f"tune_module takes an instance of torch.nn.Module, not {given}")
    routed = _route(model, _new_mark(), forward, _is_torchs)
    routed += _route(model, conv1d.new_mark(), conv1d.forward, conv1d.is_original)
    if routed:
        _log_share(model, routed)
    else:
        message = "tune_module changed nothing: %s has no nn.Linear or Conv1D with its library's forward"
        logger.warning(message, type(model).__name__)
    return model


def _route(
    model: nn.Module, mark: Mark, ours: Callable[..., Tensor], is_original: Callable[[Any], bool]
) -> list[nn.Module]:
    layers = [layer for layer in model.modules() if hasattr(type(layer), MARK) and type(layer).forward is ours]
    for layer in layers:
        attributes = vars(layer)
        attributes[MARK] = mark
        # Wrappers such as accelerate's hooks keep the method that they replaced in an attribute.
        for name, value in attributes.items():
            if isinstance(value, MethodType) and value.__self__ is layer and is_original(value.__func__):
                attributes[name] = MethodType(ours, layer)
    return layers


def _log_share(model: nn.Module, routed: list[nn.Module]) -> None:
    """Of the parameters that have several dimensions. An embedding is only looked up, unless a layer shares it."""
    uncalled = {id(layer.out_proj) for layer in model.modules() if isinstance(layer, nn.MultiheadAttention)}
    routed = [layer for layer in routed if id(layer) not in uncalled]
    owners: dict[Tensor, str | None] = {
        weight: type(layer).__name__
        for layer in model.modules()
        if not isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        for weight in layer.parameters(recurse=False)
    }
    owners |= {weight: None for layer in routed for weight in layer.parameters()}
    sizes = Counter[str | None]()
    for weight, owner in owners.items():
        if not nn.parameter.is_lazy(weight) and weight.dim() > 1:
            sizes[owner] += weight.numel()
    share = sizes[None] / total if (total := sizes.total()) else 1.0
    others = ", ".join([f"{owner} ({size / total:.0%})" for owner, size in sizes.most_common() if owner and size][:3])
    logger.log(
        logging.WARNING if share < _WARN_BELOW else logging.INFO,
        "tune_module routes %s of %s, with %.0f%% of its weights outside embeddings%s",
        counted(len(routed), "layer"),
        type(model).__name__,
        100 * share,
        others and f". Not routed: {others}",
    )


def forward(self: nn.Linear, input: Tensor) -> Tensor:
    # Both names are nn.Linear's own: callers pass `input=`, and pickle finds a bound method by its name.
    if not torch.jit.is_scripting():  # noqa: SIM102, as TorchScript skips only a whole branch
        # Other classes borrow this method, as `nn.Linear.forward(self, x)`.
        if getattr(self, MARK, None) is not None and not is_intercepted():
            return linear(input, self.weight, self.bias)
    return F.linear(input, self.weight, self.bias)


def _new_mark() -> Mark:
    """Saved models name this function, so it can't move. It readies the process that loads them."""
    if _is_torchs(nn.Linear.forward):  # another library's replacement may compute something else
        setattr(nn.Linear, MARK, None)
        nn.Linear.forward = forward  # type: ignore[method-assign]
    return Mark(_new_mark)


def _is_torchs(function: Any) -> bool:
    """By its globals, which a wrapper doesn't copy."""
    module = getattr(function, "__globals__", {}).get("__name__")
    return module == nn.Linear.__module__ and function.__qualname__ == "Linear.forward"


def _blank_layer(cls: Any) -> nn.Linear:
    """Models that were saved while a routed layer had a class of its own name this function, so it can't move."""
    layer = cls.__new__(cls)
    vars(layer)[MARK] = _new_mark()
    return layer
