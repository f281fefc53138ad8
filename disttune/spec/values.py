"""What a key has of a value that isn't a tensor among the inputs: all that may choose a path in the code.

One rule covers containers and objects: each item or attribute counts as if it were an argument.
"""

import array
import contextlib
import dataclasses
import enum
import functools
import math
import os
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from disttune.spec.bytecode import assigned_in, closed_over, read_in
from disttune.spec.identity import EXACT_TYPES, code_text, digest, shorten, stable_text, without_addresses
from disttune.spec.inputs import tensor_text
from disttune.spec.profile import FakeTensor
from disttune.spec.runner import TunableRunner, attributes_of, lasting

LEFT_OUT = "_"
# Part of a value would give a key that calls with other values share, so a call whose key has this is never tuned.
NO_KEY = "<no key>"

MAX_VALUES = 10_000  # in an argument, which is read at every call
_MAX_VALUES_READ_ONCE = 200_000
_MAX_DEPTH = 64

_KEYED = (type(None), bool, int, str, bytes, enum.Enum, torch.dtype, np.integer, np.bool_, slice, range)
_NAMED = (type, types.ModuleType, torch.device, torch.Stream, torch.Event, os.PathLike, np.ndarray)
_SPECIAL_FLOATS = {value: repr(value) for value in (0.0, 1.0, -1.0, math.inf, -math.inf)}
# The insides of their objects differ between ranks and processes, or fill up as the program runs.
_HANDLES = (
    *("asyncio.", "concurrent.", "ctypes.", "_ctypes.", "_io.", "logging.", "multiprocessing.", "queue.", "random."),
    *("socket.", "subprocess.", "tempfile.", "threading.", "_thread.", "weakref.", "disttune.", "mpi4py."),
    *("torch._", "torch.cuda.", "torch.distributed.", "torch.fx.", "torch.jit.", "torch.utils.hooks."),
    *("triton.backends.", "triton.compiler.", "triton.runtime.interpreter.", "triton.runtime.jit."),
)
# Attributes that Dynamo, FSDP and transformers add. They hold an address, a UUID and a seeded hash.
_MARKS = ("_torchdynamo", "_is_torch_compile", "__composable_api_state_key", "_original_object_hash")
_COPIED_IN_TORCH = ("torch.optim", "torch.distributions", "torch.amp")


class NoKey(Exception):
    """A value is too large or too deep to be read whole, or reading it raises."""


def is_keyed(value: Any) -> bool:
    """Whether a value that isn't a tensor is in the key as it is."""
    return isinstance(value, _KEYED) or (isinstance(value, tuple) and all(map(is_keyed, value)))


def float_text(value: float) -> str | None:
    """Code has paths of its own for a few values, and for a sign. The rest, learning rates too, share a key."""
    return _SPECIAL_FLOATS.get(value) or (None if value > 0 else "negative" if value < 0 else "nan")


class Reading:
    """The texts of values, and what they leave out.

    A float shares its text with others only where a check can put another in its place. Elsewhere it is `exact`.
    What is read only `once`, and not at every call, may be larger, and has the sizes of its tensors.
    """

    def __init__(self, *, once: bool = False) -> None:
        self.floats: list[Any] = []  # those that share their text
        self.methods: list[types.MethodType] = []  # whose objects may hold some of those, the innermost first
        self.shapes: list[tuple[int, ...]] = []  # of tensors. They may be dynamic, and so aren't in the text
        self._limit = self._left = _MAX_VALUES_READ_ONCE if once else MAX_VALUES
        self._once, self._has_cycle = once, False
        self._parents: list[int] = []
        self._known: dict[tuple[int, bool], tuple[str, Any]] = {}  # with the value, which keeps its id taken

    def of_argument(self, value: Any, *, exact: bool = False) -> str:
        if is_keyed(value):
            return shorten(stable_text(value))
        self._left, self._parents, self._has_cycle = self._limit, [], False
        try:
            text = shorten(self.text(value, exact))
        except NoKey:
            return NO_KEY
        # In a copy, what refers back to its holder would still reach the original's floats.
        return self.of_argument(value, exact=True) if self._has_cycle and not exact else text

    def text(self, value: Any, exact: bool) -> str:
        """Raises NoKey."""
        if (kind := type(value)) in EXACT_TYPES:
            return repr(value)
        if issubclass(kind, float | np.floating):
            return self._float(value, exact)
        if (known := self._known.get((address := id(value), exact))) is not None:
            return known[0]
        if address in self._parents:
            self._has_cycle = True
            return f"{len(self._parents) - self._parents.index(address)} up"
        if len(self._parents) >= _MAX_DEPTH:
            raise NoKey
        read, is_copied = _reader_of(kind)  # type: ignore[arg-type]
        self._parents.append(address)
        try:
            text = shorten(read(self, value, exact or not is_copied))
        except Exception:
            raise NoKey from None
        self._parents.pop()
        self._known[address, exact] = text, value
        return text

    def captured_by(self, function: types.FunctionType, but: Any = None) -> list[str]:
        """Its closure, without the variables that it assigns."""
        assigned, read = assigned_in(function.__code__), read_in(function.__code__)
        return [
            f"{name}={text}"
            for name, value in closed_over(function)
            if name not in assigned and (but is None or value is not but)
            if (text := self._captured(name, value, is_read=name in read))
        ]

    def _captured(self, name: str, value: Any, *, is_read: bool = True) -> str:
        """Nothing for a container that is a log or a cache, or is still empty."""
        is_container = issubclass(type(value), list | dict | set | deque)
        is_left_out = is_container and (not value or not is_read or name.endswith("_cache"))
        return "" if is_left_out else self._texts((value,), True)[0]

    def _texts(self, values: Any, exact: bool) -> list[str]:
        self._left -= len(values)
        if self._left < 0:
            raise NoKey
        return [self.text(value, exact) for value in list(values)]  # a copy, as another thread may change them

    def _fields(self, fields: Mapping[Any, Any], exact: bool) -> list[str]:
        names = sorted(fields, key=str)
        return list(map("{}={}".format, names, self._texts([fields[name] for name in names], exact)))

    def _float(self, value: Any, exact: bool) -> str:
        if exact:
            return repr(float(value))
        if (text := float_text(float(value))) in (None, "negative"):
            self.floats.append(value)
        return text or LEFT_OUT

    def _leaf(self, value: Any, exact: bool) -> str:
        return stable_text(value)

    def _buffer(self, value: Any, exact: bool) -> str:
        return f"{type(value).__qualname__}[{len(value)}]"

    def _tensor(self, value: Any, exact: bool) -> str:
        if torch.nn.parameter.is_lazy(value) or getattr(value, "is_nested", False):  # it has no shape
            return f"{type(value).__qualname__} of {value.dtype}"
        shape = tuple(value.shape)
        self.shapes.append(shape)
        return f"{tensor_text(value, shape)} {list(shape) if self._once else f'{len(shape)}d'}"

    def _sequence(self, value: Any, exact: bool) -> str:
        return f"({', '.join(self._texts(value, exact))}){self._subclass(value, exact)}"

    def _set(self, value: Any, exact: bool) -> str:
        return f"{{{', '.join(sorted(self._texts(value, exact)))}}}"

    def _mapping(self, value: Any, exact: bool) -> str:
        if len(value) > self._left:
            raise NoKey
        pairs = list(value.items())
        names, items = self._texts([name for name, _ in pairs], True), self._texts([item for _, item in pairs], exact)
        texts = list(map("{}: {}".format, names, items))
        ordered = texts if isinstance(value, OrderedDict) else sorted(texts)
        return f"{{{', '.join(ordered)}}}{self._subclass(value, exact)}"

    def _subclass(self, value: Any, exact: bool) -> str:
        return "" if type(value).__module__ == "builtins" else f" {self._object(value, exact, has_items=True)}"

    def _function(self, value: types.FunctionType, exact: bool) -> str:
        given, code = value.__defaults__ or (), value.__code__
        names = code.co_varnames[: code.co_argcount][-len(given) :]
        defaults = (*zip(names, given, strict=False), *(value.__kwdefaults__ or {}).items())
        parts = [*self.captured_by(value), *(self._captured(*default) for default in defaults)]
        name = f"{value.__qualname__}#{_code_digest(value.__code__, str(value.__globals__.get('__file__')))}"
        return f"{name}({', '.join(parts)})" if parts else name

    def _method(self, value: types.MethodType, exact: bool) -> str:
        text = f"{self.text(value.__func__, True)} of {self.text(value.__self__, exact)}"
        if not exact:
            self.methods.append(value)
        return text

    def _builtin(self, value: Any, exact: bool) -> str:
        is_bound = not isinstance(value.__self__, types.NoneType | types.ModuleType | type)
        return f"{value.__qualname__} of {self.text(value.__self__, True)}" if is_bound else str(value.__qualname__)

    def _partial(self, value: Any, exact: bool) -> str:
        return f"partial({', '.join(self._texts((value.func, value.args, value.keywords), True))})"

    def _runner(self, value: TunableRunner, exact: bool) -> str:
        return f"{type(value).__qualname__}({self.text(value.unique_id(), True)})"

    def _module(self, value: Any, exact: bool) -> str:
        fields = _settings_of(value)
        if isinstance(value, torch.jit.ScriptModule):  # its settings are in C, and its constants in its code
            fields = {"name": value.original_name, "code": value.code if value._c._has_method("forward") else None}
        for table in ("_parameters", "_buffers", "_modules"):
            fields.pop(table, None)
            fields.update(getattr(value, table).items())
        for name, parameter in value._parameters.items():
            if parameter is not None and not torch.nn.parameter.is_lazy(parameter):  # its shape isn't dynamic
                fields[name] = f"{tensor_text(parameter, parameter.shape)} {list(parameter.shape)}"
        if len(value._modules) > 1:
            fields["in order"] = " ".join(value._modules.keys())
        for table in ("_forward_pre_hooks", "_forward_hooks"):
            if hooks := vars(value).get(table):
                fields[table] = tuple(hooks.values())  # their keys are serial numbers
        return f"{type(value).__qualname__}({', '.join(['training'] * value.training + self._fields(fields, exact))})"

    def _object(self, value: Any, exact: bool, *, has_items: bool = False) -> str:
        kind = type(value)
        if fields := _settings_of(value):
            return f"{kind.__qualname__}({', '.join(self._fields(fields, exact))})"
        if not has_items and kind.__repr__ is not object.__repr__:  # its state may be in C
            with contextlib.suppress(Exception):
                # By convention, a text in angle brackets describes this one object, and any other spells out a value.
                if not (text := repr(value)).startswith("<"):
                    return without_addresses(text)
        return kind.__qualname__ if has_items else self._handle(value, exact)

    def _handle(self, value: Any, exact: bool) -> str:
        kind = type(value)
        if kind.__module__.startswith(("torch._ops", "torch._library")) or hasattr(kind, "__members__"):
            return without_addresses(str(value))  # an operator, or an enum of C++
        if kind.__module__ == "torch.distributed.tensor.placement_types":
            return repr(value)
        if kind.__name__ == "ReduceOp" and kind.__module__.startswith("torch."):
            return str(value.op)
        if callable(value) or (hasattr(kind, "run") and hasattr(kind, "__getitem__")):  # a function, or a kernel
            for name in ("fn", "__wrapped__", "__qualname__", "__name__", "name"):
                if callable(inner := getattr(value, name, None)) or isinstance(inner, str):
                    return f"{kind.__qualname__}({self.text(inner, True)})"
        return kind.__qualname__


_Read = Callable[[Reading, Any, bool], str]
_READERS: Iterable[tuple[Any, _Read, bool]] = (
    ((torch.Tensor, FakeTensor), Reading._tensor, False),
    ((*_KEYED, *_NAMED, complex, np.generic), Reading._leaf, False),
    ((bytearray, array.array), Reading._buffer, False),
    (types.FunctionType, Reading._function, False),
    (types.MethodType, Reading._method, True),
    (types.BuiltinFunctionType, Reading._builtin, False),
    (functools.partial, Reading._partial, False),
    (torch.nn.Module, Reading._module, True),
    (TunableRunner, Reading._runner, False),
    ((list, tuple, deque), Reading._sequence, True),
    ((set, frozenset, type({}.keys()), type({}.values())), Reading._set, False),
    (dict, Reading._mapping, True),
    (types.MappingProxyType, Reading._mapping, False),
    (types.SimpleNamespace, Reading._object, True),
)


@functools.lru_cache(maxsize=1024)
def _reader_of(kind: type) -> tuple[_Read, bool]:
    """And whether `verify.walk.replaced` makes a copy of such a value, with other floats."""
    is_special = issubclass(kind, list | tuple | deque | dict) and kind.__module__ not in ("builtins", "collections")
    can_copy = not hasattr(kind, "__del__") and (not is_special or hasattr(kind, "_make"))
    for kinds, read, is_copied in _READERS:
        if issubclass(kind, kinds):
            return read, is_copied and can_copy
    if any(f"{base.__module__}.".startswith(_HANDLES) for base in kind.__mro__):
        return Reading._handle, False
    module = str(kind.__module__)
    is_library = module.partition(".")[0] in ("torch", "triton", "pathlib") and not module.startswith(_COPIED_IN_TORCH)
    is_copied = kind.__new__ is object.__new__ and (not is_library or dataclasses.is_dataclass(kind))
    return Reading._object, is_copied and can_copy


def _settings_of(value: Any) -> dict[str, Any]:
    try:
        attributes = attributes_of(value)
    except TypeError:  # state that lives in C
        return {}
    flags = {name: item for name, item in attributes.items() if type(item) is bool and name.endswith("_cache")}
    settings = lasting(value, attributes) | flags  # `use_cache` is no cache
    return {name: item for name, item in settings.items() if not name.startswith(_MARKS)}


@functools.lru_cache(maxsize=4096)
def _code_digest(code: types.CodeType, file: str) -> str:
    """The file's name stands for the module's, which is `__main__` in a script."""
    return digest(f"{PurePath(file).stem} {code_text(code)}")
