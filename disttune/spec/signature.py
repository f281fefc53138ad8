"""The part of a key that isn't shapes: dtypes, stride orders and the other arguments."""

from collections.abc import Sequence
from typing import Any

import torch

from disttune.spec.config import TuningConfig
from disttune.spec.identity import shorten, stable_text
from disttune.spec.inputs import tensor_text
from disttune.spec.profile import FakeTensor
from disttune.spec.runner import TunableRunner
from disttune.spec.space import Shapes
from disttune.spec.values import LEFT_OUT, Reading


class KeyedArguments(Reading):
    """A call's arguments, apart from the tensors among its inputs. They are read once, as a trial may change them."""

    def __init__(self, config: TuningConfig, inputs: Sequence[Any], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.inputs = tuple(self._input(config, inputs, index) for index in range(len(inputs)))  # None for a tensor
        names = (name for name in sorted(kwargs) if name not in config.key_ignore)
        self.options = tuple(f"{name}={self.of_argument(kwargs[name])}" for name in names)

    def _input(self, config: TuningConfig, inputs: Sequence[Any], index: int) -> str | None:
        if is_ignored(config, inputs, index):
            return LEFT_OUT
        return None if isinstance(inputs[index], torch.Tensor | FakeTensor) else self.of_argument(inputs[index])


def is_ignored(config: TuningConfig, inputs: Sequence[Any], index: int) -> bool:
    return index in config.key_ignore or index - len(inputs) in config.key_ignore


def aliases_of(config: TuningConfig, inputs: Sequence[Any]) -> tuple[int, ...]:
    """The inputs that are the very tensors which the op writes as others. A tactic may not work in place."""
    return tuple(
        index
        for written in config.mutates
        if -len(inputs) <= written < len(inputs) and isinstance(inputs[written], torch.Tensor)
        for index, value in enumerate(inputs)
        if value is inputs[written] and index != written % len(inputs)
    )


def inputs_text(
    config: TuningConfig,
    inputs: Sequence[Any],
    key_shapes: Shapes,
    *,
    takes_gaps: bool = False,
    keyed: KeyedArguments | None = None,
) -> str:
    known = (keyed or KeyedArguments(config, inputs, {})).inputs
    text = ", ".join(
        tensor_text(value, shape, takes_gaps=takes_gaps) if text is None else text
        for value, shape, text in zip(inputs, key_shapes, known, strict=True)
    )
    return f"{text}, in place on {list(aliases)}" if (aliases := aliases_of(config, inputs)) else text


def extras_of(runners: Sequence[TunableRunner], inputs: Sequence[Any]) -> tuple[str, ...]:
    found = []
    for runner in runners:
        if type(runner).get_cache_key_extras is not TunableRunner.get_cache_key_extras:
            extras = stable_text(runner.get_cache_key_extras(list(inputs)), of_function=_function_text)
            if extras not in ("()", "None"):
                found.append(f"{type(runner).__qualname__}: {shorten(extras)}")
    return tuple(found)


def _function_text(function: Any) -> str:
    return Reading().of_argument(function, exact=True)
