"""The part of a key that isn't shapes: dtypes, stride orders and flags."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from disttune.spec.config import TuningConfig
from disttune.spec.identity import shorten, stable_text
from disttune.spec.inputs import stride_order
from disttune.spec.profile import FakeTensor
from disttune.spec.runner import TunableRunner
from disttune.spec.space import Shapes

_KEYED = (type(None), bool, int, str, enum.Enum, torch.dtype, np.integer, np.bool_)
_LEFT_OUT = "_"


def is_keyed(value: Any) -> bool:
    """Whether a value that isn't a tensor belongs in the key."""
    return isinstance(value, _KEYED) or (isinstance(value, tuple) and all(map(is_keyed, value)))


def inputs_text(config: TuningConfig, inputs: Sequence[Any], key_shapes: Shapes) -> str:
    ignored = config.key_ignore
    return ", ".join(
        _LEFT_OUT if index in ignored or index - len(inputs) in ignored else _input_text(value, shape)
        for index, (value, shape) in enumerate(zip(inputs, key_shapes, strict=True))
    )


def options_text(config: TuningConfig, kwargs: dict[str, Any], extras: Sequence[str]) -> str:
    keyed = sorted(name for name, value in kwargs.items() if name not in config.key_ignore and is_keyed(value))
    return ", ".join([*(f"{name}={shorten(stable_text(kwargs[name]))}" for name in keyed), *sorted(extras)])


def extras_of(runners: Sequence[TunableRunner], inputs: Sequence[Any]) -> tuple[str, ...]:
    found = []
    for runner in runners:
        if type(runner).get_cache_key_extras is not TunableRunner.get_cache_key_extras:
            extras = stable_text(runner.get_cache_key_extras(list(inputs)))
            if extras not in ("()", "None"):
                found.append(f"{type(runner).__qualname__}: {shorten(extras)}")
    return tuple(found)


def _input_text(value: Any, shape: tuple[int, ...]) -> str:
    if not isinstance(value, torch.Tensor | FakeTensor):
        return shorten(stable_text(value)) if is_keyed(value) else _LEFT_OUT
    text = str(value.dtype).removeprefix("torch.")
    if isinstance(value, FakeTensor):
        return text
    if value.layout is not torch.strided:
        return f"{text} {str(value.layout).removeprefix('torch.')}"
    # Where a dimension of size 1 sits makes no difference to the layout.
    order = [dim for dim in stride_order(value) if shape[dim] != 1]
    return text if order == sorted(order) else f"{text} order {'>'.join(map(str, order))}"
