"""The state of one argument, apart from a tensor's elements: how to read it, and how to put it back."""

import contextlib
import functools
import pickle
import queue
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from disttune.spec.memory import version_of
from disttune.verify.walk import CALLABLES, is_leaf, parts_of, refill


class CannotRestoreError(RuntimeError):
    """A trial might change something for good, so none is run."""


class State:
    """`read` gives a value that `write` takes back. `name` is the argument that holds it."""

    def __init__(self, name: str, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self.name, self.read, self.write = name, read, write
        self.before = read()
        self.written = False

    def has_changed(self) -> bool:
        return self.has_changed_since(self.before)

    def restore(self) -> None:
        if self.has_changed():
            self.write(self.before)

    def has_changed_since(self, earlier: Any) -> bool:
        return bool(self.read() != earlier)


class _Parts(State):
    def __init__(self, name: str, value: Any) -> None:
        super().__init__(name, lambda: parts_of(value), lambda parts: refill(value, parts))

    def has_changed_since(self, earlier: Any) -> bool:
        now = self.read()
        return list(now) != list(earlier) or any(item is not earlier[key] for key, item in now.items())


class _TensorHeader(State):
    """Which memory a tensor shows, and its gradient. `out=` may resize a tensor, and an optimizer drops gradients."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        super().__init__(name, lambda: [tensor.data, gradient_of(tensor)], functools.partial(_set_header, tensor))

    def has_changed_since(self, earlier: Any) -> bool:
        data, gradient = earlier
        return _view_of(self._tensor) != _view_of(data) or gradient_of(self._tensor) is not gradient


def _set_header(tensor: torch.Tensor, header: list[Any]) -> None:
    """Not a method, which would make a cycle that keeps the tensor."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data, tensor.grad = header


class _WholeTensor(State):
    """One whose memory can't be had as bits: sparse, quantised, nested, or a wrapper of other tensors."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self._tensor, self._version = tensor, version_of(tensor)
        super().__init__(name, tensor.clone, tensor.copy_)

    def has_changed(self) -> bool:
        return version_of(self._tensor) != self._version

    def has_changed_since(self, earlier: Any) -> bool:
        return False  # only its version tells

    def restore(self) -> None:
        if self.has_changed() or self._tensor.is_inference():  # which has no version to tell by
            with torch.inference_mode(self._tensor.is_inference()):
                self.write(self.before)
            self._version = version_of(self._tensor)


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf else None


def state_of(name: str, value: Any, *, has_bits: bool = False) -> State | None:
    """None for what can't change, and for a handle. With `has_bits`, someone else looks after the elements."""
    if isinstance(value, torch.Tensor):
        return _TensorHeader(name, value) if has_bits else _WholeTensor(name, value)
    if isinstance(value, torch.Generator):
        return _pickled(name, lambda: value.get_state().numpy(), lambda s: value.set_state(torch.from_numpy(s)))
    if isinstance(value, np.ndarray):
        is_covered = has_bits or not value.flags.writeable
        return None if is_covered else _pickled(name, value.copy, functools.partial(np.copyto, value))
    if is_leaf(value) or isinstance(value, CALLABLES):
        return None
    if isinstance(value, Iterator | queue.SimpleQueue):
        raise CannotRestoreError(f"{name} holds a {type(value).__name__}, whose state couldn't be put back")
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return State(name, value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState):
        return _pickled(name, value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _pickled(name, lambda: bits.state, lambda state: setattr(bits, "state", state))
    if isinstance(value, set):
        return State(name, value.copy, lambda items: value.symmetric_difference_update(value ^ items))
    if isinstance(value, bytearray):
        return State(name, lambda: bytes(value), lambda data: value.__setitem__(slice(None), data))
    with contextlib.suppress(TypeError, ValueError):
        if not (memory := memoryview(value).cast("B")).readonly:
            return State(name, memory.tobytes, lambda data: memory.__setitem__(slice(None), data))
    return None if type(value) is tuple else _Parts(name, value)


def _pickled(name: str, read: Callable[[], Any], write: Callable[[Any], object]) -> State:
    """For states that hold arrays, which `==` doesn't reduce to a bool."""
    return State(name, lambda: pickle.dumps(read()), lambda data: write(pickle.loads(data)))


def _view_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
