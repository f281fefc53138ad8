"""The list of misses that `run` ends with: one for the whole job, as far as its ranks are there to be heard."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from disttune.cache import Shapes
from disttune.cache.text import bucket_name, counted, one_line, shapes_text
from disttune.cli.terminal import say
from disttune.comm import DistributedError, Mailbox, name_ranks

if TYPE_CHECKING:
    from disttune.serving.miss_log import MissLog
    from disttune.serving.miss_reasons import MissExplainer
    from disttune.serving.stats import MissCount

WAIT_S = 10.0  # for which rank 0 waits for ranks that are still running, or gone
WAIT_AFTER_FAILURE_S = 1.5  # the same, once a rank has failed: the others may be waiting for it in a collective

_ADDRESS = ("command", "misses")
_ANSWER_S = 1.5
_LAST_SEND_S = 0.5
_MAX_LINES = 100


class Miss(NamedTuple):
    op: str
    bucket: Shapes
    terms: str  # dtypes and flags
    reason: str
    smallest: Shapes
    largest: Shapes
    calls: int


class RankMisses(NamedTuple):
    """One rank's misses."""

    misses: list[Miss]
    unlisted: int  # further calls that missed
    has_failed: bool

    @property
    def awaits_answer(self) -> bool:
        return bool(self.misses) or self.has_failed


def miss_of(count: "MissCount", reasons: "MissExplainer") -> Miss | None:
    if not count.lookup_keys:
        return None
    key, reason = count.lookup_keys[0][0], reasons.explain(count.miss, count.lookup_keys)
    terms = bucket_name((), key.inputs, key.options)
    return Miss(count.op, key.shapes, terms, reason, count.smallest, count.largest, count.count)


def misses_in(log: "MissLog", reasons: "MissExplainer") -> list[tuple[Miss | None, int]]:
    return [(miss_of(count, reasons), count.count) for count in log.counts()]


def account_of(counted_misses: Iterable[tuple[Miss | None, int]], *, has_failed: bool) -> RankMisses:
    """From misses and their calls, of the rank and its workers. None is a miss that is only counted."""
    alike: dict[tuple[str, Shapes, str, str], Miss] = {}
    total = 0
    for miss, calls in counted_misses:
        total += calls
        if miss is not None:
            known = alike.get(miss[:4]) or miss._replace(calls=0)
            ends = min(known.smallest, miss.smallest), max(known.largest, miss.largest)
            alike[miss[:4]] = Miss(*miss[:4], *ends, known.calls + calls)
    # Each op's commonest miss comes before any op's second.
    places: Counter[str] = Counter()
    ranked = []
    for miss in sorted(alike.values(), key=lambda miss: -miss.calls):
        places[miss.op] += 1
        ranked.append((places[miss.op], miss))
    misses = [miss for _, miss in sorted(ranked, key=lambda item: item[0])[:_MAX_LINES]]
    return RankMisses(misses, total - sum(miss.calls for miss in misses), has_failed)


def list_misses(mailbox: Mailbox, account: RankMisses, script: str) -> None:
    """Rank 0 lists the misses of the ranks that it hears from in time. Any other rank lists its own."""
    if mailbox.rank != 0:
        if not _hand_over(mailbox, account):
            _say({mailbox.rank: account}, script, mailbox.size, ())
        return
    accounts = _collect(mailbox, account)
    absent = [rank for rank in range(mailbox.size) if rank not in accounts]
    _say(accounts, script, mailbox.size, absent)
    readers = absent + [rank for rank, theirs in accounts.items() if theirs and theirs.awaits_answer]
    _send(mailbox, readers, set(accounts))


def _collect(mailbox: Mailbox, own: RankMisses) -> dict[int, RankMisses | None]:
    """None stands for a rank that grew tired of waiting, and has listed its own."""
    accounts: dict[int, RankMisses | None] = {0: own}
    deadline = math.inf

    def is_over() -> bool:
        nonlocal deadline
        accounts.update(mailbox.take(_ADDRESS))
        if any(account and account.has_failed for account in accounts.values()):
            deadline = min(deadline, time.monotonic() + WAIT_AFTER_FAILURE_S)
        return len(accounts) == mailbox.size or time.monotonic() > deadline

    _await(mailbox, is_over, WAIT_S)
    return accounts


def _hand_over(mailbox: Mailbox, account: RankMisses) -> bool:
    """Whether rank 0 has listed it."""
    answers: list[set[int]] = []

    def is_answered() -> bool:
        answers.extend(listed for _, listed in mailbox.take(_ADDRESS))
        return bool(answers)

    _await(mailbox, is_answered, 0.02)  # a message to a rank 0 that has finished would never be read
    if not answers:
        _send(mailbox, [0], account)
        if account.awaits_answer:
            _await(mailbox, is_answered, (WAIT_AFTER_FAILURE_S if account.has_failed else WAIT_S) + _ANSWER_S)
            if not answers:
                _send(mailbox, [0], None)
    return any(mailbox.rank in listed for listed in answers)


def _send(mailbox: Mailbox, ranks: Iterable[int], body: Any) -> None:
    with contextlib.suppress(DistributedError):
        mailbox.deliver(mailbox.send(ranks, _ADDRESS, body, last=True), _LAST_SEND_S)


def _await(mailbox: Mailbox, condition: Callable[[], bool], limit_s: float) -> None:
    with contextlib.suppress(DistributedError):
        mailbox.deliver(condition, limit_s)


def _say(accounts: dict[int, Any], script: str, size: int, absent: Iterable[int]) -> None:
    heard = {rank: account for rank, account in sorted(accounts.items()) if account and account.misses}
    if heard:
        say("\n".join(map(one_line, _lines(heard, script, size, list(absent)))))


def _lines(accounts: dict[int, RankMisses], script: str, size: int, absent: list[int]) -> Iterator[str]:
    alike: dict[tuple[str, Shapes, str, str], list[tuple[int, Miss]]] = {}
    for rank, account in accounts.items():
        for miss in account.misses:
            alike.setdefault(miss[:4], []).append((rank, miss))
    total = sum(account.unlisted + sum(miss.calls for miss in account.misses) for account in accounts.values())
    yield f"{script} had {counted(total, 'miss', 'misses')}:"
    commonest = sorted(alike, key=lambda kind: -sum(miss.calls for _, miss in alike[kind]))
    for kind in sorted(commonest[: 2 * _MAX_LINES]):
        (op, _, terms, reason), (ranks, misses) = kind, zip(*alike[kind], strict=True)
        ends = min(miss.smallest for miss in misses), max(miss.largest for miss in misses)
        call = " ".join(filter(None, (op, " to ".join(dict.fromkeys(map(shapes_text, ends))), terms)))
        calls = sum(miss.calls for miss in misses)
        where = "" if size == 1 else " on all ranks" if len(set(ranks)) == size else f" on {name_ranks(set(ranks))}"
        total -= calls
        yield f"  {call}, {counted(calls, 'call')}{where}: {reason}"
    if total:
        yield f"  and {counted(total, 'call')} with other shapes or flags"
    if absent:
        yield f"  This leaves out {name_ranks(absent)}, still running or gone."
