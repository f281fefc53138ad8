"""Checks a candidate's results against the default's, on one set of arguments."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import torch

from disttune.log import describe_error
from disttune.spec.memory import bits_of
from disttune.timing import Timer
from disttune.verify.compare import RUN, is_float, working_roundoff
from disttune.verify.guard import Arguments, InputGuard, Watched
from disttune.verify.launching import RecordedLauncher, Run
from disttune.verify.layout import layout_difference, reused
from disttune.verify.partials import are_partials, coverage
from disttune.verify.perturb import is_uniform, perturbation_size, perturbed, varied
from disttune.verify.poison import poisoned
from disttune.verify.randomness import RandomState
from disttune.verify.results import Case, Matches, Mismatch, Noise, Results

_PROBES = 2
_PROBES_OF_SMALL = 8  # a result of a few elements has no neighbours to show its noise
_SMALL = 4 * RUN
_REPEATABLE_WITHIN = 2.0**-5  # as a roundoff: atomic sums pass, and a source of random numbers of its own doesn't
_VARIED_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

Start = dict[Watched, torch.Tensor]


class VerificationError(Exception):
    """A tactic's results don't match the fallback's."""

    coverage = 0  # as `partials.coverage` gives it


class CannotCheck(Exception):
    """Nothing can be said of a candidate. With `may_pass`, other data or more memory would allow it."""

    def __init__(self, reason: str, *, may_pass: bool = False, default_raised: bool = False) -> None:
        super().__init__(reason)
        self.may_pass, self.default_raised = may_pass, default_raised


class Rules(NamedTuple):
    matches: Matches | None = None  # the op's own judge
    is_foreign: bool = False  # see Traits
    declares_writes: bool = False
    checks_layout: bool = False
    is_further: bool = False  # the candidate has passed on other arguments, which could tell right from wrong
    overwritable: frozenset[int] = frozenset()  # by id: see Traits
    outputs: frozenset[int] = frozenset()  # likewise


class Verifier:
    """The default's results are computed when the first candidate needs them.

    In lockstep, which launches are made mustn't depend on what this rank sees.
    """

    def __init__(
        self, default: Run, arguments: Arguments, guard: InputGuard, timer: Timer, randomness: RandomState, rules: Rules
    ) -> None:
        self._default, self._guard, self._rules, self._lockstep = default, guard, rules, timer.lockstep
        self._launcher = RecordedLauncher(
            arguments, guard, timer, randomness, keeps_returned=bool(rules.matches), checks_layout=rules.checks_layout
        )
        self._roundoff = working_roundoff(item.tensor for item in guard.watched if item.bits.numel())
        self._generators: dict[torch.device, torch.Generator] = {}
        self._cases: list[Case] | None = None
        self._obstacle: CannotCheck | None = None
        self._default_reuses = False
        self._family: Hashable = None

    def check(self, candidate: Run, family: Hashable = None) -> Exception | None:
        """The candidate's own error, a VerificationError, a CannotCheck, or None if it matches."""
        self._family = family
        if self._cases is None:
            self._cases = []
            try:
                self._cases = self._run_default()
            except CannotCheck as obstacle:
                self._obstacle = obstacle.with_traceback(None)
        if self._obstacle is not None and not self._lockstep:
            return self._obstacle
        objections = self._objections(candidate, self._cases)
        error = next(filter(None, list(objections) if self._lockstep else objections), None)
        return self._obstacle or error

    def _run_default(self) -> list[Case]:
        rules, lockstep = self._rules, self._lockstep
        # The caller's values come first, as the op may cache something that it derives from them.
        first = self._expect({})
        buffers = []
        if not (rules.is_further or rules.declares_writes):
            second = self._launcher.run(self._default, self._flipped())
            if isinstance(second, Results):
                self._default_reuses = bool(reused(first.memory, second.memory))
                # A collective's buffer may be written by a peer at any moment.
                buffers = [] if lockstep else self._buffers_of_runner(first, second)
            del second
        first = _without_views(first)
        operands = (item for item in self._guard.watched if item.argument is not None or item.written)
        uniform = [item for item in operands if item.bits.numel() and (is_uniform(item.before) or _is_one(item))]
        start, results = self._on_varied_data([item for item in uniform if not item.written], first)
        # What is still uniform after the op has worked on it in place needs other values too.
        in_place = [item for item in uniform if item in results.written and is_uniform(results.written[item])]
        other = {**start, **self._stale(start, results), **self._varied(in_place)}
        case = Case(start, results)
        if other.keys() != start.keys() or buffers or lockstep:
            # It may refuse what it finds in a buffer.
            with contextlib.suppress(*(() if lockstep else (CannotCheck,))):
                case = Case(other, self._expect(other, buffers), buffers)
        case.expected = _without_views(case.expected)
        own = Case({}, first)
        # An op that only overwrites gives the same from any start.
        needs_both = lockstep or bool(start) or (bool(case.start) and not self._agree(own, case.expected))
        cases = [case, own] if needs_both else [case]
        if not rules.is_further:
            is_blind = results.is_empty or (bool(set(uniform) - case.start.keys()) and results.is_uniform)
            self._obstacle = self._obstacle_in(cases, is_blind) or self._obstacle_among(uniform)
        for case in cases if lockstep else ():
            self._measure_noise(case)
        return cases

    def _obstacle_in(self, cases: list[Case], is_blind: bool) -> CannotCheck | None:
        case = cases[0]
        if not case.expected.has_data and self._rules.matches is None:
            return CannotCheck("the fallback returns nothing to compare, and isn't seen to write an input")
        unchanged = (torch.equal(bits, case.start_of(item)) for item, bits in case.expected.written.items())
        if not case.expected.leaves and case.expected.written and all(unchanged):
            return CannotCheck("the fallback leaves its arguments as they were, or a hook restores them", may_pass=True)
        if self._rules.matches is None and all(case.expected.is_all_nan for case in cases):
            return CannotCheck("the fallback's results are all NaN", may_pass=True)
        return CannotCheck("its inputs and results are constant or empty", may_pass=True) if is_blind else None

    def _obstacle_among(self, uniform: list[Watched]) -> CannotCheck | None:
        """A tactic that ignores zero points of 0 would pass. A kernel that declares nothing may have its locks here."""
        for item in () if self._rules.is_foreign or self._rules.matches else uniform:
            if item.bits.numel() > 1 and not (item.written or self._is_data(item)):
                advice = "list a workspace in scratch, or give it other values with tensor_initializers"
                return CannotCheck(f"{item.name} holds constant integers: {advice}", may_pass=True)
        return None

    def _on_varied_data(self, uniform: list[Watched], first: Results) -> tuple[Start, Results]:
        """Constant data proves nothing. Values of both signs tell the most, but the op may not be defined on them."""
        for keeps_sign in (False, True):
            if not (start := self._varied(uniform, keeps_sign)) and not self._lockstep:
                break
            results = self._launcher.run(self._default, start)
            if isinstance(results, Results) and (self._lockstep or not results.is_all_nan):
                return start, results
            if self._lockstep:
                break
        return {}, first

    def _varied(self, items: list[Watched], keeps_sign: bool = False) -> Start:
        return {
            item: varied(item.values(item.before), self._generator(item), keeps_sign=keeps_sign).view(item.bits.dtype)
            for item in items
            if self._launcher.can_start_otherwise(item) and self._is_data(item)
        }

    def _is_data(self, item: Watched) -> bool:
        """Integers may be locks, offsets or sizes. Those with a row for each of the op's rows, or of 8 bits, aren't."""
        dtype, shape = item.tensor.dtype, item.tensor.shape
        if is_float(dtype.to_real()) or (dtype == torch.bool and item.bits.numel() > 1):
            return True
        if self._rules.is_foreign or item.bits.numel() < 2 or dtype not in _VARIED_INTEGERS:
            return False
        return shape[:1] == self._guard.watched[0].tensor.shape[:1] or (dtype.itemsize == 1 and len(shape) > 1)

    def _flipped(self) -> Start:
        """An output that holds the right answer already shows only once its last bits are others."""
        items = (item for item in self._guard.watched if is_float(item.tensor.dtype.to_real()) or self._is_output(item))
        unwritten = (item for item in items if not (item.written or item.is_large))
        return {item: item.before ^ 1 for item in unwritten if self._launcher.can_start_otherwise(item)}

    def _is_output(self, item: Watched) -> bool:
        """Only the arguments are known not to be read, and not what a kernel reaches by an address."""
        return id(item.tensor) in self._rules.outputs and not self._guard.has_addresses

    def _stale(self, start: Start, results: Results) -> Start:
        stale = {}
        for item in self._guard.written:
            if self._rules.is_foreign and not (item.tensor.is_floating_point() or self._is_output(item)):
                continue  # it may be a lock
            before = start.get(item, item.before)
            other = poisoned(before, results.written.get(item, before), item.tensor.dtype, self._roundoff)
            if other is not None:
                stale[item] = other
        return stale

    def _buffers_of_runner(self, first: Results, second: Results) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Memory that the fallback fills and returns each time. It would hand a tactic the right answer."""
        buffers = []
        for earlier, later in reused(first.memory, second.memory):
            if later.view is None or earlier.version == later.version or (bits := bits_of(later.view)) is None:
                continue
            if (other := poisoned(bits, bits, later.view.dtype, self._roundoff)) is not None:
                buffers.append((bits, other))
        return buffers

    def _objections(self, candidate: Run, cases: list[Case]) -> Iterator[Exception | None]:
        excused: set[Watched] = set()
        # On the caller's own values first: its zeros are part of a sum of partial results.
        for case in reversed(cases):
            actual = self._launcher.run(candidate, case.start, case.buffers)
            if isinstance(actual, Exception):
                yield actual
                continue
            try:
                yield self._judge(case, actual, excused) or self._judge_layout(candidate, case, actual)
            except torch.OutOfMemoryError:
                raise
            except CannotCheck as obstacle:
                yield obstacle.with_traceback(None)
            del actual

    def _judge(self, case: Case, actual: Results, excused: set[Watched]) -> VerificationError | None:
        found = self._mismatch(case, actual, excused)
        if found is not None and case.noise is None:
            self._measure_noise(case)
            found = self._mismatch(case, actual, excused)
        while found is not None and (item := found.item) is not None and self._rules.is_foreign:
            values = item.values(actual.written[item]), case.expected_in(item).values, case.start_of(item)
            noise = (case.noise or {}).get(item)
            more = coverage(*values, self._roundoff, noise)
            if not (
                self._is_workspace(item, case, actual) or (not more and are_partials(*values, self._roundoff, noise))
            ):
                error = VerificationError(found.text)
                error.coverage = more
                return error
            excused.add(item)
            found = self._mismatch(case, actual, excused)
        return None if found is None else VerificationError(found.text)

    def _is_workspace(self, item: Watched, case: Case, actual: Results) -> bool:
        """An input that some configurations overwrite once they have read it, while others leave it alone."""

        def is_left_alone(item: Watched, results: Results) -> bool:
            return item not in results.written or torch.equal(results.written[item], case.start_of(item))

        outputs = (other for other in actual.written if id(other.tensor) not in self._rules.overwritable)
        if id(item.tensor) not in self._rules.overwritable or all(is_left_alone(other, actual) for other in outputs):
            return False
        if is_left_alone(item, actual):
            item.left_alone_by.add(self._family)
        # One family alone may just have lost the write.
        return is_left_alone(item, case.expected) or (is_left_alone(item, actual) and len(item.left_alone_by) > 1)

    def _judge_layout(self, candidate: Run, case: Case, actual: Results) -> VerificationError | None:
        if not self._rules.checks_layout:
            return None
        if text := layout_difference(actual.memory, case.expected.memory):
            return VerificationError(text)
        is_in_doubt = any(memory.is_borrowed or memory.is_retained for memory in actual.memory if not memory.shares)
        if is_in_doubt and not (self._lockstep or self._default_reuses or self._rules.is_further):
            again = self._launcher.run(candidate, case.start, case.buffers)
            if isinstance(again, Results) and reused(actual.memory, again.memory):
                return VerificationError("it returns the same memory each time, and the default doesn't")
        return None

    def _mismatch(self, case: Case, actual: Results, excused: set[Watched]) -> Mismatch | None:
        found = case.mismatches(actual, self._roundoff, self._rules.matches, is_foreign=self._rules.is_foreign)
        try:
            return next((mismatch for mismatch in found if mismatch.item not in excused), None)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return Mismatch(f"comparing its results raised {describe_error(error)}")

    def _agree(self, case: Case, results: Results, roundoff: float = 0.0, matches: Matches | None = None) -> bool:
        with contextlib.suppress(Exception):
            found = case.mismatches(results, max(roundoff, self._roundoff), matches, is_foreign=self._rules.is_foreign)
            return next(found, None) is None
        return False

    def _measure_noise(self, case: Case) -> None:
        """Raises CannotCheck, except in lockstep."""
        again = self._launcher.run(self._default, case.start, case.buffers)
        judges = {None, self._rules.matches}
        if isinstance(again, Exception) or not any(self._agree(case, again, _REPEATABLE_WITHIN, j) for j in judges):
            self._obstacle = CannotCheck("the fallback isn't repeatable")
            if not self._lockstep:
                raise self._obstacle
        del again
        is_small = self._lockstep or any(tensor.numel() < _SMALL for tensor in case.expected.tensors())
        probes = 0 if self._rules.matches else _PROBES_OF_SMALL if is_small and not self._lockstep else _PROBES
        noise: Noise = {}
        for _ in range(probes):
            probe = self._launcher.run(self._default, self._perturbed(case), case.buffers)
            for key, squares in case.noise_of(probe).items() if isinstance(probe, Results) else ():
                noise[key] = noise.get(key, 0.0) + squares / probes
        case.noise = noise

    def _perturbed(self, case: Case) -> Start:
        start, watched = dict(case.start), self._guard.watched
        is_narrow = any(item.tensor.is_floating_point() and item.tensor.element_size() < 4 for item in watched)
        for item in filter(self._launcher.can_start_otherwise, watched):
            values = item.values(case.start_of(item))
            moved = perturbed(values, perturbation_size(values, self._roundoff, is_narrow), self._generator(item))
            if moved is not None:
                start[item] = moved.view(item.bits.dtype)
        return start

    def _expect(
        self, start: Mapping[Watched, torch.Tensor], buffers: list[tuple[torch.Tensor, torch.Tensor]] | None = None
    ) -> Results:
        results = self._launcher.run(self._default, start, buffers or ())
        if isinstance(results, torch.OutOfMemoryError):
            raise results
        if isinstance(results, Exception):
            raise CannotCheck(f"the fallback raised {describe_error(results)}", default_raised=True)
        return results

    def _generator(self, item: Watched) -> torch.Generator:
        device = item.bits.device
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(0x5EED)
        return self._generators[device]


def _is_one(item: Watched) -> bool:
    """A scale of 1 says as little as a bias of 0."""
    return item.bits.numel() == 1 and is_float(item.tensor.dtype) and float(item.values(item.before)) == 1


def _without_views(results: Results) -> Results:
    return results._replace(memory=[memory._replace(view=None) for memory in results.memory])
