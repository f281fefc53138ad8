"""Getting past a candidate that ended an earlier run.

A note can't tell a crash from a kill, so its candidates are only suspects. Their op is tuned in the isolated worker,
where a crash is a failure like any other. Where that can't be done, they are skipped until `retune` is asked for.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from disttune.cache import Entry, launch_notes, sidecars
from disttune.cache.launch_notes import Note, NoteWriter
from disttune.isolation.errors import LaunchTimeoutError, WorkerCrashError
from disttune.log import Notices
from disttune.serving.call import Call, Candidate
from disttune.timing import DeviceLostError

_TIMEOUT_S = 60.0
_DIED = (
    "an earlier run died in a trial of %r, so it is tuned isolated. "
    "If it can't be isolated, what was running then is skipped until retune"
)


class SuspectedCrash(RuntimeError):
    """The candidate is skipped."""


_KEEP_THE_NOTE = {kind.__name__ for kind in (WorkerCrashError, LaunchTimeoutError, SuspectedCrash)}


class CrashLog:
    """A session's files. `known` is the tuner's, and has the notes of all ranks."""

    def __init__(self, known: set[Note], cache_path: Path | None = None) -> None:
        self.known = known
        self.writer = None if cache_path is None else NoteWriter(cache_path)
        self.found = {} if cache_path is None else launch_notes.left_behind(cache_path)

    def notes_on(self, call: Call) -> set[Note]:
        return {note for note in self.known if (note.op, note.versions) == (call.op, call.runner_versions)}

    def cleared(self, settled: set[str], untuned: Iterable[str], entries: Iterable[Entry]) -> set[str]:
        """The ops with notes that this run has settled with no candidate crashing or skipped."""
        ops = ({note.op for note in self.known} & settled).difference(untuned)
        return ops - {e.key.op for e in entries if e.key.op in ops and _kinds_of_failure(e) & _KEEP_THE_NOTE}

    def forget(self, ops: set[str]) -> None:
        self.known -= {note for note in self.known if note.op in ops}
        for path, note in self.found.items():
            if note.op in ops:
                sidecars.remove_if_abandoned(path)

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()


class _Watch:
    """One call's tuning."""

    def __init__(self, log: CrashLog, call: Call, retries: bool) -> None:
        self.call, self.writer = call, log.writer
        notes = log.notes_on(call)
        self.isolates = bool(notes) and not call.config.collective
        self.suspects = set() if retries else {name for note in notes for name in note.suspects}

    def is_default(self, candidate: Candidate) -> bool:
        return candidate.is_fallback and candidate.runner == self.call.names[0]


class _Thread(threading.local):
    watch: _Watch | None = None


_thread = _Thread()


@contextlib.contextmanager
def watching(log: CrashLog, call: Call, notices: Notices, *, retries: bool) -> Iterator[None]:
    """The functions below act on this call, in the block and on this thread. Elsewhere they do nothing."""
    outer, _thread.watch = _thread.watch, _Watch(log, call, retries)
    try:
        if _thread.watch.isolates or _thread.watch.suspects:
            notices.warn(("crashed", call.op), _DIED, call.op)
        yield
    finally:
        _thread.watch = outer


@contextlib.contextmanager
def launching(candidates: Sequence[Candidate]) -> Iterator[None]:
    """If the job ends in the block, the next run suspects `candidates`, but never the default."""
    watch = _thread.watch
    if watch is None or (writer := watch.writer) is None:
        yield
        return
    call, outer = watch.call, writer.current
    suspects = tuple(dict.fromkeys(_name(c) for c in candidates if not watch.is_default(c)))
    writer.write(Note(call.op, call.runner_versions, suspects) if suspects else outer)
    try:
        yield
    except (Exception, SystemExit) as error:
        # In lockstep any error ends the job. One in a round of candidates that have all run is taken to be passing.
        if (call.config.collective and len(suspects) == 1) or isinstance(error, DeviceLostError | SystemExit):
            writer.leave_behind()
        raise
    finally:
        writer.write(outer)


def isolation_s() -> float | None:
    """The timeout under which the call's launches belong in the worker, if they do."""
    watch = _thread.watch
    return _TIMEOUT_S if watch is not None and watch.isolates else None


def clear_of_suspicion(candidate: Candidate) -> None:
    """It has run in the worker."""
    if (watch := _thread.watch) is not None:
        watch.suspects.discard(_name(candidate))


def objection_to(candidate: Candidate) -> Exception | None:
    """Why `candidate` must not be launched in this process."""
    watch = _thread.watch
    if watch is None or _name(candidate) not in watch.suspects:
        return None
    return SuspectedCrash("it is skipped after a crash of this op, until retune is asked for")


def _name(candidate: Candidate) -> str:
    return f"{candidate.runner} {candidate.text}"


def _kinds_of_failure(entry: Entry) -> set[str]:
    return {failure.kind for failure in entry.evidence.failures}
