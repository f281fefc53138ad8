"""The logged misses that a run is to tune, and what has become of each."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

from disttune.cache.miss_file import LoggedMiss
from disttune.measure.budget import Budget
from disttune.serving.call import LookupKey
from disttune.serving.table import EntryTable
from disttune.session.summary import RunSummary

# How near a miss came to being tuned, and why no nearer. Of those from several calls and processes, the least counts.
Outcome = tuple[int, str]
TUNED, FAILED, UNLIKE = range(3)  # UNLIKE grows with the differences from the call


class MissedBuckets:
    """A miss is known by its place in `misses`, which has the most frequent first, and is the same on all ranks."""

    def __init__(self, misses: Sequence[LoggedMiss], tell: Callable[[dict[int, Outcome]], None]) -> None:
        self.misses, self._tell = misses, tell
        self._open: dict[str, dict[int, LoggedMiss]] = {}
        for place, miss in enumerate(misses):
            if miss.environment.device:
                self._open.setdefault(miss.key.op, {})[place] = miss
        self._outcomes: dict[int, Outcome] = {}
        self._compared: set[Hashable] = set()
        self._spent_s = 0.0

    def to_compare(self, op: str, call: Hashable) -> dict[int, LoggedMiss]:
        """The op's misses that no call has been found for, unless this `call` has been tried already."""
        if not self._open.get(op) or call in self._compared:
            return {}
        self._compared.add(call)
        return dict(self._open[op])

    def note(self, outcomes: dict[int, Outcome]) -> None:
        news = {place: new for place, new in outcomes.items() if new < self._outcomes.get(place, (math.inf, ""))}
        self._outcomes |= news
        for place, (kind, _) in news.items():
            if kind < UNLIKE:
                self._open[self.misses[place].key.op].pop(place, None)
        if news:
            self._tell(news)

    def open_keys(self) -> list[LookupKey]:
        return [miss[:3] for of_op in self._open.values() for miss in of_op.values()]

    def count_ahead(self, calls: int, device: str, table: EntryTable) -> int:
        """The misses with more `calls` that a later call of the program may yet tune."""
        waiting = (miss for of_op in self._open.values() for miss in of_op.values())
        entries = (table.find(miss[:3]) for miss in waiting if miss.calls > calls and miss.environment.device == device)
        return sum(entry is None or not entry.complete for entry in entries)

    @contextlib.contextmanager
    def leaving_time_for(self, ahead: int, budget: Budget, summary: RunSummary) -> Iterator[Budget]:
        """The part of a finite `budget` that is left once each of those has time for a bucket."""
        left_s = budget.left_s
        finished = sum(summary.entries[storage_key].complete for storage_key in summary.tuned)
        # Twice the mean so far, as buckets differ, and a search overruns its limit a little.
        each_s = min(2 * self._spent_s / finished if finished else math.inf, (left_s + self._spent_s) / (ahead + 1))
        try:
            yield Budget(max(left_s - ahead * each_s, 0.0), budget)
        finally:
            self._spent_s += left_s - budget.left_s
