"""The part of a key that isn't shapes: dtypes, stride orders and flags."""

import dataclasses
import enum
import functools
import math
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from disttune.spec.config import TuningConfig
from disttune.spec.identity import shorten, stable_text
from disttune.spec.inputs import has_gaps, stride_order
from disttune.spec.profile import FakeTensor
from disttune.spec.runner import TunableRunner
from disttune.spec.space import Shapes

_KEYED = (type(None), bool, int, str, bytes, enum.Enum, torch.dtype, np.integer, np.bool_, slice, range)
_FLOATS = (float, np.floating)
_FUNCTIONS = (type, types.FunctionType, types.BuiltinFunctionType, functools.partial)
_LEFT_OUT = "_"
_MAX_DEPTH = 4
_SPECIAL_FLOATS = {value: repr(value) for value in (0.0, 1.0, -1.0, math.inf, -math.inf)}


def is_keyed(value: Any) -> bool:
    """Whether a value that isn't a tensor is in the key as it is."""
    return isinstance(value, _KEYED) or (isinstance(value, tuple) and all(map(is_keyed, value)))


def float_text(value: float) -> str | None:
    """Code has paths of its own for a few values, and for a sign. The rest, learning rates too, share a key."""
    return _SPECIAL_FLOATS.get(value) or (None if value > 0 else "negative" if value < 0 else "nan")


def key_text(value: Any, depth: int = 0) -> str | None:
    """What the key has of an argument that isn't a tensor: all that may choose a path. None if it has nothing."""
    if isinstance(value, _FLOATS):
        return float_text(float(value))
    if is_keyed(value) or isinstance(value, (*_FUNCTIONS, np.ndarray)):
        return stable_text(value)
    if isinstance(value, torch.nn.Module):
        return _module_text(value, depth)
    if depth > _MAX_DEPTH or not (items := options_in(value)):
        return None
    texts = {name: key_text(item, depth + 1) for name, item in items.items()}
    if not any(texts.values()):
        return None
    if isinstance(value, list | tuple):
        return f"({', '.join(text or _LEFT_OUT for text in texts.values())})"
    return f"{{{', '.join(sorted(f'{stable_text(name)}: {text}' for name, text in texts.items() if text))}}}"


def _module_text(module: torch.nn.Module, depth: int) -> str:
    parameters = (p for p in module._parameters.values() if p is not None and not torch.nn.parameter.is_lazy(p))
    children = (child for child in module._modules.values() if child is not None and depth < _MAX_DEPTH)
    parts = [*(f"{p.dtype}{list(p.shape)}" for p in parameters), *(_module_text(c, depth + 1) for c in children)]
    return f"{type(module).__qualname__}({', '.join(['training'] * module.training + parts)})"


def aliases_of(config: TuningConfig, inputs: Sequence[Any]) -> tuple[int, ...]:
    """The inputs that are the very tensors which the op writes as others. A tactic may not work in place."""
    return tuple(
        index
        for written in config.mutates
        if -len(inputs) <= written < len(inputs) and isinstance(inputs[written], torch.Tensor)
        for index, value in enumerate(inputs)
        if value is inputs[written] and index != written % len(inputs)
    )


def options_in(value: Any) -> dict[Any, Any]:
    """The items of a container or a record. The numbers in one that isn't frozen may change from call to call."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, set | frozenset):
        return {item: item for item in value}
    if dataclasses.is_dataclass(kind := type(value)) and not kind.__module__.startswith("torch."):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)}
        is_frozen = value.__dataclass_params__.frozen
        return {name: item for name, item in fields.items() if is_frozen or isinstance(item, bool | str | enum.Enum)}
    return value if isinstance(value, dict) else {}


def ordinary_floats(values: Iterable[Any], depth: int = 0) -> Iterator[Any]:
    """Those that share their key with other floats."""
    for value in values:
        if isinstance(value, _FLOATS) and value not in _SPECIAL_FLOATS and value == value:
            yield value
        elif depth <= _MAX_DEPTH:
            yield from ordinary_floats(options_in(value).values(), depth + 1)


def keyed_arguments(config: TuningConfig, inputs: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    ignored = config.key_ignore
    named = [value for name, value in kwargs.items() if name not in ignored]
    return [value for i, value in enumerate(inputs) if i not in ignored and i - len(inputs) not in ignored] + named


def inputs_text(config: TuningConfig, inputs: Sequence[Any], key_shapes: Shapes, *, takes_gaps: bool = False) -> str:
    ignored = config.key_ignore
    text = ", ".join(
        _LEFT_OUT if index in ignored or index - len(inputs) in ignored else _input_text(value, shape, takes_gaps)
        for index, (value, shape) in enumerate(zip(inputs, key_shapes, strict=True))
    )
    return f"{text}, in place on {list(aliases)}" if (aliases := aliases_of(config, inputs)) else text


def options_text(config: TuningConfig, kwargs: dict[str, Any], extras: Sequence[str]) -> str:
    texts = ((name, key_text(kwargs[name])) for name in sorted(kwargs) if name not in config.key_ignore)
    return ", ".join([*(f"{name}={shorten(text)}" for name, text in texts if text), *sorted(extras)])


def extras_of(runners: Sequence[TunableRunner], inputs: Sequence[Any]) -> tuple[str, ...]:
    found = []
    for runner in runners:
        if type(runner).get_cache_key_extras is not TunableRunner.get_cache_key_extras:
            extras = stable_text(runner.get_cache_key_extras(list(inputs)))
            if extras not in ("()", "None"):
                found.append(f"{type(runner).__qualname__}: {shorten(extras)}")
    return tuple(found)


def _input_text(value: Any, shape: tuple[int, ...], takes_gaps: bool) -> str:
    if not isinstance(value, torch.Tensor | FakeTensor):
        return shorten(key_text(value) or _LEFT_OUT)
    text = str(value.dtype).removeprefix("torch.")
    if isinstance(value, FakeTensor):
        return text
    if value.layout is not torch.strided:
        return f"{text} {str(value.layout).removeprefix('torch.')}"
    # Where a dimension of size 1 sits makes no difference to the layout.
    order = [dim for dim in stride_order(value) if shape[dim] != 1]
    text = text if order == sorted(order) else f"{text} order {'>'.join(map(str, order))}"
    return f"{text} with gaps" if not takes_gaps and has_gaps(value, shape) else text
