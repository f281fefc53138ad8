"""The record behind the closing table."""

from dataclasses import dataclass, field

from disttune.cache import Entry, StorageKey, merge_into
from disttune.session.findings import Finding


@dataclass
class RunSummary:
    """What a run has settled. On rank 0, once the run has ended, that of all ranks."""

    entries: dict[StorageKey, Entry] = field(default_factory=dict)
    tuned: set[StorageKey] = field(default_factory=set)
    pinned: dict[StorageKey, Entry] = field(default_factory=dict)  # as `Entry.under` shows them
    untuned: dict[str, str] = field(default_factory=dict)  # the reason, by op
    withdrawn: set[tuple[StorageKey, str]] = field(default_factory=set)  # stale or broken entries, with their tuning_id
    tuning_s: float = 0.0  # on the rank that spent most
    skipped: set[str] = field(default_factory=set)  # the ops among `skip_ops` that were called
    unshown: set[int] = field(default_factory=set)  # the ranks that have printed something which the command holds back
    findings: set[Finding] = field(default_factory=set)  # of `--check-all`

    def note(self, entry: Entry, *, tuned: bool) -> None:
        self.entries[entry.storage_key] = entry
        if tuned:
            self.tuned.add(entry.storage_key)

    def withdraw(self, entry: Entry) -> None:
        self.entries.pop(entry.storage_key, None)
        self.tuned.discard(entry.storage_key)
        self.withdrawn.add((entry.storage_key, entry.tuning_id))

    def unwanted(self) -> set[tuple[StorageKey, str]]:
        """What was withdrawn, unless another rank goes on using it."""
        return self.withdrawn - {(storage_key, entry.tuning_id) for storage_key, entry in self.entries.items()}

    def include(self, other: "RunSummary") -> None:
        merge_into(self.entries, other.entries.values())
        self.tuned |= other.tuned
        self.pinned |= other.pinned
        self.skipped |= other.skipped
        self.unshown |= other.unshown
        self.withdrawn |= other.withdrawn
        self.findings |= other.findings
        self.untuned = other.untuned | self.untuned
        self.tuning_s = max(self.tuning_s, other.tuning_s)
