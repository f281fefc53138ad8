"""What a rank is tuning just now, for whoever shows it. Hits send no events, and events send no messages."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from disttune.measure.budget import Deadline
    from disttune.measure.reports import Look
    from disttune.serving.call import Call, Candidate

LAUNCHING, TIMING, CHECKING = "launching", "timing", "checking"


class Listener:
    """Ignores every event. All but `explored` come from the thread that tunes, and outside any timed sample."""

    def working(self, call: "Call") -> contextlib.AbstractContextManager[None]:
        """The other events come inside this block. That of an op inside a tactic is nested in it."""
        return contextlib.nullcontext()

    def reached(self, done: int, total: int, deadline: "Deadline") -> None:
        """On the leader: so many of the call's buckets are done."""

    def expect(self, candidates: Iterable["Candidate"], among: int = 0) -> None:
        """This rank is to launch and time them. With `among`, they are its whole share of so many."""

    def exploring(self, total: int | None) -> None:
        """On the leader: the group tries so many candidates in all buckets, before the next one is `reached`."""

    def explored(self, looks: Iterable["Look"]) -> None:
        """Any rank's results, on any of the leader's threads."""

    def step(self, doing: str, candidates: Sequence["Candidate"]) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def sampled(self, outcomes: Sequence[object]) -> None:
        """Those of the step's first candidates: a time in µs, or what went wrong. A host timer tells after each."""

    def pause(self) -> None:
        """Nothing is being timed."""


listener = Listener()
