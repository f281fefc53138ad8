"""Where only some ranks of a group have tuned a bucket together, all end the block with one pick for it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from disttune.cache import Entry, tactic_text
from disttune.cache.pins import name_among
from disttune.comm import Channel
from disttune.log import Notices
from disttune.serving.call import LookupKey
from disttune.serving.table import EntryTable, lookup_key_of
from disttune.session.summary import RunSummary

Lone = tuple[LookupKey, tuple[int, ...]]  # a bucket, and the job's ranks that share its pick

_NO_PICK = (
    "%r runs its default at %s: its ranks tuned it alone, and none of their picks is known to work on all of them"
)


class View(NamedTuple):
    """What one rank knows of a bucket."""

    entry: Entry | None
    has_checked: bool  # that entry, in this block
    gave_up: bool
    refused: set[tuple[str, str]]  # picks from the file, or from other ranks, that failed its check


class LonePicks:
    def __init__(self, table: EntryTable, summary: RunSummary, notices: Notices) -> None:
        self.tuned: set[Lone] = set()
        self.given_up: set[LookupKey] = set()
        self._refused: dict[LookupKey, set[tuple[str, str]]] = {}
        self._table, self._summary, self._notices = table, summary, notices

    def refuse(self, entry: Entry) -> None:
        """`entry` has failed on this rank. Its own race may never check that pick again."""
        self._refused.setdefault(lookup_key_of(entry), set()).add(_pick_of(entry))

    def unify(self, channel: Channel, everyones: Sequence[Lone]) -> None:
        """Collective over the job, whose ranks all pass the same list."""
        rank = channel.mailbox.rank

        def decide(views: list[dict[int, View]]) -> list[Entry | None]:
            return [one_pick([views[member][n] for member in ranks]) for n, (_, ranks) in enumerate(everyones)]

        own = {n: lookup_key for n, (lookup_key, ranks) in enumerate(everyones) if rank in ranks}
        views = {n: self._view(lookup_key) for n, lookup_key in own.items()}
        picks = channel.exchange("agreeing on what was tuned alone", views, decide)
        for n, lookup_key in own.items():
            if (pick := picks[n]) is not None:
                self._table.put([pick])
                self._summary.note(pick, tuned=False)
            else:
                self._withdraw(lookup_key, views[n].entry)

    def _view(self, lookup_key: LookupKey) -> View:
        entry = self._table.find(lookup_key)
        has_checked = entry is not None and self._summary.entries.get(entry.storage_key) == entry
        return View(entry, has_checked, lookup_key in self.given_up, self._refused.get(lookup_key, set()))

    def _withdraw(self, lookup_key: LookupKey, entry: Entry | None) -> None:
        """From the file too, or the next start would serve it on the rank where it failed."""
        if entry is not None:
            self._table.drop(lookup_key)
            self._summary.withdraw(entry)
            self._notices.warn(("no common pick", lookup_key[0].op), _NO_PICK, lookup_key[0].op, lookup_key[0].shapes)


def one_pick(views: Sequence[View]) -> Entry | None:
    """The most common pick that no rank has anything against, or None for the default.

    A rank that never called the op takes the pick as it would from the file: it was checked under the same key, on the
    same kind of device, and the rank's next tuning call checks it again.
    """
    entries = [view.entry for view in views if view.entry is not None]
    if any(view.gave_up and view.entry is None for view in views):
        return None
    votes = Counter(map(_pick_of, entries))
    refused = set().union(*(view.refused for view in views))
    if any(view.entry is not None and view.has_checked and _pick_of(view.entry) in refused for view in views):
        return None  # it passed on one rank and failed on another, so a check on one says nothing of the rest
    tunings = {entry.tuning_id: entry for entry in entries}.values()  # many ranks have the same one
    fit = [e for e in tunings if _pick_of(e) not in refused and all(_suits(e, other) for other in tunings)]
    if not fit:
        return None
    best = max(fit, key=lambda entry: (entry.complete, votes[_pick_of(entry)], entry.tuned_at_us))
    if all(view.entry == best for view in views):
        return best
    # The newest entry wins in the file, and over a rank's own.
    return best._replace(
        rank=None,
        candidates={rank: digest for entry in (*tunings, best) for rank, digest in entry.candidates.items()},
        tuned_at_us=max(entry.tuned_at_us for entry in entries) + 1,
    )


def _pick_of(entry: Entry) -> tuple[str, str]:
    return name_among(entry.runner, entry.key.runners), tactic_text(entry.tactic)


def _suits(entry: Entry, other: Entry) -> bool:
    """Whether the rank that made `other` lists the pick of `entry`, and hasn't seen it fail."""
    if _pick_of(entry) == _pick_of(other):
        return True
    failed = {(failure.runner, tactic_text(failure.tactic)) for failure in other.evidence.failures}
    return set(other.candidates.values()) <= set(entry.candidates.values()) and _pick_of(entry) not in failed
