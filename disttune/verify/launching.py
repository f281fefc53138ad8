"""One launch for a check: from a given start, with all that it does recorded."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from disttune.spec.memory import bits_of, copy_of, copy_storages, storage_of, write_bits
from disttune.timing import Timer
from disttune.verify.guard import Arguments, InputGuard, Watched
from disttune.verify.layout import take_memory
from disttune.verify.poison import dirty_allocations, dirty_free_memory
from disttune.verify.randomness import RandomState
from disttune.verify.results import RESULT, Results, copied, leaves_of
from disttune.verify.state import gradient_of
from disttune.verify.walk import replaced

# It gets the arguments, and the copies in them by the id of their original.
Run = Callable[[Arguments, Mapping[int, Any]], Any]

_SPARE_BYTES = 64 << 20


class RecordedLauncher:
    """An argument that the op only reads is never written: other threads may be reading it. The op gets a copy."""

    def __init__(
        self,
        arguments: Arguments,
        guard: InputGuard,
        timer: Timer,
        randomness: RandomState,
        *,
        keeps_returned: bool,
        checks_layout: bool,
    ) -> None:
        self._arguments, self._guard, self._timer, self._randomness = arguments, guard, timer, randomness
        self._keeps_returned, self._checks_layout = keeps_returned, checks_layout
        self._copyable: dict[str, bool] = {}
        self._result_sizes: list[tuple[int, torch.device]] = []

    def can_start_otherwise(self, item: Watched) -> bool:
        if item.written:
            return True
        # A change to an object must reach the one that is watched, and not a copy that holds other tensors.
        is_in_changed_object = any(state.written and state.name == item.name for state in self._guard.states)
        # The whole storage is copied, as a kernel may read beyond the view that it is given.
        is_in_pool = item.tensor.untyped_storage().nbytes() > 8 * item.bits.nbytes + _SPARE_BYTES
        is_plain = type(item.argument) in (torch.Tensor, torch.nn.Parameter, np.ndarray)
        is_aliased = any(storage_of(other.tensor) == storage_of(item.tensor) for other in self._guard.written)
        is_usable = is_plain and item.bits.numel() > 0 and not (is_in_changed_object or is_in_pool or is_aliased)
        return is_usable and not self._guard.is_anchored and self._can_copy(item.name)

    def _can_copy(self, name: str) -> bool:
        """Whether the objects around an argument's tensors can be copied."""
        if name not in self._copyable:
            others = {id(item.argument): None for item in self._guard.watched if item.name == name}
            self._copyable[name] = False
            with contextlib.suppress(Exception):
                replaced(tuple(self._arguments), others)
                self._copyable[name] = True
        return self._copyable[name]

    def run(
        self, run: Run, start: Mapping[Watched, torch.Tensor], buffers: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()
    ) -> Results | Exception:
        """The exception is the op's own. In lockstep too it isn't fatal, provided that all ranks raise."""
        guard, returned, errors = self._guard, list[Any](), list[Exception]()
        guard.notice_others()
        guard.restore()
        copies = _copies_with({item: bits for item, bits in start.items() if not item.written}, guard)
        # Where arguments overlap, the last one's values stand.
        is_shared = len({storage_of(copy) for copy in copies.values()}) < len(copies)
        given = {item: _bits(copy).clone() if is_shared else start[item] for item, copy in copies.items()}
        others = {id(item.argument): _in_form_of(item.argument, copy) for item, copy in copies.items()}
        arguments = Arguments(*replaced(tuple(self._arguments), others)) if others else self._arguments
        saved = [(bits, bits.clone()) for bits, _ in buffers]

        def prepare() -> None:
            for bits, other in (*((item.bits, start[item]) for item in start if item not in copies), *buffers):
                write_bits(bits, other)
            dirty_free_memory(self._result_sizes)
            self._randomness.reseed()

        def launch() -> None:
            try:
                with dirty_allocations():
                    returned.append(run(arguments, others))
            except Exception as error:
                if not self._timer.lockstep:
                    raise
                errors.append(error)

        try:
            error = self._timer.first_launch(launch, prepare)
            self._randomness.attribute(None, keeps_stream=True)
            guard.notice_writes(returned, large_too=True)
            now = {item: _bits(copies[item]) if item in copies else item.bits for item in guard.watched}
            for item in copies:
                item.written |= item.snapshot is not None and not torch.equal(now[item], given[item])
            if error := error or next(iter(errors), None):
                return error.with_traceback(None)
            storages = {storage_of(copies.get(item, item.tensor)): item.name for item in reversed(guard.watched)}
            return self._recorded(returned, {item: copy_of(now[item]) for item in guard.written}, storages)
        finally:
            for bits, before in saved:
                write_bits(bits, before)

    def _recorded(
        self, returned: list[Any], written: dict[Watched, torch.Tensor], storages: dict[int | None, str]
    ) -> Results:
        guard = self._guard
        objects = {key for key, value in guard.objects.items() if not isinstance(value, torch.Tensor | np.ndarray)}
        leaves = dict(leaves_of(returned[0], RESULT, objects))
        for position, state in enumerate(guard.states):
            if state.written and state.has_changed():
                leaves.update(leaves_of(state.read(), f"what it leaves in {state.name} (#{position})", guard.objects))
        whole, returns_none = copied(returned[0]) if self._keeps_returned else None, returned[0] is None
        memory = take_memory(returned, storages, collects=self._checks_layout)
        self._result_sizes = [(m.view.nbytes, m.view.device) for m in memory if m.view is not None and not m.shares]
        return Results(leaves, written, self._randomness.drawn(), memory, whole, returns_none)


def _copies_with(start: Mapping[Watched, torch.Tensor], guard: InputGuard) -> dict[Watched, torch.Tensor]:
    """Tensors like the arguments in all but their values: in strides, alignment, attributes and what they share."""
    storages: dict[int | None, torch.UntypedStorage] = {}
    for device in {item.tensor.device for item in start}:
        own = {storage_of(item.tensor): item.tensor.untyped_storage() for item in start if item.tensor.device == device}
        storages.update(zip(own, copy_storages(list(own.values()), device, guard.room_behind_copies), strict=True))
    copies = {}
    for item, bits in start.items():
        tensor = item.tensor
        copy = copies[item] = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        copy.set_(storages[storage_of(tensor)], tensor.storage_offset(), tensor.shape, tensor.stride())
        write_bits(_bits(copy), bits)
        vars(copy).update(vars(tensor))
        if (gradient := gradient_of(tensor)) is not None and gradient.dtype == copy.dtype:
            copy.grad = gradient
    return copies


def _in_form_of(argument: Any, copy: torch.Tensor) -> Any:
    return copy.numpy() if isinstance(argument, np.ndarray) else copy


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    bits = bits_of(tensor)
    assert bits is not None
    return bits
