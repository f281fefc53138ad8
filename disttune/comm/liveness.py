"""Tells a slow rank from one that is stopped, gone, or never coming."""

from collections.abc import Hashable
from typing import NamedTuple

PATIENCE = 10  # timeouts for which a rank that is alive may stay in one piece of work


class Status(NamedTuple):
    """A rank's answer to a ping."""

    doing: str
    tuning: bool
    unchanged_s: float
    waiting_at: Hashable  # None unless it waits itself


class Vigil:
    """One wait's view of the ranks that it waits for. Times count from the start of the wait."""

    def __init__(self, address: Hashable, timeout_s: float, *, patient: bool) -> None:
        self._address = address
        self._timeout_s = timeout_s
        self._idle_limit_s = timeout_s * (PATIENCE if patient else 1)
        self._heard: dict[int, tuple[float, Status]] = {}
        self._excused_at: dict[int, float] = {}

    def hear(self, peer: int, status: Status, now: float) -> None:
        self._heard[peer] = now, status
        # A rank that waits at the same address has its own deadline, and passes on its verdict.
        if status.tuning or status.waiting_at == self._address:
            self._excused_at[peer] = now

    def complaint(self, peer: int, now: float) -> str | None:
        """Why to stop waiting for `peer`, if there is a reason."""
        heard_at, status = self._heard.get(peer, (0.0, None))
        if now - heard_at > self._timeout_s:
            last = f", last seen {status.doing}" if status else ", or outside disttune"
            return f"no answer for {self._timeout_s:g} s (stopped or gone{last})"
        if status is None:
            return None
        # A rank that waits gets longer, so that the blame falls on the one that holds it up.
        stuck_after_s = PATIENCE * self._timeout_s * (1 if status.waiting_at is None else 2)
        if status.tuning and status.unchanged_s > stuck_after_s:
            return f"stuck for {status.unchanged_s:.0f} s {status.doing}"
        if now - self._excused_at.get(peer, 0.0) > self._idle_limit_s:
            return f"alive, but didn't come within {self._idle_limit_s:g} s ({status.doing})"
        return None
