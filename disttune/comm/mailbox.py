"""A rank's mailbox, and the only place where disttune waits for another rank."""

import contextlib
import itertools
import math
import pickle
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any

from disttune.comm.errors import DistributedError, list_by_state, name_ranks
from disttune.comm.liveness import PeerWatch, Status, Wait
from disttune.comm.transport import Receipt, Transport
from disttune.log import logger

Address = tuple[Hashable, ...]  # a path; a scope is any prefix of one
Listener = Callable[[Address, int, Any], None]

_MESSAGE, _PING, _PONG, _ABORT, _DEADLOCK = range(5)
_OWN_CODE = "running the program's own code"
_SHORTEST_NAP_S, _LONGEST_NAP_S = 50e-6, 0.01
_ANSWER_EVERY_S, _PROMPTLY_S = 0.05, 0.002
_FIRST_PING_S = 0.25
_SAY_WAITING_AFTER_S = 60.0
_ABORT_DELIVERY_S = 0.5


def _within(address: Address, scope: Address) -> bool:
    return address[: len(scope)] == scope


class Mailbox:
    """Sorts messages by the step that they belong to, answers pings, and puts a deadline on every wait."""

    def __init__(self, transport: Transport, timeout_s: float) -> None:
        self.transport = transport
        self.rank, self.size = transport.rank, transport.size
        self.timeout_s = timeout_s
        self._lock = threading.RLock()
        self._messages: dict[Address, list[tuple[int, Any]]] = defaultdict(list)
        self._listeners: dict[Address, Listener] = {}
        self._aborted: dict[Address, str] = {}
        self._gave_up: dict[int, str] = {}  # the cause, for each rank whose latest message was an abort
        self._pinged: set[int] = set()
        self._answers: dict[int, Status] = {}
        self._work: str | None = None
        self._waiting: PeerWatch | None = None
        self._serials = itertools.count()
        self._changed_at = time.monotonic()
        self._answering = False
        self._answer_every_s = _ANSWER_EVERY_S

    def send(self, peers: Iterable[int], address: Address, body: Any, *, last: bool = False) -> Receipt:
        return self._send(peers, _MESSAGE, address, body, last)

    def take(self, address: Address) -> list[tuple[int, Any]]:
        """The messages that have come for `address`, with their senders."""
        with self._lock:
            return self._messages.pop(address, [])

    def listen(self, scope: Address, listener: Listener) -> None:
        """Hand messages within `scope`, those already here too, to `listener`, on whichever thread polls."""
        with self._lock:
            self._listeners[scope] = listener
            for address in [address for address in self._messages if _within(address, scope)]:
                for sender, body in self._messages.pop(address):
                    listener(address, sender, body)

    def holding_listeners(self) -> contextlib.AbstractContextManager[Any]:
        """No listener runs meanwhile, so their state can be changed."""
        return self._lock

    def abort(self, peers: Iterable[int], scope: Address, cause: str) -> None:
        """Make every wait within `scope` raise, here and on `peers`."""
        with self._lock:
            if self.abort_cause(scope) is not None:
                return
            self._aborted[scope] = cause
        with contextlib.suppress(DistributedError):
            self.deliver(self._send(peers, _ABORT, scope, cause, last=True), _ABORT_DELIVERY_S)

    def abort_cause(self, address: Address) -> str | None:
        with self._lock:
            return next((cause for scope, cause in self._aborted.items() if _within(address, scope)), None)

    def forget(self, scope: Address) -> None:
        with self._lock:
            for table in (self._messages, self._listeners, self._aborted):
                for address in [address for address in table if _within(address, scope)]:
                    del table[address]

    def wait(
        self,
        address: Address,
        pending: Callable[[], Collection[int]],
        doing: str,
        patient: bool = False,
        gives_up: bool = False,
    ) -> None:
        """Poll until `pending` names no rank. Raises `DistributedError` on an abort, a deadlock or a missed deadline.

        With `gives_up`, `pending` stops naming ranks in the end by itself, so this wait is no part of a deadlock.
        """
        wait = Wait(self.rank, next(self._serials), doing)
        watch = PeerWatch(wait, self.timeout_s, patient=patient, gives_up=gives_up)
        check_every_s = min(1.0, self.timeout_s / 8)
        next_check, say_at = min(_FIRST_PING_S, check_every_s), _SAY_WAITING_AFTER_S
        outer, self._waiting, self._changed_at = self._waiting, watch, time.monotonic()
        gone: set[int] = set()
        try:
            for waited in self._polls():
                # Read first: messages that came before an abort or an answer still count.
                with self._lock:
                    cause, answers, self._answers = self.abort_cause(address) or watch.deadlock, self._answers, {}
                if not (missing := pending()):
                    return
                if cause is not None:
                    raise DistributedError(cause)
                if ended := gone.intersection(missing):  # found before this poll, which read their last messages
                    raise DistributedError(f"{name_ranks(ended)} ended while rank {self.rank} was {doing}")
                gone = set(filter(self.transport.is_gone, missing))
                for peer in answers.keys() & missing:
                    self._hear(peer, answers[peer], watch, waited)
                if waited >= next_check:
                    next_check = waited + min(waited, check_every_s)
                    self._check_on(missing, watch, waited, doing)
                if waited >= say_at:
                    say_at = math.inf
                    logger.info("rank %d is %s, and still waits for %s", self.rank, doing, name_ranks(missing))
        finally:
            self._waiting, self._changed_at = outer, time.monotonic()

    def deliver(self, receipt: Receipt, limit_s: float) -> None:
        """Keep the transport moving until a message is out of this rank's hands, or for `limit_s` at most."""
        if receipt():
            return
        for waited in self._polls():
            if receipt() or waited > limit_s:
                return

    def refresh(self) -> None:
        """Read all that has been sent by now. One poll may only set the transport going."""
        with contextlib.suppress(DistributedError):  # the next wait reports it
            with self._lock:
                receipt = self.transport.send([], b"", last=True)
            self.deliver(receipt, _ABORT_DELIVERY_S)
            self.poll()
            self.poll()

    def note_work(self, doing: str | None) -> str | None:
        """Say what tuning work this rank is in, if any, for ranks that wait for it. Returns the previous note."""
        previous, self._work, self._changed_at = self._work, doing, time.monotonic()
        return previous

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """Answer pings from a thread, so that this rank can be busy without seeming dead."""
        if self._answering or self.size == 1 or not self.transport.allows_threads:
            yield
            return
        stop = threading.Event()
        thread = threading.Thread(target=self._answer_until, args=(stop,), name="disttune-answers", daemon=True)
        self._answering = True
        thread.start()
        try:
            yield
        finally:
            self._answering = False
            stop.set()
            thread.join(self.timeout_s)

    @contextlib.contextmanager
    def answering_promptly(self) -> Iterator[bool]:
        """Yields whether a thread answers at all. Not for a time of measuring, which it would disturb."""
        self._answer_every_s = _PROMPTLY_S
        try:
            yield self._answering
        finally:
            self._answer_every_s = _ANSWER_EVERY_S

    def _answer_until(self, stop: threading.Event) -> None:
        # A broken transport is reported by this rank's next wait.
        with contextlib.suppress(DistributedError):
            while not stop.wait(min(self._answer_every_s, self.timeout_s / 16)):
                if self._waiting is None:
                    self.poll()

    def _polls(self) -> Iterator[float]:
        """Polls and naps, yielding the seconds waited. Time for which this process was suspended doesn't count."""
        waited, last = 0.0, time.monotonic()
        while True:
            try:
                self.poll()
            except DistributedError:
                yield waited  # what came before the break may be enough, or name its cause
                raise
            now = time.monotonic()
            waited, last = waited + min(now - last, 1.0, self.timeout_s / 4), now
            yield waited
            self.transport.idle(min(max(waited / 16, _SHORTEST_NAP_S), _LONGEST_NAP_S))

    def _hear(self, peer: int, status: Status, watch: PeerWatch, waited: float) -> None:
        with self._lock:
            self._changed_at = max(self._changed_at, time.monotonic() - status.unchanged_s)
            circle = watch.hear(peer, status, waited)
        if circle is not None:
            steps = {wait.rank: wait.doing for wait in circle}
            cause = f"the ranks are at different steps, and wait for each other. {list_by_state(steps)}"
            self.deliver(self._send(steps, _DEADLOCK, (), (circle, cause), last=True), _ABORT_DELIVERY_S)
            raise DistributedError(cause)

    def _check_on(self, peers: Collection[int], watch: PeerWatch, waited: float, doing: str) -> None:
        with self._lock:
            # One ping at a time, so that they don't pile up for a rank that is stopped.
            unasked = [peer for peer in peers if peer not in self._pinged]
            self._pinged.update(unasked)
            self._send(unasked, _PING, (), None)
        complaints = {peer: text for peer in peers if (text := watch.complaint(peer, waited))}
        for peer in complaints.keys() & self._gave_up.keys():  # perhaps at a step that this rank had already finished
            complaints[peer] += f" after this error: {self._gave_up[peer]}"
        if complaints:
            raise DistributedError(f"timed out on rank {self.rank} while {doing}. {list_by_state(complaints)}")

    def poll(self) -> None:
        with self._lock:
            for sender, data in self.transport.poll():
                kind, address, body = pickle.loads(data)
                if kind == _MESSAGE:
                    self._gave_up.pop(sender, None)
                    self._sort(address, sender, body)
                elif kind == _PING:
                    self._send([sender], _PONG, (), self._status())
                elif kind == _PONG:
                    self._pinged.discard(sender)
                    self._answers[sender] = body
                elif kind == _ABORT:
                    self._aborted.setdefault(address, body)
                    self._gave_up[sender] = body
                elif (watch := self._waiting) is not None and watch.wait in body[0]:
                    watch.deadlock = body[1]

    def _sort(self, address: Address, sender: int, body: Any) -> None:
        for scope, listener in self._listeners.items():
            if _within(address, scope):
                return listener(address, sender, body)
        self._messages[address].append((sender, body))

    def _status(self) -> Status:
        watch, tuning, unchanged_s = self._waiting, self._work is not None, time.monotonic() - self._changed_at
        if watch is None:
            return Status(self._work or _OWN_CODE, tuning, unchanged_s, False, ())
        return Status(watch.wait.doing, tuning, unchanged_s, True, watch.chains())

    def _send(self, peers: Iterable[int], kind: int, address: Address, body: Any, last: bool = False) -> Receipt:
        others = [peer for peer in peers if peer != self.rank]
        if not others:
            return lambda: True
        data = pickle.dumps((kind, address, body), pickle.HIGHEST_PROTOCOL)
        with self._lock:
            return self.transport.send(others, data, last=last)
