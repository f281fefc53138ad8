"""The members of a collective op compare their picks before each launch, and run the default unless all are equal.

A rank's lookup depends on its own sizes, flags and pins, so nothing short of asking tells what the others will run.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar

import torch

from disttune.comm import Apart, Communicator, DistributedError, Rendezvous
from disttune.comm.errors import list_by_state
from disttune.comm.traffic import refuse_if_barred
from disttune.log import Notices
from disttune.serving.call import Call, Candidate
from disttune.serving.lookup import Lookup
from disttune.spec import FALLBACK

_COST = (
    "the ranks of the collective op %r compare their picks at every call, which takes a round trip between hosts. "
    "If all of them always make the same call, set uniform=True"
)
_RECORDED = "a graph replays its default without comparing picks, which only an op with uniform=True can do without"

_runs_default = ContextVar("runs_default", default="")


@contextlib.contextmanager
def running_default(op: str) -> Iterator[None]:
    """For a caller that has `op` tuned, but will run its default whatever the pick."""
    token = _runs_default.set(op)
    try:
        yield
    finally:
        _runs_default.reset(token)


class Agreement:
    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        # Unlike the entries, this outlasts `clear_cache`, which one rank may call alone.
        self._with_picks: dict[str, set[frozenset[str]]] = {}
        self._recorded: set[str] = set()

    def expect_picks(self, ops: Iterable[str], processes: Sequence[str]) -> None:
        """All of `processes` call this together. Until they have, `ops` run their default and exchange nothing."""
        for op in ops:
            self._with_picks[op] = self._with_picks.get(op, set()) | {frozenset(processes)}

    def note_recording(self, op: str) -> None:
        """A graph will run `op` without a vote, so this rank's next vote on it could meet the others' previous one.

        It casts no more. A member that still does is left waiting, or meets another op, and either ends the comparing.
        """
        self._recorded.add(op)

    def vote(self, op: str, pick: Candidate | None, comm: Communicator, group: tuple[str, ...]) -> str | None:
        """Why the members must run the default, if they must. `pick` is None on one that runs no pick in any case."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self.note_recording(op)
        if not any(processes.issuperset(group) for processes in self._with_picks.get(op, ())):
            return None if pick is None else "its group hasn't agreed on a pick"
        if op in self._recorded:
            return None if pick is None else _RECORDED
        refuse_if_barred(f"the collective op {op!r}")
        self._notices.warn(("compares", op), _COST, op)
        return _vote_of(comm, group).objection(op, None if _runs_default.get() == op else pick)

    def agreed(self, call: Call, lookup: Lookup, comm: Communicator, group: tuple[str, ...]) -> Lookup:
        """`lookup`, if every member of `group` is about to run the same. Otherwise a miss, on all of them."""
        own = Candidate.of(call.names[lookup.runner_index], lookup.tactic)
        is_default = own == Candidate.of(call.names[0], FALLBACK)
        objection = self.vote(call.op, None if is_default else own, comm, group)
        if objection is None or (is_default and lookup.miss is not None):
            return lookup
        return Lookup(
            lookup.generation, lookup.shapes, miss=objection, lookup_keys=lookup.lookup_keys, is_settled=False
        )


class _Vote:
    """One group's comparisons. A rank's nth meets the others' nth."""

    def __init__(self, comm: Communicator, group: tuple[str, ...]) -> None:
        members = sorted(comm.rank_of[process] for process in group)
        self._rendezvous = Rendezvous(comm.mailbox, members, ("serving",), comm.grace_s)
        self._lock = threading.Lock()
        self._ended: str | None = None

    def objection(self, op: str, pick: Candidate | None) -> str | None:
        with self._lock:
            if self._ended is not None:
                return self._ended
            try:
                met = self._rendezvous.invite(op, f"calling {op!r}", pick)
            except DistributedError as error:  # the program's own group may still work
                met = Apart(str(error))
            if isinstance(met, Apart):
                # A rank that didn't come may have skipped the call, and then its later ones would meet the wrong ones.
                self._ended = f"its ranks no longer compare their picks, because {met.reason}"
                return self._ended
        if len(set(met.notes)) == 1:
            return None
        picks = {rank: str(pick or "the default") for rank, pick in zip(met.channel.members, met.notes, strict=True)}
        return f"its ranks have different picks for their calls. {list_by_state(picks)}"


_votes: "weakref.WeakKeyDictionary[Communicator, dict[tuple[str, ...], _Vote]]" = weakref.WeakKeyDictionary()


def _vote_of(comm: Communicator, group: tuple[str, ...]) -> _Vote:
    votes = _votes.setdefault(comm, {})
    return votes.get(group) or votes.setdefault(group, _Vote(comm, group))
