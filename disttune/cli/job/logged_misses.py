"""`tune --misses`: handing the log to every rank and worker, and listing what they couldn't tune."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from disttune.cache import CacheError
from disttune.cache.miss_file import LoggedMiss, lines_of, read_misses, summed
from disttune.cache.text import bucket_name, counted, one_line
from disttune.cli.options import TuneOptions
from disttune.cli.terminal import say
from disttune.comm import Communicator

if TYPE_CHECKING:
    from disttune.serving.table import EntryTable
    from disttune.session.missed import MissedBuckets, Outcome

_COPY = "misses.jsonl"
_SUFFIX = ".outcomes"
_MAX_LINES = 100
_MAX_WIDTH = 600


def read_logs(paths: Sequence[str], comm: Communicator) -> list[LoggedMiss] | str:
    """Rank 0 reads them once, since a server may still be appending. A text is the cause of a failure."""
    return comm.broadcast(_read(paths) if comm.rank == 0 else None) if paths else []


def _read(paths: Sequence[str]) -> list[LoggedMiss] | str:
    misses: list[LoggedMiss] = []
    for path in paths:
        try:
            found, unreadable = read_misses(os.path.expanduser(path))
        except CacheError as error:
            return str(error)
        misses += found
        if unreadable:
            say(one_line(f"{path}: skipped {counted(unreadable, 'damaged line')}"))
    return summed(misses)


def hand_over(misses: list[LoggedMiss], folder: str) -> None:
    if misses:
        Path(folder, _COPY).write_bytes(b"".join(lines_of(misses)))


def missed_buckets(folder: str) -> "MissedBuckets | None":
    """For one process. Each outcome is written at once, since an engine may kill its workers."""
    from disttune.session.missed import MissedBuckets

    if not os.path.exists(copy := os.path.join(folder, _COPY)):
        return None

    def tell(outcomes: "dict[int, Outcome]") -> None:
        # The folder is gone once the command has ended.
        with contextlib.suppress(FileNotFoundError), open(tempfile.mkstemp(_SUFFIX, dir=folder)[0], "w") as file:
            json.dump(list(outcomes.items()), file)

    return MissedBuckets(read_misses(copy)[0], tell)


def gather_outcomes(folder: str, comm: Communicator) -> "dict[int, Outcome]":
    """Those of all the command's ranks, and of their workers."""
    own = []
    for path in Path(folder).glob(f"*{_SUFFIX}"):
        with contextlib.suppress(ValueError):  # its worker was killed
            own += [(place, tuple(outcome)) for place, outcome in json.loads(path.read_text())]
    return _best([item for theirs in comm.allgather(_best(own)) for item in theirs.items()])


def list_outcomes(
    misses: list[LoggedMiss], outcomes: "dict[int, Outcome]", table: "EntryTable", options: TuneOptions
) -> None:
    from disttune.session.missed import TUNED, UNLIKE

    for place, miss in enumerate(misses):  # another program, or another machine, may have tuned it into this file
        entry = table.find(miss[:3])
        if outcomes.get(place, (UNLIKE,))[0] >= UNLIKE and entry is not None and entry.tuning_id != miss.refused:
            outcomes[place] = TUNED, miss.environment.libraries
    if lines := [one_line(line[:_MAX_WIDTH]) for line in _lines(misses, outcomes, options)]:
        say("\n".join(lines))


def _best(outcomes: "list[tuple[int, Outcome]]") -> "dict[int, Outcome]":
    return dict(sorted(outcomes, reverse=True))


def _lines(misses: list[LoggedMiss], outcomes: "dict[int, Outcome]", options: TuneOptions) -> Iterator[str]:
    from disttune.session.missed import TUNED

    tuned = {place: libraries for place, (kind, libraries) in outcomes.items() if kind == TUNED}
    left = [place for place in range(len(misses)) if place not in tuned]
    upgraded = [place for place in sorted(tuned) if misses[place].environment.libraries != tuned[place]]
    if options.quiet and not (left or upgraded):
        return
    if not misses:
        yield "the miss log is empty"
        return
    calls, all_calls = sum(misses[place].calls for place in tuned), sum(miss.calls for miss in misses)
    covered = f"{len(tuned):,} of {counted(len(misses), 'logged miss', 'logged misses')}"
    yield f"the cache now covers {covered}, with {calls:,} of {counted(all_calls, 'call')}{'. Not tuned:' * bool(left)}"
    for place in left[:_MAX_LINES]:
        miss, key = misses[place], misses[place].key
        reason = outcomes[place][1] if place in outcomes else _why_unreached(miss, options)
        name = " ".join(filter(None, (key.op, bucket_name(key.shapes, key.inputs, key.options))))
        yield f"  {name[: _MAX_WIDTH // 2]}, {counted(miss.calls, 'call')}: {reason}"
    if left[_MAX_LINES:]:
        yield f"  and {counted(len(left) - _MAX_LINES, 'rarer miss', 'rarer misses')}"
    for place in upgraded[:1]:
        yield f"Some were logged with {misses[place].environment.libraries}. Their new picks serve only {tuned[place]}"


def _why_unreached(miss: LoggedMiss, options: TuneOptions) -> str:
    if not miss.environment.device:
        return miss.reason
    if miss.key.op in options.skip:
        return "it is skipped"
    if miss.key.op.startswith("triton::") and not options.triton:
        return "--no-triton leaves it to Triton"
    return f"{options.script} never calls it where it can be tuned"
