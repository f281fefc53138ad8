"""Which entry of one cache stands for which of another."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from disttune.cache import Entry


class Pair(NamedTuple):
    before: Entry | None
    after: Entry | None
    is_extra: bool = False  # `before` is paired elsewhere, so `after` is new, and this is what to compare it with


def _call(entry: Entry) -> Hashable:
    return entry.key.op, entry.key.bucket, entry.group_size


# From the same place to the loosest match. Only the call itself must always be the same.
_MATCH_KEYS: tuple[Callable[[Entry], Hashable], ...] = (
    lambda e: e.storage_key,
    lambda e: (_call(e), e.rank, e.key.runners, e.environment.device),
    lambda e: (_call(e), e.rank, e.environment),
    lambda e: (_call(e), e.rank, e.environment.device),
    lambda e: (_call(e), e.rank, e.key.runners),
    lambda e: (_call(e), e.rank),
    lambda e: (_call(e), e.environment.device),
    _call,
)


def pair_up(before: Sequence[Entry], after: Sequence[Entry]) -> list[Pair]:
    """Each entry of `after` is in one pair, and each of `before` in at least one."""
    # Where there is a choice, the newest entries go together.
    old, new = (sorted(side, key=lambda e: (e.tuned_at_us, e.tuning_id)) for side in (before, after))
    pairs, all_old = [], old
    for match_key in _MATCH_KEYS:
        if not old or not new:
            break
        waiting: dict[Hashable, list[Entry]] = defaultdict(list)
        for entry in old:
            waiting[match_key(entry)].append(entry)
        matches = [(alike.pop() if (alike := waiting.get(match_key(e))) else None, e) for e in reversed(new)]
        pairs += [Pair(match, entry) for match, entry in matches if match is not None]
        new = [entry for match, entry in reversed(matches) if match is None]
        left = {id(entry) for alike in waiting.values() for entry in alike}
        old = [entry for entry in old if id(entry) in left]
    # A file that was tuned again after an upgrade has the old entries beside the new.
    for match_key in _MATCH_KEYS[1:]:
        newest = {match_key(entry): entry for entry in all_old} if new else {}
        pairs += [Pair(newest[match_key(entry)], entry, True) for entry in new if match_key(entry) in newest]
        new = [entry for entry in new if match_key(entry) not in newest]
    return [*pairs, *(Pair(entry, None) for entry in old), *(Pair(None, entry) for entry in new)]
