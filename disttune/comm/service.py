"""Questions that a channel's leader answers while every rank goes at its own pace."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from disttune.comm.channel import Channel
from disttune.comm.mailbox import Address


class Service:
    """The leader answers from a thread, one question at a time. Without a channel, it only asks itself."""

    def __init__(self, rank: int, channel: Channel | None, doing: str) -> None:
        self._rank, self._channel, self._doing = rank, channel, doing
        self._answer: Callable[[int, Any], Any]

    @contextlib.contextmanager
    def served(self, answer: Callable[[int, Any], Any]) -> Iterator[None]:
        """For the leader, as long as any member may `ask`. `answer(rank, question)` must not raise."""
        self._answer = answer
        with contextlib.ExitStack() as exits:
            exits.callback(delattr, self, "_answer")  # it may refer to the caller, in a cycle
            if (channel := self._channel) is not None and len(channel.members) > 1:
                channel.mailbox.listen((*channel.address, "questions"), self._reply)
                exits.callback(channel.mailbox.forget, (*channel.address, "questions"))
                exits.enter_context(channel.mailbox.answering_promptly())
            yield

    def ask(self, question: Any) -> Any:
        if (channel := self._channel) is None:
            return self._answer(self._rank, question)
        mailbox, leader, address = channel.mailbox, channel.members[0], (*channel.address, "answers")
        if self._rank == leader:
            mailbox.poll()  # where no thread answers, the others get their turn here
            with mailbox.holding_listeners():
                return self._answer(self._rank, question)
        answers: list[tuple[int, Any]] = []

        def pending() -> list[int]:
            answers.extend(mailbox.take(address))
            return [] if answers else [leader]

        mailbox.send([leader], (*channel.address, "questions"), question)
        # The leader answers even while it waits for this rank, so that is no deadlock.
        mailbox.wait(address, pending, self._doing, gives_up=True)
        return answers[0][1]

    def _reply(self, address: Address, sender: int, question: Any) -> None:
        assert self._channel is not None
        self._channel.mailbox.send([sender], (*self._channel.address, "answers"), self._answer(sender, question))
