"""Text for values that is the same in every process: no address, and no hash seed."""

import dataclasses
import enum
import functools
import hashlib
import os
import re
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from disttune.spec.runner import TunableRunner, attributes_of, lasting

PLAIN_TYPES = frozenset((type(None), bool, int, float, str, torch.dtype))
EXACT_TYPES = PLAIN_TYPES - {float}  # whose values are in a key as they are

_MAX_DEPTH = 8
_MAX_LENGTH = 160
_ADDRESS = re.compile(r"( at )?0x[0-9a-fA-F]{6,}")
_OPAQUE_PACKAGES = ("triton", "logging", "threading", "_thread", "disttune", "mpi4py", "ctypes")

NameFunction = Callable[[Any], str]


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def shorten(text: str) -> str:
    return text if len(text) <= _MAX_LENGTH else f"{text[: _MAX_LENGTH - 20]}… #{digest(text)}"


def without_addresses(text: str) -> str:
    return _ADDRESS.sub("", text)


def code_text(value: Any) -> str:
    """Without its position. It differs between versions of Python."""
    if not isinstance(value, types.CodeType):
        return stable_text(value)
    return repr((value.co_code, value.co_names, value.co_varnames, list(map(code_text, value.co_consts))))


def stable_text(value: Any, parents: tuple[int, ...] = (), of_function: NameFunction | None = None) -> str:
    """Without `of_function`, a function or a method is known by its name alone."""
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
    return _compound_text(value, (*parents, id(value)), of_function)


def _compound_text(value: Any, parents: tuple[int, ...], of_function: NameFunction | None) -> str:
    def text(item: Any) -> str:
        return stable_text(item, parents, of_function)

    if isinstance(value, tuple | list):
        return f"({', '.join(map(text, value))})"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(text, value)))}}}"
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{text(k)}: {text(v)}' for k, v in value.items()))}}}"
    if isinstance(value, functools.partial):
        return f"partial{text((value.func, value.args, value.keywords))}"
    if isinstance(value, types.FunctionType | types.MethodType):
        return value.__qualname__ if of_function is None else of_function(value)
    if isinstance(value, TunableRunner):
        return f"{type(value).__qualname__}({arguments_text(value.unique_id(), parents, of_function)})"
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
        return without_addresses(repr(value)) if kind.__repr__ is not object.__repr__ else kind.__qualname__
    return f"{kind.__qualname__}({arguments_text(lasting(value, fields), parents, of_function)})"


def arguments_text(value: Any, parents: tuple[int, ...], of_function: NameFunction | None) -> str:
    if isinstance(value, dict) and all(isinstance(name, str) for name in value):
        return ", ".join(f"{name}={stable_text(value[name], parents, of_function)}" for name in sorted(value))
    if isinstance(value, tuple):
        return ", ".join(stable_text(item, parents, of_function) for item in value)
    return stable_text(value, parents, of_function)
