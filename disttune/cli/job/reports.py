"""What workers tell the command. An engine may kill them at any time, so each fact is written when it happens."""

import mmap
import os
import pickle
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from disttune.cli.job.misses import Miss, miss_of
from disttune.comm.workers import HEADER, read_records
from disttune.session.summary import RunSummary

if TYPE_CHECKING:
    from disttune.serving.miss_reasons import MissExplainer
    from disttune.serving.stats import MissCount

_SUFFIX = ".report"


class Report:
    """One worker's file. It has a record for each piece of news, and a miss's record counts its calls in place."""

    def __init__(self, folder: str) -> None:
        self._file = tempfile.mkstemp(_SUFFIX, dir=folder)[0]
        self._lock = threading.Lock()
        self._size = 0
        self._mapped: mmap.mmap  # the file, so that a repeated miss makes no system call
        self._told = RunSummary()
        self._misses: dict[int, tuple[Miss | None, int, int]] = {}  # by count: as told, its record, the calls before

    def tell_tuning(self, summary: RunSummary) -> None:
        told = self._told
        entries = {key: entry for key, entry in summary.entries.items() if told.entries.get(key) is not entry}
        pinned = {key: entry for key, entry in summary.pinned.items() if key not in told.pinned}
        untuned = dict(summary.untuned.items() - told.untuned.items())
        withdrawn = summary.withdrawn - told.withdrawn
        findings = summary.findings - told.findings
        if entries or pinned or untuned or withdrawn or findings or summary.skipped != told.skipped:
            news = RunSummary(entries, summary.tuned & entries.keys(), pinned, untuned, withdrawn, summary.tuning_s)
            news.skipped |= summary.skipped
            news.findings |= findings
            with self._lock:
                self._append(news)
            told.include(news)
            told.entries |= entries

    def tell_miss(self, count: "MissCount", reasons: "MissExplainer") -> None:
        with self._lock:
            miss, record, before = self._misses.get(id(count), (None, -1, 0))
            if record < 0 or (miss and (miss.smallest, miss.largest) != (count.smallest, count.largest)):
                miss = miss_of(count, reasons)
                record, before = self._append(miss), count.count - 1
                self._misses[id(count)] = miss, record, before
                self._mapped = mmap.mmap(self._file, self._size)
            self._mapped[record : record + 8] = (count.count - before).to_bytes(8)

    def _append(self, news: Any) -> int:
        data, start = pickle.dumps(news), self._size
        self._size += os.write(self._file, HEADER.pack(1, len(data)) + data)
        return start


def read_summaries(folder: str) -> list[RunSummary]:
    """One for each worker that has anything to tell."""
    summaries = []
    for records in _read(folder):
        summary = RunSummary()
        for _, news in records:
            summary.include(news)
            for key, tuning_id in news.withdrawn:
                if key in summary.entries and summary.entries[key].tuning_id == tuning_id:
                    summary.withdraw(summary.entries[key])
        summaries.append(summary)
    return summaries


def read_misses(folder: str) -> Iterator[tuple[Miss | None, int]]:
    """With their calls. None stands for those that a worker had no room to tell apart."""
    return ((miss, calls) for records in _read(folder) for calls, miss in records)


def _read(folder: str) -> Iterator[list[tuple[int, Any]]]:
    for path in sorted(Path(folder).glob(f"*{_SUFFIX}")):
        if records := [(number, pickle.loads(data)) for number, data in read_records(path.read_bytes())]:
            yield records
