"""Candidates that did well elsewhere: on another GPU, with other libraries, or at a nearby shape."""

import heapq
import math
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest

from disttune.cache import Entry, Key, tactic_text
from disttune.serving.call import Call, Candidate

_NEAREST = 3  # entries, for each bucket


def hints_for(call: Call, keys: Iterable[Key], entries: Iterable[Entry]) -> list[Candidate]:
    """The picks of each key's nearest entries, and then their runners-up. They needn't be valid here."""
    related = [entry for entry in entries if entry.key.op == call.op]
    nearest = [heapq.nsmallest(_NEAREST, related, key=lambda e, key=key: _distance(key, e.key)) for key in keys]  # type: ignore[misc]
    leaders = [_leaders(call, entry) for entry in chain.from_iterable(zip_longest(*nearest)) if entry is not None]
    return list(dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*leaders)))))


def _leaders(call: Call, entry: Entry) -> Iterator[Candidate]:
    yield call.picked_in(entry)
    for finalist in entry.evidence.finalists:
        yield Candidate(finalist.runner, tactic_text(finalist.tactic), finalist.tactic)


def _distance(key: Key, other: Key) -> tuple[float, bool, bool]:
    own, theirs = (list(chain.from_iterable(k.shapes)) for k in (key, other))
    if len(own) != len(theirs):
        return math.inf, True, True
    apart = sum(abs(math.log(max(a, 1) / max(b, 1))) for a, b in zip(own, theirs, strict=True))
    return apart, key.inputs != other.inputs, key.options != other.options
