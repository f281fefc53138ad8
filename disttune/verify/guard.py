"""Keeps trials from changing the caller's arguments."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from disttune.spec import TuningConfig
from disttune.spec.inputs import checked_index
from disttune.spec.memory import (
    bits_of,
    copy_of,
    equal_bits,
    rewind_version,
    storage_of,
    tensors_held_by,
    version_of,
    write_bits,
)
from disttune.verify.addresses import at_distances, pointed_at, possible_distances, room_for_distances
from disttune.verify.state import CannotRestoreError, State, gradient_of, state_of
from disttune.verify.threads import OtherThreads, pause
from disttune.verify.walk import reachable

LARGE_BYTES = 512 << 20  # comparing such an input after each candidate would take longer than the race

_MAX_OBJECTS = 200_000


class Arguments(NamedTuple):
    inputs: list[Any]
    kwargs: dict[str, Any]


@dataclass(eq=False)
class Watched:
    name: str
    tensor: torch.Tensor
    bits: torch.Tensor
    argument: torch.Tensor | np.ndarray | None  # None if the op reaches it in another way
    written: bool
    version: int
    snapshot: torch.Tensor | None = None  # on the host, if the device has no room
    left_alone_by: set[Hashable] = field(default_factory=set)  # the families of candidates that don't write it

    @property
    def before(self) -> torch.Tensor:
        """The caller's bits."""
        return self.bits if self.snapshot is None or not self.written else self.snapshot.to(self.bits.device)

    @property
    def is_large(self) -> bool:
        return self.bits.nbytes > LARGE_BYTES

    def has_changed(self, *, compares: bool = True) -> bool:
        assert self.snapshot is not None
        return version_of(self.tensor) != self.version or (compares and self.has_changed_since(self.snapshot))

    def has_changed_since(self, earlier: torch.Tensor) -> bool:
        return not equal_bits(self.bits, earlier)

    def read(self) -> torch.Tensor:
        return copy_of(self.bits, None if self.snapshot is None else self.snapshot.device)

    def write(self, bits: torch.Tensor) -> None:
        write_bits(self.bits, bits)

    def restore(self) -> None:
        assert self.snapshot is not None
        self.write(self.snapshot)

    def values(self, bits: torch.Tensor) -> torch.Tensor:
        """`bits` in the tensor's own dtype. A complex number is two real ones."""
        return bits.view(self.tensor.dtype.to_real())


class InputGuard:
    """One copy of all that the arguments hold. Only what turns out to be written is restored before each trial.

    Raises CannotRestoreError. `declares_all` says that the op writes nothing but `config.mutates`. `addresses` are
    the integer arguments of a kernel that computes with pointers. The copies of `outer`, which must have been restored,
    are shared.
    """

    def __init__(
        self,
        config: TuningConfig,
        arguments: Arguments,
        *,
        declares_all: bool = False,
        addresses: Sequence[int] | None = None,
        outer: "InputGuard | None" = None,
    ) -> None:
        inputs, kwargs = arguments
        mutates = {checked_index(index, inputs, "mutates") for index in config.mutates}
        scratch = {checked_index(index, inputs, "scratch") for index in config.scratch}
        self.obstacle: CannotRestoreError | None = None  # to any further trial
        self._others = OtherThreads()
        self.watched: list[Watched] = []
        self.states: list[State] = []
        self.uncompared: list[Watched] = []  # only put back at the end
        self.objects: dict[int, Any] = {}  # all that is protected, by id
        # Declared ones first, as what is passed twice goes by its first name.
        for index in sorted(set(range(len(inputs))) - scratch, key=lambda index: (index not in mutates, index)):
            self._add(f"input {index}", inputs[index], index in mutates)
        for name, value in kwargs.items():
            self._add(f"argument {name[1:]!r}" if name.startswith("*") else f"kwarg {name!r}", value, False)
        tensors = [item.tensor for item in self.watched]
        distances = set() if addresses is None else possible_distances(tensors, addresses)
        distant = at_distances(tensors, distances)
        self.room_behind_copies = room_for_distances(tensors, distances) if distances else 0
        self.is_anchored = bool(distant)  # a copy of an argument would lie at another distance
        self.has_addresses = self.is_anchored
        own = set(map(storage_of, tensors))
        if not declares_all:
            numbers = [*(addresses or ()), *(value for value in self.objects.values() if type(value) is int)]
            self._add_pointed_at([tensor for tensor in distant if storage_of(tensor) not in own], numbers)
        self._first = next(tensors_held_by([*inputs, *kwargs.values()]), None)
        shared = {} if outer is None else {id(item.tensor): item.snapshot for item in outer.watched}
        for item in self.watched:
            if (snapshot := shared.get(id(item.tensor))) is not None:
                item.snapshot = snapshot
            elif item.written or not declares_all:
                item.snapshot = _snapshot(item)
        self.expect_writes(() if outer is None else outer.written_names)

    @property
    def written(self) -> list[Watched]:
        return [item for item in self.watched if item.written]

    @property
    def written_names(self) -> set[tuple[str, int]]:
        return {label for label, item in self._labelled() if item.written}

    @property
    def has_writes(self) -> bool:
        return any(item.written for item in self.watched) or any(state.written for state in self.states)

    def expect_writes(self, names: Collection[tuple[str, int]]) -> None:
        """These were seen to be written at another size."""
        for label, item in self._labelled():
            item.written |= label in names and item.snapshot is not None

    def restore(self) -> None:
        for state in self.states:
            if state.written:
                state.restore()
        for item in self.written:
            item.restore()

    def notice_others(self) -> None:
        """Before a launch. What has changed since the last one, while other threads ran, is their doing."""
        if self._others.have_run():
            self._give_up(self._changed(large_too=False))

    def notice_writes(
        self, outputs: Any = None, *, large_too: bool = False, repeat: Callable[[], object] | None = None
    ) -> None:
        """After a launch: learn what the op writes, even with the values that it held already.

        `repeat` launches it again, to tell its writes from those of another thread.
        """
        returned = {_memory_of(tensor) for tensor in tensors_held_by(outputs)} - {None}
        for item in self.watched:
            # An input that comes back as a result is an `out` argument, unless it is the first passing through.
            is_out = item.tensor is not self._first and _memory_of(item.tensor) in returned
            item.written |= is_out and item.snapshot is not None
        changed = self._changed(large_too=large_too)
        if changed and self._others.have_run():
            self._give_up(foreign := _changed_by_others(changed, repeat))
            changed = [part for part in changed if part not in foreign]
        for part in changed:
            part.written = True

    def release(self) -> None:
        """Put everything back, and free the copies."""
        self.notice_others()
        states, watched = self.states, self.watched + self.uncompared
        self.states, self.watched, self.uncompared, self.objects, self._first = [], [], [], {}, None
        for state in states:
            state.restore()
        for item in watched:
            if item.snapshot is not None:
                # Compared first, because memory that nobody writes may be mapped read-only.
                if item.written or not equal_bits(item.bits, item.snapshot):
                    item.restore()
                rewind_version(item.tensor, item.version)

    def _changed(self, *, large_too: bool) -> list[Watched | State]:
        """Of those that aren't known to be written."""
        items = (item for item in self.watched if item.snapshot is not None and not item.written)
        states = (state for state in self.states if not state.written and state.has_changed())
        return [*states, *(item for item in items if item.has_changed(compares=large_too or not item.is_large))]

    def _give_up(self, shared: Sequence[Watched | State]) -> None:
        """Restoring these would undo another thread's work."""
        for part in shared:
            self.obstacle = CannotRestoreError(f"another thread changes {part.name}, so it couldn't be put back")
            if isinstance(part, Watched):
                part.snapshot = None
            else:
                self.states.remove(part)

    def _labelled(self) -> Iterable[tuple[tuple[str, int], Watched]]:
        return (((item.name, position), item) for position, item in enumerate(self.watched))

    def _add(self, name: str, argument: Any, is_declared: bool) -> None:
        for value in reachable(argument, self.objects):
            if len(self.objects) > _MAX_OBJECTS:
                raise CannotRestoreError(f"{name} holds more than {_MAX_OBJECTS:,} objects, too many to put back")
            if torch.nn.parameter.is_lazy(value):
                raise CannotRestoreError(f"{name} holds a lazy module, whose first call couldn't be undone")
            has_bits = self._watch(name, _as_tensor(value), value, is_declared)
            if (state := state_of(name, value, has_bits=has_bits)) is not None:
                self.states.append(state)
            for tensor in _attached_to(value):
                if id(tensor) not in self.objects:
                    self._watch(f"a tensor that is attached to {name}", tensor, None, False)

    def _add_pointed_at(self, distant: list[torch.Tensor], numbers: Sequence[int]) -> None:
        for tensor in (*distant, *pointed_at([item.tensor for item in self.watched], numbers)):
            self.has_addresses = True
            self._watch("a tensor that it has the address of", tensor, None, False)

    def _watch(self, name: str, tensor: torch.Tensor | None, argument: Any, is_declared: bool) -> bool:
        if tensor is None or (bits := bits_of(tensor)) is None:
            return False
        self.watched.append(Watched(name, tensor, bits, argument, is_declared, version_of(tensor)))
        return True


def _changed_by_others(changed: list[Watched | State], repeat: Callable[[], object] | None) -> list[Watched | State]:
    """The op's own change comes again with each launch, and not between launches."""
    found = {part: part.read() for part in changed}
    pause()
    foreign = [part for part in changed if part.has_changed_since(found[part])]
    if repeat is None or foreign:
        return foreign
    for part in changed:
        part.restore()
        if isinstance(part, Watched):
            rewind_version(part.tensor, part.version)
    repeat()
    foreign = [part for part in changed if not part.has_changed()]
    for part in foreign:
        part.write(found[part])
    return foreign


def _as_tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, np.ndarray) and value.flags.writeable:
        with contextlib.suppress(TypeError, ValueError):  # a dtype or strides that torch doesn't have
            return torch.from_numpy(value)
    return value if isinstance(value, torch.Tensor) else None


def _attached_to(value: Any) -> list[torch.Tensor]:
    """Tensors that the op may reach, although no copy of `value` could hold others in their place."""
    if isinstance(value, torch.jit.ScriptModule):
        return [*value.parameters(recurse=False), *value.buffers(recurse=False)]
    return list(tensors_held_by([gradient_of(value), vars(value)])) if isinstance(value, torch.Tensor) else []


def _snapshot(item: Watched) -> torch.Tensor:
    for device in dict.fromkeys((item.bits.device, torch.device("cpu"))):
        with contextlib.suppress(torch.OutOfMemoryError):
            return copy_of(item.bits, device)
    raise CannotRestoreError(f"there is no room for a copy of {item.name} ({item.bits.nbytes >> 20} MiB)")


def _memory_of(tensor: torch.Tensor) -> tuple[int, int] | None:
    return (tensor.data_ptr(), tensor.numel()) if tensor.layout is torch.strided and tensor.numel() else None
