"""Checks a candidate's results against the fallback's."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from disttune.log import describe_error
from disttune.spec.memory import bits_of, storage_of, tensors_held_by, version_of, write_bits
from disttune.timing import Launch, Timer
from disttune.tuner.compare import difference, fields_of, is_all_nan, is_data, working_tolerance
from disttune.tuner.guard import InputGuard, Watched
from disttune.tuner.stale import dirty_allocations, dirty_free_memory, disturbed


class VerificationError(Exception):
    """A tactic's results don't match the fallback's."""


class _Results(NamedTuple):
    returned: Any
    written: dict[Watched, torch.Tensor]  # as bits
    originals: list[tuple[torch.Tensor, int]]  # the tensors that `returned` was copied from, with their versions


class _Start(NamedTuple):
    """The bits that memory is given before a launch, where they aren't the caller's."""

    inputs: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()
    buffers: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()  # the runner's own, which the guard doesn't restore


_UNDISTURBED = _Start()
_REQUANTISED_SHARE = 0.02


class Verifier:
    """One bucket's reference results, computed when the first leader needs them.

    In lockstep, the number of launches mustn't depend on what this rank sees.
    """

    def __init__(
        self,
        fallback: Launch,
        guard: InputGuard,
        timer: Timer,
        inputs: Sequence[Any],
        matches: Callable[[Any, Any], bool] | None,
        *,
        is_foreign: bool = False,
    ) -> None:
        self._is_foreign = is_foreign
        self._fallback, self._guard, self._timer, self._matches = fallback, guard, timer, matches
        operands = [value for index, value in enumerate(inputs) if index not in guard.scratch]
        self._tolerance = working_tolerance([*tensors_held_by(operands), *guard.tensors])
        self._cases: list[tuple[_Start, _Results]] = []  # with the fallback's results from that start
        self.skipped_because: str | None = None
        self.fallback_raised = False

    def check(self, launch: Launch) -> Exception | None:
        """Run `launch`, and return its error, if any. See `skipped_because` for whether it was compared."""
        if not self._cases and self.skipped_because is None:
            self._run_fallback()
        errors = []
        for start, expected in self._cases:
            if (error := self._check_case(launch, start, expected)) is not None:
                errors.append(error)
                if not self._timer.lockstep:
                    break
        # Ranks in lockstep launch equally often, whether or not they have something to compare with.
        for _ in range((2 if self._timer.lockstep else 1) - len(self._cases)):
            if isinstance(results := self._run(launch, _UNDISTURBED), Exception):
                errors.append(results)
        return errors[0] if errors else None

    def _check_case(self, launch: Launch, start: _Start, expected: _Results) -> Exception | None:
        actual = self._run(launch, start)
        if isinstance(actual, Exception):
            return actual
        try:
            mismatch = self._mismatch(actual, expected, self._matches)
        except Exception as error:
            mismatch = f"comparing its results raised {describe_error(error)}"
        return None if mismatch is None else VerificationError(mismatch)

    def _run_fallback(self) -> None:
        lockstep = self._timer.lockstep
        first = self._try_fallback(_UNDISTURBED)
        second = first and self._try_fallback(_UNDISTURBED)
        if first is None or second is None:
            return
        # A collective's buffer may be written by a peer at any moment.
        start = _Start(self._stale_inputs(first), [] if lockstep else self._buffers_of_runner(first, second))
        expected = self._try_fallback(start) if any(start) or lockstep else first
        if expected is None:
            if lockstep:
                return
            start, expected = _UNDISTURBED, first  # it checks what it finds in the buffer
            self.skipped_because, self.fallback_raised = None, False
        cases = [(start, expected)]
        # An op that only overwrites gives the same from any start, which also shows that it is repeatable.
        only_overwrites = bool(start.inputs) and not lockstep and self._agree(expected, first, [None])
        if lockstep or (start.inputs and not only_overwrites):
            cases.append((_UNDISTURBED, first))
        results = [[case.returned, *(item.values(bits) for item, bits in case.written.items())] for _, case in cases]
        if not is_data(results) and self._matches is None:
            self.skipped_because = "the fallback returns nothing to compare, and isn't seen to write an input"
        elif self._is_foreign and _changes_nothing(start, expected):
            self.skipped_because = (
                "the fallback leaves its arguments as they were, perhaps because a hook restores them"
            )
        elif self._matches is None and is_all_nan(results):
            self.skipped_because = "the fallback's results are all NaN"
        elif not only_overwrites and not self._agree(second, first, [None, self._matches]):
            self.skipped_because = "the fallback isn't repeatable"
        else:
            self._cases = [(start, case._replace(originals=[])) for start, case in cases]

    def _stale_inputs(self, results: _Results) -> list[tuple[torch.Tensor, torch.Tensor]]:
        inputs = []
        for item, after in results.written.items():
            assert item.snapshot is not None
            if self._is_foreign and not item.tensor.is_floating_point():  # it may be a lock
                continue
            if (other := disturbed(item.snapshot, after, item.tensor.dtype, self._tolerance)) is not None:
                inputs.append((item.bits, other))
        return inputs

    def _buffers_of_runner(self, first: _Results, second: _Results) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Memory that the fallback fills and returns each time. It would hand a tactic the right answer."""
        inputs, buffers = set(map(storage_of, self._guard.tensors)), []
        for (earlier, version), (later, new_version) in zip(first.originals, second.originals, strict=False):
            is_reused = storage_of(earlier) == storage_of(later) and storage_of(later) not in inputs
            bits = bits_of(later) if is_reused and version != new_version else None
            if bits is not None and (other := disturbed(bits, bits, later.dtype, self._tolerance)) is not None:
                buffers.append((bits, other))
        return buffers

    def _agree(self, one: _Results, other: _Results, judges: Sequence[Callable[[Any, Any], bool] | None]) -> bool:
        try:
            return any(self._mismatch(one, other, matches) is None for matches in judges)
        except Exception:
            return False

    def _try_fallback(self, start: _Start) -> _Results | None:
        causes: list[str] = []  # as text: an exception would hold the launch's tensors, in a cycle

        def launch() -> Any:
            try:
                return self._fallback()
            except Exception as error:  # not fatal even in lockstep, provided that all ranks raise
                causes.append(describe_error(error))
                return None

        results = self._run(launch, start)
        if isinstance(results, Exception):
            causes.append(describe_error(results))
        elif not causes:
            return results
        self.skipped_because, self.fallback_raised = f"the fallback raised {causes[0]}", True
        return None

    def _run(self, launch: Launch, start: _Start) -> _Results | Exception:
        returned = []
        saved = [(bits, bits.clone()) for bits, _ in start.buffers]

        def prepare() -> None:
            self._guard.restore()
            for bits, other in (*start.inputs, *start.buffers):
                write_bits(bits, other)
            if self._cases:
                dirty_free_memory(tensors_held_by(self._cases[0][1].returned))

        def run() -> None:
            with dirty_allocations():
                returned.append(launch())

        try:
            error = self._timer.first_launch(run, prepare)
            self._guard.notice_writes(returned)
            if error is not None:
                return error.with_traceback(None)
            originals = [(tensor, version_of(tensor)) for tensor in tensors_held_by(returned)]
            written = {item: item.bits.clone() for item in self._guard.written}
            return _Results(_copied(returned.pop()), written, originals)
        finally:
            for bits, before in saved:
                write_bits(bits, before)

    def _mismatch(self, actual: _Results, expected: _Results, matches: Callable[[Any, Any], bool] | None) -> str | None:
        pairs = []
        if expected.returned is not None or not actual.written:
            pairs.append(("its result", actual.returned, expected.returned, matches))
        # A function that was written for a tuple of results can't be given a single tensor.
        for_inputs = matches if expected.returned is None or isinstance(expected.returned, torch.Tensor) else None
        for item, bits in actual.written.items():
            wanted = expected.written.get(item, item.snapshot)
            assert wanted is not None
            if not torch.equal(bits, wanted) and not (self._is_foreign and _requantised(item, bits, wanted)):
                pairs.append((f"what it leaves in {item.name}", item.values(bits), item.values(wanted), for_inputs))
        for name, got, wanted, function in pairs:
            if function is None:
                if text := difference(got, wanted, self._tolerance):
                    return f"{name} doesn't match the fallback's: {text}"
            elif not function(got, wanted):
                return f"the verify function rejected {name}"
        return None


def _changes_nothing(start: _Start, results: _Results) -> bool:
    other = {id(bits): values for bits, values in start.inputs}
    pairs = ((bits, other.get(id(item.bits), item.snapshot)) for item, bits in results.written.items())
    return all(before is not None and torch.equal(after, before) for after, before in pairs)


def _requantised(item: Watched, actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Another order of summation moves a few 8-bit results to the next integer, and this kernel has no `verify`."""
    if item.tensor.dtype not in (torch.int8, torch.uint8):
        return False
    steps = (item.values(actual).short() - item.values(expected).short()).abs()
    return bool(steps.max() <= 1 and steps.count_nonzero() <= _REQUANTISED_SHARE * steps.numel())


def _copied(value: Any) -> Any:
    """Results may be views of inputs or of a runner's buffer, which the next launch overwrites."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {name: _copied(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_copied(item) for item in value]
        return value._make(items) if hasattr(value, "_make") else items if isinstance(value, list) else tuple(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for name, item in fields_of(value).items():
            object.__setattr__(value, name, _copied(item))
    return value
