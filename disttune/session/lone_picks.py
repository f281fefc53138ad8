"""Where only some ranks of a group have tuned a bucket together, all end the block with one pick for it."""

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
Pick = tuple[str, str]  # a runner and its tactic

_NO_PICK = "%r runs its default at %s: its ranks tuned it alone, and none of their picks has passed on all of them"


class View(NamedTuple):
    """What one rank knows of a bucket."""

    entry: Entry | None
    passed: dict[Pick, Entry]  # the picks that it has checked in this block
    gave_up: bool


class LonePicks:
    def __init__(self, table: EntryTable, summary: RunSummary, notices: Notices) -> None:
        self.tuned: set[Lone] = set()
        self.given_up: set[LookupKey] = set()
        self._passed: dict[LookupKey, dict[Pick, Entry]] = {}
        self._table, self._summary, self._notices = table, summary, notices

    def note_pass(self, entry: Entry) -> None:
        self._passed.setdefault(lookup_key_of(entry), {})[_pick_of(entry)] = entry

    def has_passed(self, entry: Entry) -> bool:
        return _pick_of(entry) in self._passed.get(lookup_key_of(entry), {})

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
        return View(self._table.find(lookup_key), self._passed.get(lookup_key, {}), lookup_key in self.given_up)

    def _withdraw(self, lookup_key: LookupKey, entry: Entry | None) -> None:
        """From the file too, or the next start would serve it on the rank where it failed."""
        if entry is not None:
            self._table.drop(lookup_key)
            self._summary.withdraw(entry)
            self._notices.warn(("no common pick", lookup_key[0].op), _NO_PICK, lookup_key[0].op, lookup_key[0].shapes)


def one_pick(views: Sequence[View]) -> Entry | None:
    """A pick that has passed on every rank that called the op, or None for the default.

    A rank that never called it takes the pick as it would from the file, and its next tuning call checks it.
    """
    callers = [view for view in views if view.passed or (view.gave_up and view.entry is None)]
    entries = [view.entry for view in views if view.entry is not None]
    checked = [entry for view in callers for entry in view.passed.values()] if callers else entries
    fit = [entry for entry in checked if all(_pick_of(entry) in view.passed for view in callers)]
    if not fit:
        return None
    best = max(fit, key=lambda entry: (entry.complete, entry.tuned_at_us))
    if all(view.entry == best for view in views):
        return best
    # The newest entry wins in the file, and over a rank's own.
    return best._replace(
        rank=None,
        candidates={rank: digest for entry in (*entries, best) for rank, digest in entry.candidates.items()},
        tuned_at_us=max(entry.tuned_at_us for entry in (*entries, best)) + 1,
    )


def _pick_of(entry: Entry) -> Pick:
    return name_among(entry.runner, entry.key.runners), tactic_text(entry.tactic)
