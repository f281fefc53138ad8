"""The ranks that tune a call together. The first gives the orders, so there is only one view of the search."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from disttune.comm import Channel
from disttune.comm.service import Service
from disttune.comm.traffic import Barred
from disttune.comm.work_queue import WorkQueue

Reply = TypeVar("Reply")


class UndeclaredCommunication(Exception):
    """Ends the leader's search, between two rounds: a rank's order tried to communicate."""


class RankGroup:
    """An order is a method of `member`, which each rank calls on its own one. Without a channel, a group of one."""

    def __init__(
        self, member: Any, rank: int, channel: Channel | None = None, doing: str = "", barred: Barred | None = None
    ) -> None:
        self.rank = rank
        self.ranks = channel.members if channel else (rank,)
        self.leads = rank == self.ranks[0]
        self._member = member
        self.queue = member.queue = None if channel is None else WorkQueue(channel, doing)
        member.service = Service(rank, channel, doing)
        self._channel = channel
        self._doing = doing
        self._barred = barred or Barred()
        self._lasting: dict[Callable[..., Any], dict[int, Any]] = {}

    def ask(self, order: Callable[..., Reply], arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Reply]:
        """One round: the ranks in `arguments` carry out the order at the same time."""
        if self._channel is None or set(arguments) <= {self.rank}:
            replies = {rank: self._reply(order, own) for rank, own in arguments.items()}
        else:
            messages = {id(own): (order, own) for own in (None, *arguments.values())}  # equal orders are pickled once
            self._channel.answer([messages[id(arguments.get(rank))] for rank in self.ranks])
            replies = dict(zip(self.ranks, self._carry_out(order, arguments.get(self.rank)), strict=True))
        for reply in replies.values():
            if isinstance(reply, UndeclaredCommunication):
                raise reply
        return {rank: reply for rank, reply in replies.items() if rank in arguments}

    def ask_all(self, order: Callable[..., Reply], *arguments: Any) -> dict[int, Reply]:
        return self.ask(order, dict.fromkeys(self.ranks, arguments))

    def ask_once(self, order: Callable[..., Reply]) -> dict[int, Reply]:
        """For replies that don't change."""
        if order not in self._lasting:
            self._lasting[order] = self.ask_all(order)
        return self._lasting[order]

    def dismiss(self) -> None:
        if self._channel is not None:
            self._channel.answer([None] * len(self.ranks))

    def follow(self) -> None:
        """Carry out the leader's orders until it dismisses the group."""
        assert self._channel is not None
        while (message := self._channel.receive(self._doing)) is not None:
            self._carry_out(*message)

    def _carry_out(self, order: Callable[..., Any], arguments: tuple[Any, ...] | None) -> list[Any]:
        assert self._channel is not None
        reply = None if arguments is None else self._reply(order, arguments)
        return self._channel.gather(f"{self._doing} ({order.__name__})", reply)

    def _reply(self, order: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        try:
            reply = order(self._member, *arguments)
        except Exception:
            if self._barred.attempt is None:
                raise
        attempt, self._barred.attempt = self._barred.attempt, None
        return reply if attempt is None else UndeclaredCommunication(f"rank {self.rank} calls {attempt}")
