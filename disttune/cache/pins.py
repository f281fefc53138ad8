"""Pins: tactics that a user has forced. They lie over the measured entries, which stay as they are."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from disttune.cache.tactics import tactic_text

PinnedBucket = tuple[tuple[tuple[int, ...], ...], str, str]  # a key's shapes, inputs and options
Scope = tuple[str, PinnedBucket | None, str | None]


class Pin(NamedTuple):
    op: str
    bucket: PinnedBucket | None  # None for every bucket
    device: str | None  # None for every device
    runner: str | None  # its class, or its identity among namesakes; None for the call's first
    tactic: Any  # as `encode_tactic` gives it
    round_up_to: tuple[int, ...]  # the `tuning_buckets` that `bucket` is one of, if any
    pinned_at_us: int
    active: bool = True  # an unpinning is kept too, or any older copy of the pin would bring it back

    @property
    def scope(self) -> Scope:
        """A cache holds one pin for each scope."""
        return self[:3]

    @property
    def precedence(self) -> tuple[Any, ...]:
        """The later one wins a scope. The rest only breaks a tie, the same way in any order."""
        return self.pinned_at_us, self.active, self.runner or "", tactic_text(self.tactic), self.round_up_to


class Pins:
    """A set of pins that never changes, so reading needs no lock."""

    def __init__(self, pins: Iterable[Pin] = ()) -> None:
        self._by_scope: dict[Scope, Pin] = {}
        for pin in pins:
            if (rival := self._by_scope.get(pin.scope)) is None or pin.precedence > rival.precedence:
                self._by_scope[pin.scope] = pin
        self.ops = frozenset(pin.op for pin in self.active())

    def __iter__(self) -> Iterator[Pin]:
        """Unpinnings too. An op's own pin comes before those of its buckets."""
        return iter(sorted(self._by_scope.values(), key=lambda pin: (pin.op, pin.bucket or (), pin.device or "")))

    def __len__(self) -> int:
        return len(self._by_scope)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pins) and self._by_scope == other._by_scope

    def active(self) -> list[Pin]:
        return [pin for pin in self if pin.active]

    def at(self, scope: Scope) -> Pin | None:
        return self._by_scope.get(scope)

    def replaced_by(self, pins: Iterable[Pin]) -> "Pins":
        """With `pins` in their scopes, whatever their age."""
        return Pins((self._by_scope | {pin.scope: pin for pin in pins}).values())

    def find(self, op: str, bucket: PinnedBucket | None, device: str | None) -> Pin | None:
        """The narrowest pin that holds for a bucket."""
        if op not in self.ops:
            return None
        scopes = (op, bucket, device), (op, bucket, None), (op, None, device), (op, None, None)
        return next((pin for pin in map(self._by_scope.get, scopes) if pin is not None and pin.active), None)


def class_of(runner: str) -> str:
    """The class in a runner's identity."""
    return runner.partition("(")[0]


def name_among(runner: str, runners: Iterable[str]) -> str:
    """What the evidence and the pins call a runner: its class, unless another of the call's `runners` shares that."""
    kind = class_of(runner)
    return kind if sum(class_of(other) == kind for other in runners) == 1 else runner


def runners_called(name: str, runners: Iterable[str]) -> list[str]:
    """Those of the identities `runners` that `name` can mean."""
    runners = list(runners)
    return [name] if name in runners else [runner for runner in runners if class_of(runner) == name]
