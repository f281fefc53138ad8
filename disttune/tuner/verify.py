"""Checks a candidate's results against the fallback's."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from disttune.log import describe_error
from disttune.spec.memory import bits_of, storage_of, version_of, write_bits
from disttune.timing import Launch, Timer
from disttune.tuner.compare import difference, fields_of, is_all_nan, is_data, working_tolerance
from disttune.tuner.environment import tensors_in
from disttune.tuner.guard import InputGuard, Watched
from disttune.tuner.stale import DirtyAllocations, dirty_free_memory, disturbed


class VerificationError(Exception):
    """A tactic's results don't match the fallback's."""


class _Results(NamedTuple):
    returned: Any
    written: dict[Watched, torch.Tensor]  # as bits
    originals: list[tuple[torch.Tensor, int]]  # the tensors that `returned` was copied from, with their versions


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
    ) -> None:
        self._fallback, self._guard, self._timer, self._matches = fallback, guard, timer, matches
        self._tolerance = working_tolerance([*tensors_in(list(inputs)), *guard.tensors])
        self._start: dict[Watched, torch.Tensor] = {}
        self._buffers: list[tuple[torch.Tensor, torch.Tensor]] = []  # the bits of each, and what they start as
        self._expected: _Results | None = None
        self.skipped_because: str | None = None
        self.fallback_raised = False

    def check(self, launch: Launch) -> Exception | None:
        """Run `launch`, and return its error, if any. See `skipped_because` for whether it was compared."""
        if self._expected is None and self.skipped_because is None:
            self._run_fallback()
        actual = self._run(launch)
        if isinstance(actual, Exception):
            return actual
        if self._expected is None:
            return None
        try:
            mismatch = self._mismatch(actual, self._expected, self._matches)
        except Exception as error:
            mismatch = f"comparing its results raised {describe_error(error)}"
        return None if mismatch is None else VerificationError(mismatch)

    def _run_fallback(self) -> None:
        first = self._try_fallback()
        second = first and self._try_fallback()
        if first is None or second is None:
            return
        for item, after in first.written.items():
            if item.snapshot is not None and (bits := disturbed(item.snapshot, after, item.tensor.dtype)) is not None:
                self._start[item] = bits
        # A collective's buffer may be written by a peer at any moment.
        self._buffers = [] if self._timer.lockstep else self._buffers_of_runner(first, second)
        expected = self._try_fallback() if self._start or self._buffers or self._timer.lockstep else first
        if expected is None and not self._timer.lockstep:  # it checks what it finds in the buffer
            self._start, self._buffers, expected = {}, [], first
            self.skipped_because, self.fallback_raised = None, False
        if expected is None:
            return
        results = [expected.returned, *(item.values(bits) for item, bits in expected.written.items())]
        if not is_data(results) and self._matches is None:
            self.skipped_because = "the fallback returns nothing to compare, and isn't seen to write an input"
        elif self._matches is None and is_all_nan(results):
            self.skipped_because = "the fallback's results are all NaN"
        elif not self._is_repeatable(second, first):
            self.skipped_because = "the fallback isn't repeatable"
        else:
            self._expected = expected._replace(originals=[])

    def _buffers_of_runner(self, first: _Results, second: _Results) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Memory that the fallback fills and returns each time. It would hand a tactic the right answer."""
        inputs, buffers = set(map(storage_of, self._guard.tensors)), []
        for (earlier, version), (later, new_version) in zip(first.originals, second.originals, strict=False):
            is_reused = storage_of(earlier) == storage_of(later) and storage_of(later) not in inputs
            bits = bits_of(later) if is_reused and version != new_version else None
            if bits is not None and (other := disturbed(bits, bits, later.dtype)) is not None:
                buffers.append((bits, other))
        return buffers

    def _is_repeatable(self, second: _Results, first: _Results) -> bool:
        try:
            return any(self._mismatch(second, first, matches) is None for matches in (None, self._matches))
        except Exception:
            return False

    def _try_fallback(self) -> _Results | None:
        causes: list[str] = []  # as text: an exception would hold the launch's tensors, in a cycle

        def launch() -> Any:
            try:
                return self._fallback()
            except Exception as error:  # not fatal even in lockstep, provided that all ranks raise
                causes.append(describe_error(error))
                return None

        results = self._run(launch)
        if isinstance(results, Exception):
            causes.append(describe_error(results))
        elif not causes:
            return results
        self.skipped_because, self.fallback_raised = f"the fallback raised {causes[0]}", True
        return None

    def _run(self, launch: Launch) -> _Results | Exception:
        returned = []
        saved = [(bits, bits.clone()) for bits, _ in self._buffers]

        def start() -> None:
            self._guard.restore()
            for bits, other in (*((item.bits, other) for item, other in self._start.items()), *self._buffers):
                write_bits(bits, other)
            if self._expected is not None:
                dirty_free_memory(tensors_in(self._expected.returned))

        def run() -> None:
            with DirtyAllocations():
                returned.append(launch())

        try:
            error = self._timer.first_launch(run, start)
            self._guard.notice_writes(returned)
            if error is not None:
                return error.with_traceback(None)
            originals = [(tensor, version_of(tensor)) for tensor in tensors_in(returned)]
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
            if not torch.equal(bits, wanted):
                pairs.append((f"what it leaves in {item.name}", item.values(bits), item.values(wanted), for_inputs))
        for name, got, wanted, function in pairs:
            if function is None:
                if text := difference(got, wanted, self._tolerance):
                    return f"{name} doesn't match the fallback's: {text}"
            elif not function(got, wanted):
                return f"the verify function rejected {name}"
        return None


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
