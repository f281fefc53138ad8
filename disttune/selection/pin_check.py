"""While tuning: whether a bucket can use its pin. If it can, it isn't measured, and otherwise it is."""

from collections.abc import Sequence

from disttune.cache import Entry, Evidence, Pin, describe_tactic
from disttune.cache.text import one_line
from disttune.measure.bucket_evaluator import BucketEvaluator
from disttune.measure.reports import Failure
from disttune.serving.call import Call, Candidate, LookupKey
from disttune.serving.pins import check_validity, mark_of, pick_of, refusal
from disttune.session.scope import Scope
from disttune.spec import OptimizationProfile
from disttune.spec.traits import UnusablePick


class PinCheck:
    def __init__(self, call: Call, scope: Scope) -> None:
        self._call, self._scope, self._table = call, scope, scope.state.table
        self._tried: dict[LookupKey, Candidate | None] = {}  # checked on this rank, but not yet accepted

    def is_due(self, lookup_key: LookupKey) -> bool:
        pin = self._table.pins.find(lookup_key)
        return pin is not None and mark_of(lookup_key, pin) not in self._scope.pinned

    def checked(self, lookup_key: LookupKey) -> Candidate | None:
        pin = self._table.pins.find(lookup_key)
        return pin and self._scope.pinned.get(mark_of(lookup_key, pin), self._tried.get(lookup_key))

    def check(
        self, lookup_key: LookupKey, profile: OptimizationProfile, evaluator: BucketEvaluator | None
    ) -> Candidate | None:
        """The pinned candidate, unless a lookup at the bucket's own size would refuse it."""
        pin = self._table.pins.find(lookup_key)
        if pin is None or not self.is_due(lookup_key):
            return self.checked(lookup_key)
        try:
            index, tactic = pick_of(pin, self._call.identities)
            runner = self._call.runners[index]
            tactic = tactic if evaluator is None else evaluator.as_listed(tactic)
            check_validity(lambda: runner.is_valid(tactic, profile.get_opt_shapes()), tactic)
        except UnusablePick as error:
            self._refuse(lookup_key, pin, str(error))
            return None
        self._tried[lookup_key] = pinned = Candidate.of(self._call.names[index], tactic)
        if evaluator is not None and not pinned.is_fallback and pinned not in evaluator.listing:
            # Serving can't tell, and would run it. So does tuning, or the two would differ.
            message = "%r is pinned to %s, which it doesn't list at %s. The pin is used unless its launch fails"
            shown = one_line(describe_tactic(pin.tactic))
            self._scope.notices.warn(("unlisted pin", pin.op), message, pin.op, shown, profile.get_opt_shapes())
        return pinned

    def fail(self, lookup_key: LookupKey, failure: Failure) -> None:
        pin = self._pin_at(lookup_key)
        self._table.pins.failures[mark_of(lookup_key, pin)] = cause = f"its launch failed: {failure}"
        self._table.invalidate()
        self._refuse(lookup_key, pin, cause)

    def accept(self, lookup_key: LookupKey, group: Sequence[str]) -> None:
        """`group` has agreed on it, if the op is collective."""
        pin, pinned = self._pin_at(lookup_key), self.checked(lookup_key)
        assert pinned is not None
        self._scope.pinned[mark_of(lookup_key, pin)] = pinned
        if group:
            self._table.pins.agree(lookup_key, pin, group)
            self._table.invalidate()
        key, environment, group_size = lookup_key
        unmeasured = Entry(
            key, environment, None, group_size, self._call.identity_of(pinned), pin.tactic,
            self._call.runner_versions, {}, "", True, (), 0, "", 1, Evidence(),
        )  # fmt: skip
        shown = (self._table.find(lookup_key) or unmeasured).under(pin)
        self._scope.session.summary.pinned[shown.storage_key] = shown

    def _pin_at(self, lookup_key: LookupKey) -> Pin:
        pin = self._table.pins.find(lookup_key)
        assert pin is not None
        return pin

    def _refuse(self, lookup_key: LookupKey, pin: Pin, cause: str) -> None:
        self._scope.pinned[mark_of(lookup_key, pin)] = None
        self._scope.state.notices.said(("pin", pin.op))
        message = "%r is measured at %s, because %s. It stays pinned in the file"
        self._scope.notices.warn(("pin", pin.op), message, pin.op, lookup_key[0].shapes, one_line(refusal(pin, cause)))
