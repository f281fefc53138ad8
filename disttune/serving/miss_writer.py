"""Writes a process's misses to the miss log, on a thread of its own, which reads their counts in place."""

import atexit
import multiprocessing.util
import os
import threading
import time
from dataclasses import dataclass

from disttune.cache import CacheError, Environment, Key
from disttune.cache.miss_file import LoggedMiss, append_misses
from disttune.cache.text import one_line
from disttune.log import Notices
from disttune.serving.lookup import Lookup
from disttune.serving.miss_reasons import NO_ENTRY, MissExplainer
from disttune.serving.stats import MissCount
from disttune.serving.table import EntryTable

TICK_S = 1.0
REFRESH_S = 60.0  # a count is written when it has doubled, or else this often
NEW_MISS_WAIT_S = 0.05  # so that it is in the file even if the process is killed at once
EXIT_WAIT_S = 2.0


@dataclass
class _Row:
    counted: MissCount
    miss: LoggedMiss
    written: int = 0


class MissWriter:
    def __init__(self, path: str, table: EntryTable, explainer: MissExplainer) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self._table, self._explainer = table, explainer
        self._rows: dict[int, _Row] = {}
        self._notices, self._process = Notices(), os.getpid()
        self._changed = threading.Condition()
        self._asked = self._answered = 0
        self._writes_all = self._has_thread = self._is_slow = False

    def note(self, counted: MissCount, lookup: Lookup) -> None:
        """For a call that wasn't remembered."""
        if id(counted) not in self._rows:
            self._rows.setdefault(id(counted), _Row(counted, self._describe(counted, lookup)))
            # A disk that has kept one call waiting holds up no other.
            self._is_slow |= not self._write_within(0 if self._is_slow else NEW_MISS_WAIT_S)

    def flush(self) -> None:
        """Bring all counts up to date, as the process is about to end."""
        if self._rows and os.getpid() == self._process:
            self._writes_all = True
            self._write_within(EXIT_WAIT_S)

    def _describe(self, counted: MissCount, lookup: Lookup) -> LoggedMiss:
        reason = self._explainer.explain(counted.miss, counted.lookup_keys)
        if not counted.lookup_keys:
            return LoggedMiss(Key(counted.op, (), (), "", ""), Environment("", ""), None, (), reason, "", 0)
        entries = () if counted.miss == NO_ENTRY else filter(None, map(self._table.find, counted.lookup_keys))
        refused = next((entry.tuning_id for entry in entries), "")
        return LoggedMiss(*(lookup.own_key or counted.lookup_keys[0]), counted.largest, reason, refused, 0)

    def _write_within(self, limit_s: float) -> bool:
        with self._changed:
            if not self._has_thread:
                try:
                    threading.Thread(target=self._run, name="disttune-miss-log", daemon=True).start()
                except RuntimeError as error:  # Python is ending, or may start no more threads
                    self._notices.warn("thread", "%s: the miss log can't be written: %s", one_line(self.path), error)
                    return False
                self._has_thread = True
                atexit.register(self.flush)
                multiprocessing.util.Finalize(None, self.flush, exitpriority=0)  # its forks skip `atexit`
            self._asked = asked = self._asked + 1
            self._changed.notify_all()
            return self._changed.wait_for(lambda: self._answered >= asked, limit_s)

    def _run(self) -> None:
        refreshed = time.monotonic()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._asked > self._answered, TICK_S)
                asked = self._asked
            if is_refresh := self._writes_all or time.monotonic() - refreshed > REFRESH_S:
                refreshed = time.monotonic()
            self._write(is_refresh)
            with self._changed:
                self._answered = asked
                self._changed.notify_all()

    def _write(self, is_refresh: bool) -> None:
        """What can't be written stays due, and is tried again."""
        news = ((row, row.counted.count - row.written) for row in list(self._rows.values()))
        due = [(row, calls) for row, calls in news if calls > 0 and (is_refresh or calls >= row.written)]
        if not due:
            return
        misses = [row.miss._replace(shapes=row.counted.largest, calls=calls) for row, calls in due]
        try:
            dropped = append_misses(self.path, misses)
        except CacheError as error:
            self._notices.warn("failed", "%s. Serving goes on", one_line(str(error)))
            return
        for row, calls in due:
            row.written += calls
        if dropped:
            self._notices.warn("full", "%s is full, so its rarest misses are dropped", one_line(self.path))
