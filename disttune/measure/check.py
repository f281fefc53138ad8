"""One rank's check of a bucket's leader: what it is compared with, and on which arguments."""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from contextvars import ContextVar

from disttune.measure.isolated_launcher import IsolatedBucketLauncher
from disttune.measure.local_launcher import LaunchSpec, LocalLauncher
from disttune.measure.reports import CheckResult, Failure
from disttune.measure.variants import Variant, Variants
from disttune.serving.call import Candidate
from disttune.serving.listing import Listing
from disttune.timing.compiling import first_launches
from disttune.verify.election import Agreement, elect
from disttune.verify.guard import Arguments
from disttune.verify.state import CannotRestoreError
from disttune.verify.verifier import VerificationError

# The program may never have a variant's sizes, so an op inside a tactic isn't tuned for them, and doesn't miss.
ON_VARIANT = ContextVar("on_variant", default=False)

_VOTERS = 6  # each may cost a compilation, but only after a mismatch


class BucketCheck:
    """`local` guards the arguments, wherever `launcher` runs the candidates."""

    def __init__(
        self,
        spec: LaunchSpec,
        listing: Listing,
        variants: Variants,
        local: LocalLauncher,
        launcher: LocalLauncher | IsolatedBucketLauncher,
    ) -> None:
        self._spec, self._listing, self._variants, self._guard = spec, listing, variants, local.guard
        self._write_same_bits = local.write_same_bits
        self._run_once, self._compare = launcher.run_once, launcher.compare
        self._family = spec.family_of
        self._has_fallback = not spec.traits.is_foreign
        self._elected: Candidate | None = None
        self._lists: dict[str, Listing | None] = {}

    def variants_for(self, candidate: Candidate) -> list[str]:
        """Those for which it would be served."""
        return [name for name, _ in self._served(candidate, list(self._variants.named))]

    def result_for(
        self, candidate: Candidate, launched: Sequence[Candidate], names: Sequence[str] | None
    ) -> CheckResult:
        """`launched` have run here already. `names` limits the variants."""
        verifies = self._spec.config.verify is not False
        if candidate == self._spec.fallback:
            return CheckResult(None, None if verifies else "verify is off")
        reference, checked = (
            self._on_bucket(candidate, launched) if verifies else (None, CheckResult(None, "verify is off"))
        )
        if checked.failure or checked.default:
            return checked
        if reference is not None and self._changes_bits(candidate, reference):
            error = VerificationError("it rounds unlike the configuration that the program's first launch has run")
            return CheckResult(Failure.of(self._spec.rank, error))
        with contextlib.closing(
            self._served(candidate, list(self._variants.named) if names is None else names)
        ) as served:
            objections = (self._on_variant(candidate, reference, *variant) for variant in served)
            # In lockstep the other ranks go on, whatever this one has found.
            objection = next(filter(None, list(objections) if self._spec.lockstep else objections), None)
        lists = [self._lists.get(name) for name in self._variants.named]
        # Spaces with one digest may still differ in a few points.
        has_one_list = all(other and other.digest == self._listing.digest and candidate in other for other in lists)
        return objection or checked._replace(has_one_list=has_one_list)

    def _changes_bits(self, candidate: Candidate, reference: Candidate) -> bool:
        """A first launch that was outvoted, or that doesn't repeat its own bits, has none that are worth keeping."""
        if candidate == reference or self._spec.tactic_of(reference) != self._spec.traits.went_on_with:
            return False
        return not self._write_same_bits([reference, candidate]) and self._write_same_bits([reference, reference])

    def _on_bucket(self, candidate: Candidate, launched: Sequence[Candidate]) -> tuple[Candidate, CheckResult]:
        if self._has_fallback:
            checked = self._compare(candidate, self._spec.fallback)
            if not checked.fallback_raised or self._fallback_runs_the_call(candidate):
                return self._spec.fallback, checked
            self._has_fallback = False
            if self._spec.lockstep:  # it is asked again if the other ranks have found the same
                return self._spec.fallback, checked
        return self._among_peers(candidate, launched)

    def _fallback_runs_the_call(self, candidate: Candidate) -> bool:
        """If it doesn't, the op has none. If it does, it only refuses the inputs that were built for the bucket."""
        if self._variants.is_own or self._spec.lockstep:
            return False
        with self._guarded(self._variants.own) as arguments:
            return arguments is None or not self._compare(candidate, self._spec.fallback, arguments).fallback_raised

    def _among_peers(self, leader: Candidate, launched: Sequence[Candidate]) -> tuple[Candidate, CheckResult]:
        """Without a fallback the first candidate that runs is the reference, unless the others outvote it."""
        if self._elected is None:
            first = next(self._that_run([*self._spec.tactics, leader]))
            if self._spec.lockstep:
                self._elected = first
            else:
                others = sorted(
                    (c for c in launched if c != first), key=lambda c: self._family(c) == self._family(first)
                )
                witness = leader if leader != first else next(iter(others), None)
                checked = CheckResult(None) if witness is None else self._compare(witness, first)
                if checked.failure is None:
                    return first, checked
                self._elected = elect(self._voters(first, witness), leader, self._agreement, self._family)
        return self._elected, CheckResult(None) if leader == self._elected else self._compare(leader, self._elected)

    def _voters(self, first: Candidate, witness: Candidate | None) -> list[Candidate]:
        listed = list(self._spec.tactics)
        families = list({self._family(candidate): candidate for candidate in listed}.values())
        spread = families[:: max(len(families) // _VOTERS, 1)]
        voters = self._that_run(list(dict.fromkeys([first, witness or first, *spread, *listed])))
        return list(itertools.islice(voters, _VOTERS + 1))

    def _that_run(self, candidates: Sequence[Candidate]) -> Iterator[Candidate]:
        return (candidate for candidate in candidates if self._runs(candidate))

    def _runs(self, candidate: Candidate) -> bool:
        if self._spec.lockstep:
            return self._run_once(candidate) is None
        # Another process may still be compiling it, and a first launch waits for that.
        return first_launches([candidate], self._run_once)[candidate] is None

    def _agreement(self, candidate: Candidate, reference: Candidate) -> Agreement:
        checked = self._compare(candidate, reference)
        return Agreement(checked.failure is None and checked.default is None, checked.coverage)

    def _on_variant(
        self, candidate: Candidate, reference: Candidate | None, name: str, arguments: Arguments
    ) -> CheckResult | None:
        if reference is None or reference == candidate or not self._variants.named[name].is_launched:
            return None
        token = ON_VARIANT.set(True)
        try:
            checked = self._compare(candidate, reference, arguments)
        finally:
            ON_VARIANT.reset(token)
        if (failure := checked.failure) is not None:
            return CheckResult(failure._replace(message=f"{name}, {failure.message}"))
        # Where the default raises, the program has no answer to change.
        return checked if checked.default and not checked.fallback_raised else None

    def _served(self, candidate: Candidate, names: Sequence[str]) -> Generator[tuple[str, Arguments], None, None]:
        for name in names:
            variant = self._variants.named[name]
            if not variant.is_launched and (name in self._lists or self._spec.traits.is_ready_made):
                continue
            with self._guarded(variant) as arguments:
                if arguments is None:
                    continue
                if name not in self._lists:
                    self._lists[name] = self._variants.listed(variant, arguments)
                is_listed = (listed := self._lists[name]) is None or candidate in listed
                if is_listed and self._variants.is_valid(candidate, self._spec.tactic_of(candidate), arguments):
                    yield name, arguments

    @contextlib.contextmanager
    def _guarded(self, variant: Variant) -> Iterator[Arguments | None]:
        """The caller's own tensors, which the bucket may have no use for, are at the mercy of a listing or a worker."""
        self._guard.restore()
        arguments, guard = self._variants.build(variant), None
        try:
            if arguments is not None and variant.shapes is not None:
                guard = self._spec.guard(arguments, self._guard)
        except CannotRestoreError:
            arguments = None
        try:
            yield arguments
        finally:
            if guard is not None:
                guard.notice_writes()
                guard.release()
