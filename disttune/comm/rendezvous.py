"""How ranks find out whether they have all come for the same thing.

A rank announces a topic at most once, and follows that with exactly one vote. The ranks go on together only if
all of them commit. So they all reach the same decision, however their grace periods fall.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from disttune.comm.channel import Channel, blame
from disttune.comm.errors import DistributedError, list_by_state, name_ranks
from disttune.comm.mailbox import Address, Mailbox

_ANNOUNCE, _VOTE, _LEFT = range(3)
_RENDEZVOUS = "rendezvous"
_SHORTEST_GRACE_S = 0.05

Topic = tuple[Hashable, int]  # a subject (None for a strict one), and how often this rank has announced it


class Together(NamedTuple):
    channel: Channel
    notes: list[Any]  # what each member announced


class Apart(NamedTuple):
    reason: str


class Rendezvous:
    """One group's rendezvous within `scope`."""

    def __init__(self, mailbox: Mailbox, members: Sequence[int], scope: Address, grace_s: float) -> None:
        self._mailbox = mailbox
        self._members = tuple(members)
        self._peers = [member for member in members if member != mailbox.rank]
        self._scope = scope
        self._address: Address = (*scope, _RENDEZVOUS, self._members)
        self._grace = _Grace(grace_s)
        self._attended: Counter[Hashable] = Counter()
        self._announced: dict[Topic, dict[int, tuple[str, Any]]] = defaultdict(dict)
        self._objections: dict[Topic, str] = {}
        self._commits: dict[Topic, set[int]] = defaultdict(set)
        self._undecided: dict[int, tuple[Topic, str]] = {}
        self._clashing: list[Topic] = []
        self._left: set[int] = set()

    def invite(self, subject: Hashable, doing: str, note: Any = None) -> Together | Apart:
        """Meet the ranks that come for `subject` within the grace period, or go on alone."""
        return self._attend(subject, doing, note)

    def summon(self, doing: str, note: Any = None) -> Together:
        """Meet every rank at its next strict step, or raise if that isn't this one."""
        outcome = self._attend(None, doing, note)
        if isinstance(outcome, Apart):
            raise DistributedError(outcome.reason)
        return outcome

    def leave(self) -> None:
        self._mailbox.send(self._peers, self._address, (_LEFT, None, None))

    def turn_away_waiting(self) -> None:
        """`turn_away` can't answer the announcements that this rank has already read."""
        self._mailbox.send(self._undecided, self._address, (_LEFT, None, None))

    @staticmethod
    def turn_away(mailbox: Mailbox, scope: Address) -> None:
        """From now on, tell any rank that announces something within `scope` that this one has left."""

        def reply(address: Address, sender: int, message: Any) -> None:
            if message[0] == _ANNOUNCE:
                mailbox.send([sender], address, (_LEFT, None, None))

        mailbox.listen((*scope, _RENDEZVOUS), reply)

    def _attend(self, subject: Hashable, doing: str, note: Any) -> Together | Apart:
        topic = subject, self._attended[subject]
        self._announced[topic][self._mailbox.rank] = doing, note
        try:
            self._mailbox.send(self._peers, self._address, (_ANNOUNCE, topic, (doing, note)))
            self._vote(topic, doing)
            self._mailbox.wait(self._address, lambda: self._yet_to_vote(topic), doing)
            if topic in self._objections:
                return Apart(self._objections[topic])
            notes = [self._announced[topic][member][1] for member in self._members]
            return Together(Channel(self._mailbox, self._members, (*self._scope, self._members, topic)), notes)
        finally:
            self._attended[subject] += 1
            for table in (self._announced, self._objections, self._commits):
                table.pop(topic, None)

    def _vote(self, topic: Topic, doing: str) -> None:
        started = time.monotonic()
        try:
            self._mailbox.wait(
                self._address,
                lambda: self._yet_to_come(topic, time.monotonic() - started),
                doing,
                gives_up=topic[0] is not None,
            )
        except BaseException as error:
            self._objections[topic] = blame(self._mailbox.rank, doing, error)
            raise
        finally:
            receipt = self._mailbox.send(self._peers, self._address, (_VOTE, topic, self._ballot(topic)))
        self._mailbox.deliver(receipt, _SHORTEST_GRACE_S)

    def _ballot(self, topic: Topic) -> dict[Topic, str]:
        """The topics that this rank withdraws from: none to commit, or else its own and one that it clashed with.

        A rank that reads this one's announcement and vote at once sees no clash, and would wait out its grace period.
        """
        clashing, self._clashing = self._clashing, []
        return dict.fromkeys([topic, *clashing], self._objections[topic]) if topic in self._objections else {}

    def _yet_to_come(self, topic: Topic, waited_s: float) -> list[int]:
        self._read_messages()
        absent = [peer for peer in self._peers if peer not in self._announced[topic]]
        if topic not in self._objections and (objection := self._objection(topic, absent, waited_s)):
            self._objections[topic] = objection
        return [] if topic in self._objections else absent

    def _objection(self, topic: Topic, absent: list[int], waited_s: float) -> str | None:
        strict = topic[0] is None
        steps = {rank: doing for rank, (doing, _) in self._announced[topic].items()}
        # A strict step doesn't object to a clash: the forgiving side gives way, and may still come. Nor does a rank
        # that has only just arrived: the other announcement may be over, with its vote on the way.
        minds_clashes = not strict and waited_s >= _SHORTEST_GRACE_S
        for peer in absent:
            if peer in self._left:
                steps[peer] = "left autotune() without that call"
            elif minds_clashes and peer in self._undecided and not self._is_past(self._undecided[peer][0]):
                theirs, steps[peer] = self._undecided[peer]
                self._clashing = [] if theirs[0] is None else [theirs]
                return f"the ranks want different things. {list_by_state(steps)}"
        if len(set(steps.values())) > 1:
            return f"the ranks disagree. {list_by_state(steps)}"
        if not strict and (late := self._grace.expired(absent, waited_s)):
            return f"{name_ranks(late)} didn't come within {waited_s:.2g} s"
        return None

    def _yet_to_vote(self, topic: Topic) -> list[int]:
        self._read_messages()
        return [] if topic in self._objections else [peer for peer in self._peers if peer not in self._commits[topic]]

    def _is_past(self, topic: Topic) -> bool:
        return topic[1] < self._attended[topic[0]]

    def _read_messages(self) -> None:
        for peer, (kind, topic, content) in self._mailbox.take(self._address):
            self._grace.heard_from(peer)
            if kind == _LEFT:
                self._left.add(peer)
                continue
            if kind == _ANNOUNCE:
                self._undecided[peer] = topic, content[0]
                if not self._is_past(topic):
                    self._announced[topic][peer] = content
                continue
            self._undecided.pop(peer, None)
            if not content and not self._is_past(topic):
                self._commits[topic].add(peer)
            for refused, objection in content.items():
                if not self._is_past(refused):
                    self._objections.setdefault(refused, objection)


class _Grace:
    """How long to wait for each rank. It shrinks for one that has been late, so that absence is paid for once."""

    def __init__(self, full_s: float) -> None:
        self._full_s = full_s
        self._times_late: Counter[int] = Counter()
        self._silent: set[int] = set()

    def expired(self, absent: list[int], waited_s: float) -> list[int]:
        late = [peer for peer in absent if waited_s >= self._allowance_s(peer)]
        self._times_late.update(peer for peer in late if peer not in self._silent)
        self._silent.update(late)
        return late

    def heard_from(self, peer: int) -> None:
        self._silent.discard(peer)

    def _allowance_s(self, peer: int) -> float:
        if peer in self._silent:
            return min(self._full_s, _SHORTEST_GRACE_S)
        return self._full_s * 0.5 ** min(self._times_late[peer], 5)
