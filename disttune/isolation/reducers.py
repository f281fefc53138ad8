"""How to send what cloudpickle can't, or would change on the way."""

import functools
import importlib
import inspect
import marshal
import operator
import re
import sys
import types
from typing import Any

import torch

from disttune.triton_internals.autotuner import is_tuner
from disttune.triton_internals.functions import Decoration, decoration_of

Recipe = tuple[Any, ...]


def reduce(value: Any) -> Recipe | None:
    """None leaves `value` to cloudpickle."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        return _reduce_tensor(value)
    if kind is types.CodeType:  # cloudpickle drops the file's name, from which Triton reads the source
        return marshal.loads, (marshal.dumps(value),)
    if kind is torch._ops._OpNamespace:
        return getattr, (torch.ops, value.name)
    if issubclass(kind, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return operator.attrgetter(str(value)), (torch.ops,)
    if kind is torch.library.CustomOpDef:
        return _by_import(value, value._init_fn)
    if issubclass(kind, types.ModuleType) and kind is not types.ModuleType:  # as torch.ops and torch.backends are
        name = next((name for name, module in list(sys.modules.items()) if module is value), None)
        return None if name is None else (importlib.import_module, (name,))
    if issubclass(kind, torch.cuda.Stream):
        return _reduce_stream(value)
    if is_tuner(value):  # unpickling would call a subclass's `__getattr__` before it has any attributes
        return object.__new__, (kind,), vars(value), None, None, _set_attributes
    if decoration := decoration_of(value):
        return _reduce_triton_function(value, decoration)
    return None


def _by_import(decorated: Any, function: Any) -> Recipe | None:
    module = sys.modules.get(function.__module__)
    if function.__module__ != "__main__" and module and getattr(module, function.__qualname__, None) is decorated:
        return getattr, (module, function.__qualname__)
    return None


def _reduce_tensor(tensor: torch.Tensor) -> Recipe:
    kind = type(tensor)
    is_plain = kind is torch.Tensor or issubclass(kind, torch.nn.Parameter)
    if not is_plain or tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(f"only dense tensors can be shared, not this {kind.__name__}")
    if tensor.is_conj() or tensor.is_neg():
        raise TypeError("a lazily conjugated or negated tensor can't be shared")
    view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    autograd = tensor.requires_grad, tensor.is_leaf, tensor.is_inference()
    arguments = kind, tensor.untyped_storage(), tensor.dtype, view, *autograd
    return _rebuild_tensor, arguments, vars(tensor) or None, None, None, _set_attributes


def _rebuild_tensor(
    kind: type[torch.Tensor],
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    view: tuple[Any, ...],
    requires_grad: bool,
    is_leaf: bool,
    is_inference: bool,
) -> torch.Tensor:
    with torch.inference_mode(is_inference):
        tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *view)
        if requires_grad and not is_leaf:
            # A leaf would refuse writes in place. Copying a tensor onto itself moves no data, and gives it a history.
            return tensor.copy_(tensor.detach().requires_grad_())
        return torch.Tensor._make_subclass(kind, tensor, requires_grad)


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _reduce_stream(stream: torch.cuda.Stream) -> Recipe:
    """A stream belongs to its process. Launches are timed on the current one, there as here."""
    is_current = stream.cuda_stream == torch.cuda.current_stream(stream.device).cuda_stream
    if is_current:
        return _current_stream, (stream.device,)
    return _side_stream, (stream.device, stream.priority, stream.cuda_stream)


def _current_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.current_stream(device)


@functools.cache
def _side_stream(device: torch.device, priority: int, stands_for: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority)


def _reduce_triton_function(decorated: Any, decoration: Decoration) -> Recipe:
    """It holds locks and compiled code, so the worker imports it, or else decorates its function again."""
    home, decorator, function, options = decoration
    if recipe := _by_import(decorated, function):
        return recipe
    # Triton also looks up names that only the annotations use, as in `BLOCK: tl.constexpr`.
    words, scope = set(re.findall(r"\w+", inspect.getsource(function))), function.__globals__
    modules = {name: scope[name] for name in words if isinstance(scope.get(name), types.ModuleType)}
    return _decorate_again, (home, decorator, function, modules, options)


def _decorate_again(home: str, decorator: str, function: Any, modules: dict[str, Any], options: dict[str, Any]) -> Any:
    function.__globals__.update(modules)
    return getattr(importlib.import_module(home), decorator)(function, **options)
