"""What the cache stores: one pick, what it holds for, and the evidence behind it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

Shapes = tuple[tuple[int, ...], ...]


class Key(NamedTuple):
    """What was tuned."""

    op: str
    runners: tuple[str, ...]  # sorted identities
    shapes: Shapes  # bucketed; -1 for a constrained dimension, () for an input that isn't a tensor
    inputs: str  # dtypes, stride orders and scalar inputs
    options: str  # kwargs and the runners' extras


class Environment(NamedTuple):
    """What it was measured on."""

    device: str  # "cuda: NVIDIA H100 80GB HBM3"
    libraries: str  # "torch 2.11.0, cuda 13.0, triton 3.6.0"


Slot = tuple[Key, Environment, int | None, int | None]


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
    evidence: dict[str, Any]

    @property
    def slot(self) -> Slot:
        """A cache holds one entry for each slot."""
        return self[:4]

    def supersedes(self, other: "Entry") -> bool:
        """The newer entry wins a slot, except that an unfinished search never replaces the same one finished."""
        same_search = self.runner_versions == other.runner_versions and self.candidates == other.candidates
        if same_search and self.complete != other.complete:
            return self.complete
        return (self.tuned_at_us, self.tuning_id) > (other.tuned_at_us, other.tuning_id)


def merge_into(held: dict[Slot, Entry], entries: Iterable[Entry]) -> list[Entry]:
    """Add `entries` to `held`, and return those that took a slot."""
    taken = []
    for entry in entries:
        slot = entry.slot
        rival = held.get(slot)
        if rival is None or entry.supersedes(rival):
            held[slot] = entry
            taken.append(entry)
    return taken
