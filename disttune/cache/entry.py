"""What the cache stores: one pick, what it holds for, and the evidence behind it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from disttune.cache.evidence import Evidence
from disttune.cache.pins import Pin, PinnedBucket, runners_called
from disttune.cache.tactics import tactic_text

Shapes = tuple[tuple[int, ...], ...]


class Key(NamedTuple):
    """What was tuned."""

    op: str
    runners: tuple[str, ...]  # sorted identities
    shapes: Shapes  # bucketed; -1 for a constrained dimension, () for an input that isn't a tensor
    inputs: str  # dtypes, stride orders and scalar inputs
    options: str  # kwargs and the runners' extras

    @property
    def bucket(self) -> PinnedBucket:
        return self[2:]


class Environment(NamedTuple):
    """What it was measured on."""

    device: str  # "cuda: NVIDIA H100 80GB HBM3"
    libraries: str  # "torch 2.11.0, cuda 13.0, triton 3.6.0"


StorageKey = tuple[Key, Environment, int | None, int | None]


class Entry(NamedTuple):
    key: Key
    environment: Environment
    rank: int | None  # the one rank that may use it; None for any
    group_size: int | None  # set for a collective op
    runner: str  # the winner's identity
    tactic: Any  # as `encode_tactic` gives it
    runner_versions: tuple[str, ...]  # in the order of `key.runners`
    candidates: dict[str, str]  # for each rank that tuned it, a digest of the list that it had
    strategy: str
    complete: bool  # False if the budget ended the search
    round_up_to: tuple[int, ...]  # the `tuning_buckets` that it was tuned under, if any
    tuned_at_us: int  # since the Unix epoch
    tuning_id: str  # shared by the entries of ranks that tuned together
    parts: int  # how many entries share `tuning_id`: ranks may differ in key or device
    evidence: Evidence
    pin: Pin | None = None  # set only by `under`, and never stored

    @property
    def storage_key(self) -> StorageKey:
        """A cache holds one entry for each storage key."""
        return self[:4]

    @property
    def was_ever_finished(self) -> bool:
        return self.complete or self.evidence.extends

    def supersedes(self, other: "Entry") -> bool:
        """The newer entry wins a storage key, except that an unfinished search never replaces the same one finished."""
        same_search = self.runner_versions == other.runner_versions and self.candidates == other.candidates
        if same_search and self.was_ever_finished != other.was_ever_finished:
            return self.was_ever_finished
        return (self.tuned_at_us, self.tuning_id) > (other.tuned_at_us, other.tuning_id)

    def under(self, pin: Pin | None) -> "Entry":
        """For display: the entry with the pinned tactic as its pick, and that tactic's time if it was a finalist."""
        if pin is None:
            return self
        called = runners_called(pin.runner, self.key.runners) if pin.runner else self.key.runners
        runner = called[0] if len(called) == 1 else pin.runner or self.runner
        names = {tactic_text(pin.tactic)}
        if any(tactic_text(default) in names for default in self.evidence.named_default):
            names.add(tactic_text(-1))
        if runner == self.runner and tactic_text(self.tactic) in names:
            return self._replace(pin=pin)
        finalists = (f for f in self.evidence.finalists if runners_called(f.runner, self.key.runners) == [runner])
        timed = next((finalist for finalist in finalists if tactic_text(finalist.tactic) in names), None)
        return self._replace(runner=runner, tactic=pin.tactic, evidence=self.evidence.pinned(timed), pin=pin)


def merge_into(held: dict[StorageKey, Entry], entries: Iterable[Entry]) -> list[Entry]:
    """Add `entries` to `held`, and return those that took a storage key."""
    taken = []
    for entry in entries:
        storage_key = entry.storage_key
        rival = held.get(storage_key)
        if rival is None or entry.supersedes(rival):
            held[storage_key] = entry
            taken.append(entry)
    return taken
