"""One `autotune` block on one rank: its settings, and what it has settled so far."""

import contextlib
import time
from collections.abc import Hashable

from disttune.cache import Entry, Environment
from disttune.log import Notices
from disttune.measure.budget import Budget
from disttune.serving.call import Candidate, LookupKey
from disttune.serving.table import lookup_key_of
from disttune.session.session import Session
from disttune.session.settings import Settings
from disttune.session.state import TunerState


class Scope:
    def __init__(self, state: TunerState, session: Session, settings: Settings, outer: "Scope | None") -> None:
        self.state, self.session = state, session
        self.settings: Settings = settings if outer is None else settings.within(outer.settings)
        self.budget: Budget = Budget(settings.budget_s, None if outer is None else outer.budget)
        # An inner block goes on from where the outer one is, unless it asks to start over.
        inherited = None if outer is None or settings.retune else outer
        self._settled: dict[LookupKey, str] = inherited._settled if inherited else {}
        self.fresh: set[str] = inherited.fresh if inherited else set()  # the tunings made in this block
        self.tried: dict[str, dict[Candidate, None]] = inherited.tried if inherited else {}  # by op, under a limit
        self.pinned: dict[Hashable, Candidate | None] = outer.pinned if outer else {}  # as checked; None if unusable
        self.notices: Notices = outer.notices if outer else Notices()
        self.given_up: set[LookupKey] = set()
        self.may_never_end = False  # as a worker's does, which its engine may kill
        self.cleanups = contextlib.ExitStack()
        self._unfinished: set[str] = set()
        self._inner_entries: list[Entry] = []

    @property
    def rank(self) -> int:
        return self.session.job.rank

    @property
    def world_size(self) -> int:
        return self.session.job.world_size

    def tunes(self, op: str) -> bool:
        return not self.skips(op) and self.settings.tune

    def skips(self, op: str) -> bool:
        """It is noted, so that a command can tell which names matched nothing."""
        if (is_skipped := op in self.settings.skip_ops) and op not in self.session.summary.skipped:
            self.session.summary.skipped.add(op)
            self.state.on_tuned()
        return is_skipped

    def is_settled(self, lookup_key: LookupKey, entry: Entry, rounding: tuple[int, ...]) -> bool:
        if rounding and rounding != entry.round_up_to:
            return False
        return self._settled.get(lookup_key) == entry.tuning_id and (
            entry.complete or entry.tuning_id in self._unfinished
        )

    def waiting(self, environment: Environment) -> set[LookupKey]:
        """Buckets that this block may yet be asked for: unfinished searches, and the logged misses."""
        entries = (e for e in self.state.table.all() if not e.complete and e.evidence.trials.rows)
        keys = {*map(lookup_key_of, entries), *(self.state.missed.open_keys() if self.state.missed else ())}
        keys -= {*self._settled, *self.given_up}
        return {key for key in keys if key[1] == environment and self.tunes(key[0].op)}

    def settle(self, lookup_key: LookupKey, entry: Entry, *, tuned: bool) -> None:
        self._settled[lookup_key] = entry.tuning_id
        self.session.summary.note(entry, tuned=tuned)
        if not entry.complete:
            self._unfinished.add(entry.tuning_id)  # an outer block with time left may still finish it
        elif tuned:
            self.fresh.add(entry.tuning_id)
        if tuned and len(self.state.ops_in_progress) > 1 and entry.rank is None and entry.group_size is None:
            self._inner_entries.append(entry)

    def take_inner_entries(self) -> list[Entry]:
        if len(self.state.ops_in_progress) > 1:
            return []
        entries, self._inner_entries = self._inner_entries, []
        return entries

    @staticmethod
    def stamp_after(earlier_us: int) -> int:
        """The newer entry wins in the file, so a replacement must look newer even if the clocks disagree."""
        return max(time.time_ns() // 1000, earlier_us + 1)
