"""Tells a slow rank from one that is stopped, gone, or never coming."""

from typing import NamedTuple

PATIENCE = 10  # timeouts for which a rank that is alive may stay in one piece of work


class Wait(NamedTuple):
    rank: int
    serial: int  # tells it from that rank's other waits
    doing: str


Chain = tuple[Wait, ...]  # none of these can end before the next one has


class Status(NamedTuple):
    """A rank's answer to a ping."""

    doing: str
    tuning: bool
    unchanged_s: float  # of a rank that waits, since it or a rank that it waits for last got further
    waiting: bool
    chains: tuple[Chain, ...]  # from its own wait to each one that is known to hold it up


class PeerWatch:
    """One wait's view of the ranks that it waits for. Times count from the start of the wait."""

    def __init__(self, wait: Wait, timeout_s: float, *, patient: bool, gives_up: bool) -> None:
        self.wait = wait
        self.deadlock: str | None = None  # its description, once this rank or another has found one
        self._gives_up = gives_up
        self._timeout_s = timeout_s
        self._idle_limit_s = timeout_s * (PATIENCE if patient else 1)
        self._heard: dict[int, tuple[float, Status]] = {}
        self._excused_at: dict[int, float] = {}
        self._chains: dict[int, Chain] = {wait.rank: (wait,)}  # by the rank at the far end

    def chains(self) -> tuple[Chain, ...]:
        return () if self._gives_up else tuple(self._chains.values())

    def hear(self, peer: int, status: Status, now: float) -> Chain | None:
        """Take an answer from a rank that is still awaited. Returns a circle of waits, if that closes one.

        An answer arrives after the messages sent before it, so what is awaited can't come until the peer's wait ends.
        """
        self._heard[peer] = now, status
        # A rank that waits has a deadline of its own, and knows better whether to blame the ones that hold it up.
        if status.tuning or status.waiting:
            self._excused_at[peer] = now
        for chain in status.chains:
            if chain[-1] == self.wait:
                return chain
            if all(wait.rank != self.wait.rank for wait in chain):
                self._chains[chain[-1].rank] = self.wait, *chain
        return None

    def complaint(self, peer: int, now: float) -> str | None:
        """Why to stop waiting for `peer`, if there is a reason."""
        heard_at, status = self._heard.get(peer, (0.0, None))
        if now - heard_at > self._timeout_s:
            last = f", last seen {status.doing}" if status else ", or outside disttune"
            return f"no answer for {self._timeout_s:g} s (stopped, gone or unreachable{last})"
        if status is None:
            return None
        # A rank that waits gets longer, so that the blame falls on the one that holds it up.
        stuck_after_s = PATIENCE * self._timeout_s * (2 if status.waiting else 1)
        if (status.tuning or status.waiting) and status.unchanged_s > stuck_after_s:
            return f"stuck for {status.unchanged_s:.0f} s {status.doing}"
        if now - self._excused_at.get(peer, 0.0) > self._idle_limit_s:
            return f"alive, but didn't come within {self._idle_limit_s:g} s ({status.doing})"
        return None
