"""Checks a candidate's results against the fallback's."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from disttune.log import describe_error
from disttune.timing import Launch, Timer
from disttune.tuner.compare import difference, is_data, working_tolerance
from disttune.tuner.environment import tensors_in
from disttune.tuner.guard import SNAPSHOT_LIMIT_BYTES, InputGuard, Watched, overwrite


class VerificationError(Exception):
    """A tactic's results don't match the fallback's."""


class _Results(NamedTuple):
    returned: Any
    written: dict[Watched, torch.Tensor]  # as bits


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
        self._tolerance = working_tolerance(tensors_in(list(inputs)))
        self._start: dict[Watched, torch.Tensor] = {}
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
        self._start = {item: bits for item in first.written if (bits := _disturbed(item, first)) is not None}
        expected = self._try_fallback() if self._start or self._timer.lockstep else first
        if expected is None and not self._timer.lockstep:  # it checks what it finds in the buffer
            self._start, expected, self.skipped_because, self.fallback_raised = {}, first, None, False
        if expected is None:
            return
        if not is_data(first.returned) and not first.written and self._matches is None:
            self.skipped_because = "the fallback returns nothing to compare, and isn't seen to write an input"
        elif not self._is_repeatable(second, first):
            self.skipped_because = "the fallback isn't repeatable"
        else:
            self._expected = expected

    def _is_repeatable(self, second: _Results, first: _Results) -> bool:
        try:
            return any(self._mismatch(second, first, matches) is None for matches in (None, self._matches))
        except Exception:
            return False

    def _try_fallback(self) -> _Results | None:
        raised: list[Exception] = []

        def launch() -> Any:
            try:
                return self._fallback()
            except Exception as error:  # not fatal even in lockstep, provided that all ranks raise
                raised.append(error)
                return None

        results = self._run(launch)
        if isinstance(results, Exception) or raised:
            cause = results if isinstance(results, Exception) else raised.pop()
            self.skipped_because, self.fallback_raised = f"the fallback raised {describe_error(cause)}", True
            return None
        return results

    def _run(self, launch: Launch) -> _Results | Exception:
        returned = []

        def start() -> None:
            self._guard.restore()
            for item, bits in self._start.items():
                overwrite(item, bits)

        def run() -> None:
            with _DirtyAllocations():
                returned.append(launch())

        error = self._timer.first_launch(run, start)
        self._guard.notice_writes(returned)
        if error is not None:
            return error
        return _Results(_copied(returned.pop()), {item: item.bits.clone() for item in self._guard.written})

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


def _disturbed(item: Watched, results: _Results) -> torch.Tensor | None:
    """Other starting values for elements that the fallback didn't change, where a missing write wouldn't show."""
    before = item.snapshot
    if before is None or not 0 < before.nbytes <= SNAPSHOT_LIMIT_BYTES:
        return None
    unchanged, dtype = results.written[item] == before, item.tensor.real.dtype
    # An update in place leaves a few elements alone by rounding.
    by_chance = 4 * torch.finfo(dtype).eps if dtype in (torch.float16, torch.bfloat16, torch.float32) else 0.0
    if int(unchanged.sum()) <= by_chance * before.numel():
        return None
    if not dtype.is_floating_point or before.element_size() == 1:
        # Towards zero, so that an index stays in range and an fp8 stays a number. 8 is one fp8 exponent step.
        step = 8 if dtype.is_floating_point else 1
        other = torch.where(
            (before & 0x7F if dtype.is_floating_point else before) >= step, before - step, before + step
        )
    else:
        values = before.view(dtype).nan_to_num(0.0, 0.0, 0.0)
        other = torch.where(values == 0, 1.0, values / 2).to(dtype).view(before.dtype)
    return torch.where(unchanged, other, before)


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
    return value


class _DirtyAllocations(TorchFunctionMode):
    """Fills new, uninitialised tensors. Otherwise they tend to reuse the memory of the last right answer."""

    _ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in self._ALLOCATORS and result.layout is torch.strided and not result.is_quantized:
            if result.element_size() == 1:
                result.data.view(torch.uint8).fill_(0x7F if result.is_floating_point() else 1)
            else:
                result.data.fill_(math.nan if result.is_floating_point() or result.is_complex() else 1)
        return result
