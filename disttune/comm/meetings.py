"""Meetings that start with the first rank to come, and that others join if they come in time.

The group's first rank only says who was first for a subject. That rank is the *host*. It alone decides who is a member,
so they can't disagree on that. When the meeting is over, it tells the other ranks the results.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from disttune.comm.channel import Channel
from disttune.comm.errors import DistributedError
from disttune.comm.mailbox import Address, Mailbox
from disttune.comm.work_queue import WorkQueue

Answer = TypeVar("Answer")

GATHER_S = 0.1  # for which a host waits for its whole group, before it starts with those that are there
_ANSWER_WITHIN_S = 3.0  # a thread answers, but a rank that is loading a library holds the GIL meanwhile


class _Ticket(NamedTuple):
    """Names a meeting."""

    host: int
    serial: int


class Meetings:
    """This rank's part in all the meetings within `scope`. Its listeners last as long as that scope."""

    def __init__(self, mailbox: Mailbox, scope: Address) -> None:
        self.mailbox, self.scope = mailbox, (*scope, "meetings")
        self.results: dict[Hashable, Any] = {}  # of those that this rank wasn't in
        self.over: set[_Ticket] = set()
        self._serials = itertools.count()
        self._current: dict[Hashable, _Ticket] = {}  # by subject, for the groups whose first rank this is
        self._last_seen: dict[Hashable, _Ticket] = {}
        self._asked: set[int] = set()  # ranks that owe this one an answer
        self._answers: dict[int, Any] = {}  # by serial
        self._firsts: dict[Hashable, Any] = {}
        mailbox.listen((*self.scope, "question"), self._answer)
        mailbox.listen((*self.scope, "answer"), self._note_answer)
        mailbox.listen((*self.scope, "over"), self._note_end)

    @contextlib.contextmanager
    def attend(self, group: Sequence[int], subject: Hashable, doing: str) -> Iterator["Meeting"]:
        """The current meeting of `group` on `subject`, or a new one."""
        own = _Ticket(self.mailbox.rank, next(self._serials))
        meeting = Meeting(self, group, own, doing)
        try:
            # If the first rank doesn't answer, it may still name this one's meeting to others later.
            subject = hash(tuple(group)), subject
            ticket = self._ask(group[0], doing, Meetings._look_up, subject, own, self._last_seen.get(subject))
            if ticket is not None:
                self._last_seen[subject] = ticket
            meeting = Meeting(self, group, ticket or own, doing)
            meeting.is_listed = ticket is not None
            yield meeting
        finally:
            meeting.end()

    def firsts(self, group: Sequence[int], values: Mapping[Any, Any], doing: str) -> Mapping[Any, Any]:
        """For each name, the value of the first rank of `group` to bring one."""
        return self._ask(group[0], doing, Meetings._keep_firsts, hash(tuple(group)), values) or values

    def _ask(self, first: int, doing: str, question: Callable[..., Answer], *arguments: Any) -> Answer | None:
        self.mailbox.poll()
        if first in self._asked:  # so that silence is paid for once
            return None
        if first == self.mailbox.rank:
            with self.mailbox.holding_listeners():
                return question(self, *arguments)
        serial = next(self._serials)
        self._asked.add(first)
        self.mailbox.send([first], (*self.scope, "question"), (serial, question, arguments))
        until = time.monotonic() + min(_ANSWER_WITHIN_S, self.mailbox.timeout_s / 2)
        self.mailbox.wait(
            self.scope, lambda: self._asked & {first} if time.monotonic() < until else (), doing, gives_up=True
        )
        answer: Answer | None = self._answers.pop(serial, None)
        return answer

    def _keep_firsts(self, group: int, values: Mapping[Hashable, Any]) -> Mapping[Hashable, Any]:
        return {name: self._firsts.setdefault((group, name), value) for name, value in values.items()}

    def _look_up(self, subject: Hashable, own: _Ticket, finished: _Ticket | None) -> _Ticket:
        if self._current.get(subject) in (None, finished):
            self._current[subject] = own
        return self._current[subject]

    def _answer(self, address: Address, sender: int, message: tuple[int, Callable[..., Any], tuple[Any, ...]]) -> None:
        serial, question, arguments = message
        self.mailbox.send([sender], (*self.scope, "answer"), (serial, question(self, *arguments)))

    def _note_answer(self, address: Address, sender: int, answer: tuple[int, Any]) -> None:
        self._answers[answer[0]] = answer[1]
        self._asked.discard(sender)

    def _note_end(self, address: Address, sender: int, end: tuple[_Ticket, Mapping[Hashable, Any]]) -> None:
        self.results.update(end[1])
        self.over.add(end[0])


class Meeting:
    """One rank's view of a meeting. Until it has gathered, `channel` has the whole group, with the host first."""

    def __init__(self, meetings: Meetings, group: Sequence[int], ticket: _Ticket, doing: str) -> None:
        self._meetings, self._mailbox, self._group = meetings, meetings.mailbox, group
        self._ticket, self._doing = ticket, doing
        self._address: Address = (*meetings.scope, ticket)
        self._arrivals, self._calls = (*self._address, "arrivals"), (*self._address, "calls")
        self._came = {ticket.host}
        self._members: Sequence[int] = ()
        self._is_working = False
        self.is_host = ticket.host == self._mailbox.rank
        self.is_listed = False  # whether the other ranks can find it
        self.channel = Channel(self._mailbox, [ticket.host, *(r for r in group if r != ticket.host)], self._address)
        self.results: dict[Hashable, Any] = {}  # the host's go to the ranks that weren't members
        self._queue = WorkQueue(self.channel, doing)

    def gather(
        self, plan: Callable[[], Sequence[Any]], work: Callable[[Iterator[Any]], None], note: Callable[[], Any]
    ) -> dict[int, Any] | None:
        """The first member gets their notes, by rank. A rank that came too late gets None, once the meeting is over.

        Unless the whole group comes at once, the host's `plan` lists work. Ranks `work` on it as they come, each item
        on one of them, and can join for as long as it lasts.
        """
        with contextlib.ExitStack() as serving:
            if self.is_host:
                self._host(plan, work, serving)
            elif not self._visit(work):
                return None
            self.channel = Channel(self._mailbox, self._members, self._address)
            start = Channel(self._mailbox, self._members, (*self._address, "start"))
            # Only the first member needs the notes, and all of them for each would grow with the square.
            notes = start.exchange_each(self._doing, note(), lambda notes: [notes, *[()] * (len(notes) - 1)])
        return dict(zip(self._members, notes, strict=False))

    def has_latecomers(self) -> bool:
        self._mailbox.poll()
        return self.is_host and len(self._came) > len(self._members)

    def end(self) -> None:
        if not self.is_host:
            return
        self._mailbox.forget(self._arrivals)
        members = set(self._members)
        others = [rank for rank in self._group if rank not in members]
        with contextlib.suppress(DistributedError):  # the next wait reports a transport that is broken
            receipt = self._mailbox.send(others, (*self._meetings.scope, "over"), (self._ticket, self.results))
            self._mailbox.deliver(receipt, GATHER_S)

    def _host(
        self, plan: Callable[[], Sequence[Any]], work: Callable[[Iterator[Any]], None], serving: contextlib.ExitStack
    ) -> None:
        self._mailbox.listen(self._arrivals, self._admit)
        until = time.monotonic() + GATHER_S * self.is_listed
        self._wait(lambda: self._absent() if time.monotonic() < until else (), gives_up=True)
        if self._absent() and (items := plan()):
            serving.enter_context(self._queue.served(lambda rank, item: True))
            self._queue.put(items)
            with self._mailbox.holding_listeners():
                self._is_working = True
                self._mailbox.send(self._came, self._calls, None)
            work(self._queue.items())
        with self._mailbox.holding_listeners():
            self._is_working, self._members = False, sorted(self._came)
        self._mailbox.send(self._members, self._calls, self._members)

    def _absent(self) -> list[int]:
        return [rank for rank in self._group if rank not in self._came]

    def _admit(self, address: Address, sender: int, body: None) -> None:
        self._came.add(sender)
        if self._is_working:
            self._mailbox.send([sender], self._calls, None)

    def _visit(self, work: Callable[[Iterator[Any]], None]) -> bool:
        """The host calls a rank to work with None, and then to the meeting with its members."""
        calls: list[Sequence[int] | None] = []

        def pending() -> list[int]:
            calls.extend(call for _, call in self._mailbox.take(self._calls))
            return [] if calls or self._ticket in self._meetings.over else [self._ticket.host]

        if self._ticket not in self._meetings.over:
            self._mailbox.send([self._ticket.host], self._arrivals, None)
        while not self._members:
            self._wait(pending)
            if not calls:
                return False
            if (members := calls.pop(0)) is None:
                work(self._queue.items())
            else:
                self._members = members
        return True

    def _wait(self, pending: Callable[[], Collection[int]], gives_up: bool = False) -> None:
        self._mailbox.wait(self._address, pending, self._doing, gives_up=gives_up)
