"""What ops and runners are called in the cache: the same in every process, and different for different runners.

FlashInfer tells runners apart by `hash`, which holds addresses and the process's seed. So a name holds the values that
the hash is made of, and not the number.
"""

import contextlib
import dataclasses
import enum
import functools
import types
import weakref
from typing import Any

import torch

from disttune.integrations.flashinfer import internals
from disttune.integrations.flashinfer.internals import Runner
from disttune.spec.identity import PLAIN_TYPES, stable_text

PREFIX = "flashinfer:"

_MAX_DEPTH = 4
# They say which shard a rank holds. Ranks can share a search only if they have the same key.
_SHARD = frozenset(("tp_rank", "ep_rank", "pp_rank", "dp_rank", "cluster_rank", "local_expert_offset"))

_first_seen: dict[int, dict[str, tuple[int, Any]]] = {}  # by a runner's id: each attribute's id and text


class _Hashed(str):
    """What `hash` or `id` was given."""


class _FirstShard:
    """A runner as its `__hash__` reads it on the first rank."""

    def __init__(self, runner: Runner) -> None:
        self.__runner = runner

    def __getattr__(self, name: str) -> Any:
        return 0 if name in _SHARD else getattr(self.__runner, name)


def op_name(custom_op: str) -> str:
    return PREFIX + custom_op.removeprefix("flashinfer::")


def name_of(runner: Runner, inputs: Any) -> tuple[tuple[str, Any], ...]:
    """Pairs of a word and a plain value, which tell this runner from others of its class's name."""
    parts = [] if internals.is_named_by_extras(runner) else _settings(runner)
    if extras := runner.get_cache_key_extras(inputs):
        parts.append(("its extras", _text(extras)))
    return (*parts, ("its class", _class_text(runner.__class__)))


def _settings(runner: Runner) -> list[tuple[str, Any]]:
    if isinstance(method := internals.own_hash(runner), types.FunctionType):
        unsharded = runner if _SHARD.isdisjoint(method.__code__.co_names) else _FirstShard(runner)
        with contextlib.suppress(Exception):  # it may do arithmetic on a hash
            if isinstance(hashed := _describing(method)(unsharded), _Hashed):
                return [("its hash", str(hashed))]
    return _attributes(runner)


@functools.lru_cache(maxsize=512)
def _describing(method: types.FunctionType) -> types.FunctionType:
    """The same code, in which `hash` and `id` describe their argument."""

    def describe(value: Any) -> _Hashed:
        return _Hashed(_text((value.__class__, _settings(value)) if internals.is_runner(value) else value))

    names = {**method.__globals__, "hash": describe, "id": describe}
    return types.FunctionType(method.__code__, names, closure=method.__closure__)


def _attributes(runner: Runner) -> list[tuple[str, Any]]:
    """Buffers, tables and attributes that a runner gains as it works don't rename it. A changed setting does."""
    present = vars(runner)
    if (first := _first_seen.get(id(runner))) is None:
        names = (name for name in present if not name.endswith("_cache") and name not in _SHARD)
        first = _first_seen[id(runner)] = {name: (id(present[name]), _plain(present[name])) for name in names}
        weakref.finalize(runner, _first_seen.pop, id(runner), None)
    for name, (address, text) in first.items():
        value = present.get(name)
        is_replaced = id(value) != address and text is not None and not isinstance(value, torch.Tensor)
        if is_replaced or _is_setting(value):
            first[name] = id(value), _plain(value)
    return [(name, text) for name, (_, text) in first.items()]


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_setting, value))
    is_frozen = dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen  # type: ignore[union-attr]
    return type(value) in PLAIN_TYPES or isinstance(value, enum.Enum) or is_frozen


def _plain(value: Any) -> Any:
    return value if type(value) in PLAIN_TYPES else _text(value)


def _text(value: Any, depth: int = 0) -> str:
    if type(value) in PLAIN_TYPES:
        return repr(value)
    if type(value) in (tuple, list) and depth < _MAX_DEPTH:
        return f"({', '.join(_text(item, depth + 1) for item in value)})"
    if isinstance(value, types.FunctionType):  # lambdas have one name
        return f"{value.__qualname__}:{value.__code__.co_firstlineno}{_text(_closed_over(value))}"
    return stable_text(value)


@functools.lru_cache(maxsize=512)
def _class_text(kind: type) -> str:
    """Many runners' classes are made in a function, and take settings from its variables."""
    methods = (value for value in vars(kind).values() if isinstance(value, types.FunctionType))
    settings = sorted({pair for method in methods for pair in _closed_over(method)})
    module = "" if kind.__module__ in ("__main__", "__mp_main__") else f"{kind.__module__}."  # as a spawned one has it
    return module + kind.__qualname__ + "".join(f" {name}={text}" for name, text in settings)


def _closed_over(function: types.FunctionType) -> list[tuple[str, str]]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    values = ((name, cell.cell_contents) for name, cell in cells if cell != types.CellType())
    return [(name, _text(value)) for name, value in values if name not in _SHARD and _is_setting(value)]
