"""Work that ranks put in and take out while each goes at its own pace."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from disttune.comm.channel import Channel
from disttune.comm.mailbox import Address

_PLENTY_FOR_EACH = 4


class WorkQueue:
    """The channel's leader holds the items, and answers from a thread while it works on its own."""

    def __init__(self, channel: Channel, doing: str) -> None:
        self._mailbox, self._leader, self._doing = channel.mailbox, channel.members[0], doing
        self._requests, self._replies = (*channel.address, "requests"), (*channel.address, "replies")
        self._plenty = _PLENTY_FOR_EACH * len(channel.members)
        self._lock = threading.Lock()
        self._items: list[Any] = []
        self._may_take: Callable[[int, Any], bool]

    @contextlib.contextmanager
    def served(self, may_take: Callable[[int, Any], bool]) -> Iterator[bool]:
        """For the leader, as long as any member may call `items`. Yields whether it has a thread to answer from."""
        self._may_take = may_take
        self._mailbox.listen(self._requests, self._answer)
        try:
            with self._mailbox.answering_promptly() as can_answer:
                yield can_answer
        finally:
            self._mailbox.forget(self._requests)
            del self._may_take  # it may refer to the caller, in a cycle

    def put(self, items: Sequence[Any]) -> None:
        """For the leader."""
        with self._lock:
            self._items += items

    def items(self, put: Sequence[Any] = ()) -> Iterator[Any]:
        """Put items in, and then take one at a time until none is left for this rank. So none of its own is lost."""
        if self._mailbox.rank == self._leader:
            self.put(put)
            while taken := self._take(self._leader)[0]:
                yield taken[0]
                self._mailbox.poll()  # where no thread answers, the others get their turn here
            return
        self._ask(put)
        while True:
            taken, left = self._reply()
            if not taken:
                return
            # Asking ahead hides the round trip. Near the end it would keep an item from a rank that is free.
            if asks_ahead := left > self._plenty:
                self._ask(())
            yield taken[0]
            if not asks_ahead:
                self._ask(())

    def _ask(self, put: Sequence[Any]) -> None:
        self._mailbox.send([self._leader], self._requests, put)

    def _reply(self) -> tuple[list[Any], int]:
        replies: list[tuple[int, tuple[list[Any], int]]] = []

        def pending() -> list[int]:
            replies.extend(self._mailbox.take(self._replies))
            return [] if replies else [self._leader]

        # The leader answers even while it waits for this rank, so that is no deadlock.
        self._mailbox.wait(self._replies, pending, self._doing, gives_up=True)
        return replies[0][1]

    def _answer(self, address: Address, sender: int, put: Sequence[Any]) -> None:
        self.put(put)
        self._mailbox.send([sender], self._replies, self._take(sender))

    def _take(self, rank: int) -> tuple[list[Any], int]:
        """One item or none, and how many are left."""
        with self._lock:
            index = next((index for index, item in enumerate(self._items) if self._may_take(rank, item)), None)
            return [] if index is None else [self._items.pop(index)], len(self._items)
