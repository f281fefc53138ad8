"""The pins that one rank holds, and which of them a collective op's group shares."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from disttune.cache import Pin, Pins, decode_tactic, describe_tactic
from disttune.cache.pins import runners_called
from disttune.log import describe_error
from disttune.serving.call import LookupKey
from disttune.spec.traits import UnusablePick


class PinTable:
    """Whoever changes it invalidates the entry table that holds it."""

    def __init__(self) -> None:
        self.own = Pins()
        self.ops: frozenset[str] = frozenset()  # a lookup of any other op needn't ask further
        self.failures: dict[Hashable, str] = {}  # of a pinned tactic's launch while tuning, by `mark_of`
        self._joint: tuple[Pins, frozenset[str]] = Pins(), frozenset()
        self._agreed: dict[LookupKey, tuple[Pin, frozenset[str]]] = {}

    def load(self, pins: Iterable[Pin], processes: Sequence[str]) -> None:
        """All of `processes` now hold the same pins."""
        self.own = self.own.replaced_by(pins)
        self.ops |= self.own.ops
        if len(processes) > 1:
            self._joint, self._agreed = (self.own, frozenset(processes)), {}

    def agree(self, lookup_key: LookupKey, pin: Pin, group: Sequence[str]) -> None:
        self._agreed[lookup_key] = pin, frozenset(group)

    def find(self, lookup_key: LookupKey) -> Pin | None:
        return _find(self.own, lookup_key)

    def shared(self, lookup_key: LookupKey, group: Sequence[str]) -> Pin | None:
        """The pin that all of a collective op's group know. One that only some of them use is a deadlock."""
        if (agreed := self._agreed.get(lookup_key)) is not None and agreed[1].issuperset(group):
            return agreed[0]
        pins, processes = self._joint
        return _find(pins, lookup_key) if processes.issuperset(group) else None

    def all(self) -> list[Pin]:
        """Every pin that a lookup may use."""
        return [*self.own.active(), *self._joint[0].active(), *(pin for pin, _ in list(self._agreed.values()))]


def _find(pins: Pins, lookup_key: LookupKey) -> Pin | None:
    key, environment, _ = lookup_key
    return pins.find(key.op, key.bucket, environment.device)


def mark_of(lookup_key: LookupKey, pin: Pin) -> Hashable:
    return lookup_key, pin.precedence


def pick_of(pin: Pin, identities: Sequence[str]) -> tuple[int, Any]:
    """The index of the pin's runner among a call's, and its tactic. Raises UnusablePick."""
    called = runners_called(pin.runner, identities) if pin.runner else identities
    if not called:
        raise UnusablePick(f"the call has no runner {pin.runner}")
    if len(called) > 1 and (pin.runner or pin.tactic != -1):
        raise UnusablePick(f"it doesn't say which of the runners {' and '.join(called)} it is for")
    try:
        return identities.index(called[0]), decode_tactic(pin.tactic)
    except LookupError as error:
        raise UnusablePick(str(error)) from None


def check_validity(is_valid: Callable[[], bool], tactic: Any, name: str = "is_valid") -> None:
    """A runner's `is_valid` was written for its own tactics, and a pin can be anything."""
    try:
        is_refused = tactic != -1 and not is_valid()
    except Exception as error:
        raise UnusablePick(f"{name} raised {describe_error(error)}") from None
    if is_refused:
        raise UnusablePick(f"{name} refused it")


def refusal(pin: Pin, cause: object) -> str:
    return f"its pin, {describe_tactic(pin.tactic)}, can't be used: {cause}"
