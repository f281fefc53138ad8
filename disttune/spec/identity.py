"""Text for runners and key values that is the same in every process: no address, and no hash seed."""

import dataclasses
import enum
import functools
import hashlib
import os
import re
import types
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from disttune.spec.runner import TunableRunner, attributes_of, lasting

_MAX_DEPTH = 8
_MAX_LENGTH = 160
_ADDRESS = re.compile(r"( at )?0x[0-9a-fA-F]{6,}")
_OPAQUE_PACKAGES = ("triton", "logging", "threading", "_thread", "disttune", "mpi4py", "ctypes")

_PLAIN = frozenset((type(None), bool, int, float, str, torch.dtype))
_MAX_PLAIN_IDENTITIES = 1024

# By id, because runners may be unhashable, frozen, or equal to each other.
known_identities: dict[int, str] = {}
_watchers: dict[int, weakref.ref[TunableRunner]] = {}
_plain_identities: dict[tuple[Any, ...], str] = {}  # for runners that are made anew for each call


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def identity_of(runner: TunableRunner) -> str:
    address = id(runner)
    identity = known_identities.get(address)
    if identity is None:
        if TunableRunner not in type(runner).__mro__:
            raise TypeError(f"runners must be TunableRunner instances, not {runner!r}")
        identity = known_identities[address] = _read_identity(runner)
        _watchers[address] = weakref.ref(runner, functools.partial(_forget, address))
    return identity


def _forget(address: int, _: object, tables: tuple[dict[int, Any], ...] = (known_identities, _watchers)) -> None:
    for table in tables:  # a default argument, as globals are gone when the last runners die at exit
        table.pop(address, None)


def _read_identity(runner: TunableRunner) -> str:
    kind = type(runner)
    is_default = kind.unique_id is TunableRunner.unique_id
    # The attributes decide the default id, and are quicker to read than it is.
    source: Any = object.__getstate__(runner) if is_default else runner.unique_id()
    values = (*source, *source.values()) if type(source) is dict else source if type(source) is tuple else (source,)
    kinds = tuple(map(type, values))
    plain = (kind, type(source), values, kinds) if _PLAIN.issuperset(kinds) else ()
    identity = _plain_identities.get(plain)
    if identity is None:
        identity = f"{kind.__qualname__}({shorten(_arguments_text(runner.unique_id() if is_default else source))})"
        if len(_plain_identities) >= _MAX_PLAIN_IDENTITIES:
            _plain_identities.clear()
        if plain:
            _plain_identities[plain] = identity
    return identity


def identities_of(runners: Sequence[TunableRunner]) -> tuple[str, ...]:
    """One identity a runner, all different. Namesakes are told apart by module, then by order."""
    names = [identity_of(runner) for runner in runners]
    if len(set(names)) < len(names):
        names = [
            f"{type(runner).__module__}.{name}" if names.count(name) > 1 else name
            for runner, name in zip(runners, names, strict=True)
        ]
        names = [f"{name}#{n + 1}" if (n := names[:i].count(name)) else name for i, name in enumerate(names)]
    return tuple(names)


def shorten(text: str) -> str:
    return text if len(text) <= _MAX_LENGTH else f"{text[: _MAX_LENGTH - 20]}… #{digest(text)}"


def stable_text(value: Any, parents: tuple[int, ...] = ()) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__qualname__}.{value.name or value.value}"
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | complex | str | bytes | torch.dtype):
        return repr(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, torch.device):
        return value.type  # the index differs between ranks that do the same work
    if isinstance(value, torch.Stream | torch.Event):
        return type(value).__qualname__
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))  # a path's attributes include its hash
    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
        return str(getattr(value, "__qualname__", value.__name__))
    if id(value) in parents or len(parents) >= _MAX_DEPTH:
        return type(value).__qualname__
    return _compound_text(value, (*parents, id(value)))


def _compound_text(value: Any, parents: tuple[int, ...]) -> str:
    def text(item: Any) -> str:
        return stable_text(item, parents)

    if isinstance(value, tuple | list):
        return f"({', '.join(map(text, value))})"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(text, value)))}}}"
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{text(k)}: {text(v)}' for k, v in value.items()))}}}"
    if isinstance(value, functools.partial):
        return f"partial{text((value.func, value.args, value.keywords))}"
    if isinstance(value, types.FunctionType | types.MethodType):
        return value.__qualname__
    if isinstance(value, TunableRunner):
        return f"{type(value).__qualname__}({_arguments_text(value.unique_id(), parents)})"
    kind = type(value)
    if kind.__module__.partition(".")[0] in _OPAQUE_PACKAGES:
        # Handles and compiled kernels fill with run-time state. Only a kernel's name says what it is.
        return str(getattr(value, "__name__", kind.__qualname__))
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value) if field.compare}
    else:
        try:
            fields = attributes_of(value)
        except TypeError:  # state that lives in C
            fields = {}
    if not fields:
        return _ADDRESS.sub("", repr(value)) if kind.__repr__ is not object.__repr__ else kind.__qualname__
    return f"{kind.__qualname__}({_arguments_text(lasting(value, fields), parents)})"


def _arguments_text(value: Any, parents: tuple[int, ...] = ()) -> str:
    if isinstance(value, dict) and all(isinstance(name, str) for name in value):
        return ", ".join(f"{name}={stable_text(value[name], parents)}" for name in sorted(value))
    if isinstance(value, tuple):
        return ", ".join(stable_text(item, parents) for item in value)
    return stable_text(value, parents)
