"""All that a back end has to provide. Every protocol above it is the same for all back ends."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

Receipt = Callable[[], bool]


class Transport(ABC):
    """Carries bytes between ranks, in order for each pair. No method may block on another rank."""

    rank: int
    size: int
    allows_threads = True
    can_abort_job = False

    @abstractmethod
    def send(self, peers: Sequence[int], data: bytes, *, last: bool = False) -> Receipt:
        """The receipt turns true once this process can stop polling, or with `last`, once it can exit."""

    @abstractmethod
    def poll(self) -> list[tuple[int, bytes]]:
        """What has arrived, with its senders."""

    def is_gone(self, peer: int) -> bool:
        """Whether its process is known to have ended."""
        return False

    def idle(self, seconds: float) -> None:
        """Pass time between polls. May return early when something arrives."""
        time.sleep(seconds)

    def abort_job(self, status: int) -> None:  # noqa: B027
        """End every rank, where the back end can. Only the command line does this."""


class SoloTransport(Transport):
    """A process with no peers."""

    rank = 0
    size = 1

    def send(self, peers: Sequence[int], data: bytes, *, last: bool = False) -> Receipt:
        return lambda: True

    def poll(self) -> list[tuple[int, bytes]]:
        return []
