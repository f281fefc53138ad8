"""How ranks find out whether they have all come for the same thing.

A rank announces a topic at most once, and follows that with exactly one vote. The first member talks to all, and the
others only to it. It votes last, and commits only if all have. So they all reach the same decision, however their
grace periods fall, with four messages for each of the others.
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
        self._is_first = mailbox.rank == self._members[0]
        self._peers = self._members[1:] if self._is_first else self._members[:1]
        self._scope = scope
        self._address: Address = (*scope, _RENDEZVOUS, self._members)
        self._grace_s = grace_s
        self._silent: set[int] = set()  # late once, and not heard from since: they are hardly waited for
        self._attended: Counter[Hashable] = Counter()
        self._announced: dict[Topic, dict[int, tuple[str, Any]]] = defaultdict(dict)
        self._objections: dict[Topic, str] = {}
        self._commits: dict[Topic, dict[int, list[Any]]] = defaultdict(dict)  # the first member's has the notes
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
            if not self._is_first:
                self._mailbox.wait(self._address, lambda: self._yet_to_vote(topic), doing)
            if topic in self._objections:
                return Apart(self._objections[topic])
            notes = self._notes(topic) if self._is_first else self._commits[topic][self._members[0]]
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
            if self._is_first:
                self._mailbox.wait(self._address, lambda: self._yet_to_vote(topic), doing)
        except BaseException as error:
            self._objections[topic] = blame(self._mailbox.rank, doing, error)
            raise
        finally:
            ballot = self._ballot(topic)
            notes = self._notes(topic) if self._is_first and not ballot else []
            receipt = self._mailbox.send(self._peers, self._address, (_VOTE, topic, (ballot, notes)))
        self._mailbox.deliver(receipt, self._mailbox.timeout_s if notes else _SHORTEST_GRACE_S)

    def _notes(self, topic: Topic) -> list[Any]:
        return [self._announced[topic][member][1] for member in self._members]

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
        late = [peer for peer in absent if waited_s >= (_SHORTEST_GRACE_S if peer in self._silent else self._grace_s)]
        if late and not strict:
            self._silent.update(late)
            return f"{name_ranks(late)} didn't come within {waited_s:.2g} s"
        return None

    def _yet_to_vote(self, topic: Topic) -> list[int]:
        self._read_messages()
        return [] if topic in self._objections else [peer for peer in self._peers if peer not in self._commits[topic]]

    def _is_past(self, topic: Topic) -> bool:
        return topic[1] < self._attended[topic[0]]

    def _read_messages(self) -> None:
        for peer, (kind, topic, content) in self._mailbox.take(self._address):
            self._silent.discard(peer)
            if kind == _LEFT:
                self._left.add(peer)
                continue
            if kind == _ANNOUNCE:
                self._undecided[peer] = topic, content[0]
                if not self._is_past(topic):
                    self._announced[topic][peer] = content
                continue
            self._undecided.pop(peer, None)
            ballot, notes = content
            if not ballot and not self._is_past(topic):
                self._commits[topic][peer] = notes
            for refused, objection in ballot.items():
                if not self._is_past(refused):
                    self._objections.setdefault(refused, objection)
