"""Remembering lookups, under signatures that are much cheaper to build than a key. This is the serving path."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from disttune.serving.environment import device_of
from disttune.spec import FakeTensor, TunableRunner, TuningConfig
from disttune.spec.identity import EXACT_TYPES
from disttune.spec.runner_identity import identity_of, known_identities
from disttune.spec.signature import aliases_of, extras_of, is_ignored
from disttune.spec.values import Reading, float_text, is_keyed

Answer = TypeVar("Answer")

MAX_REMEMBERED = 4096

# What a malformed or unusual call raises here. It then goes the long way, which reports what is really wrong.
NO_SIGNATURE = (AttributeError, LookupError, TypeError, RuntimeError)

_KWARGS = object()
_NO_EXTRAS = TunableRunner.get_cache_key_extras


def call_signature(
    op: str, runners: Sequence[TunableRunner], config: TuningConfig, inputs: Sequence[Any], kwargs: dict[str, Any]
) -> Hashable:
    """Equal only for calls that have the same lookup under `config`."""
    signature: Hashable = op
    # Nested, because growing one flat tuple costs more than hashing several.
    for runner in runners:
        kind = type(runner)
        signature = signature, kind, known_identities.get(id(runner)) or identity_of(runner), runner.version
        if kind.get_cache_key_extras is not _NO_EXTRAS:
            signature = signature, extras_of((runner,), inputs)
    for value in inputs:
        if type(value) is Tensor or (value is not None and isinstance(value, Tensor)):
            signature = signature, value.shape, value.stride(), value.dtype, value.device
        else:
            signature = signature, None if value is None else _mark(value, config, inputs)
    if config.mutates and len(set(map(id, inputs))) < len(inputs):
        signature = signature, aliases_of(config, inputs)
    if kwargs:
        ignored = config.key_ignore
        return (
            signature,
            *[(name, _mark(value, config, ())) for name, value in kwargs.items() if name not in ignored],
            _KWARGS,
        )
    return signature


def config_signature(config: TuningConfig, inputs: Sequence[Any]) -> Hashable:
    """All that a lookup takes from a config. Functions can't be compared, so it holds their answers."""
    parts: list[Any] = [config.tune_max_num_tokens, config.key_ignore, config.collective, config.comm]
    for spec in config.dynamic_tensor_specs:
        index, dim = spec.input_idx, spec.dim_idx
        if type(index) is not int or type(dim) is not int:
            index, dim = _as_tuple(index), _as_tuple(dim)
            parts += index, dim, spec.map_to_tuning_buckets(inputs[index[0]].shape[dim[0]])
        else:
            parts += index, dim, spec.map_to_tuning_buckets(inputs[index].shape[dim])
    for constraint in config.constraint_specs:
        parts.append((constraint.input_idx, constraint.dim_idx))
    return tuple(parts)


def remember(memo: dict[Hashable, Answer], signature: Hashable, answer: Answer) -> None:
    if len(memo) >= MAX_REMEMBERED:
        memo.clear()
    memo[signature] = answer


def _as_tuple(indexes: Any) -> tuple[int, ...]:
    return (indexes,) if isinstance(indexes, int) else tuple(indexes)


def _mark(value: Any, config: TuningConfig, inputs: Sequence[Any]) -> object:
    """`inputs` is empty for a kwarg. An object is read at every call, since nothing tells that it has changed."""
    if (kind := type(value)) in EXACT_TYPES:
        return kind, value  # with its type, because 1 == True
    if kind is float:
        return float_text(value) or float
    if kind is Tensor or isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, FakeTensor):
        return FakeTensor, tuple(value.shape), value.dtype, value.device
    if is_keyed(value):
        return repr(value)
    if config.key_ignore and inputs:
        places = (index for index, other in enumerate(inputs) if other is value)
        if all(is_ignored(config, inputs, index) for index in places):
            return device_of((value,))
    reading = Reading()
    return reading.of_argument(value), device_of((value,)), *reading.shapes
