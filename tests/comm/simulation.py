"""Ranks as threads on a virtual clock. One runs at a time, in an order that the seed alone decides."""

import heapq
import itertools
import math
import sys
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

from disttune import Communicator, Mapping
from disttune.comm.transport import Transport

TIMEOUT_S = 1.0
GRACE_S = 0.25
HOP_S = 0.001
_SHORTEST_IDLE_S = 0.02  # a message ends a nap early, so this only makes deadlines coarser
_HORIZON_S = 100 * TIMEOUT_S
_REAL_LIMIT_S = 200


class Hang(BaseException):
    """A rank was still waiting long after every deadline."""


class Killed(BaseException):
    """Unwinds a rank that has died. Nothing that it sends meanwhile arrives."""


class World:
    """`delay(sender, receiver)` gives each message's time in transit."""

    def __init__(self, size, delay=lambda sender, receiver: HOP_S):
        self.now, self.delay = 0.0, delay
        self.messages = 0
        self.nodes = [Node(self, rank, size) for rank in range(size)]
        self._alarms = []
        self._order = itertools.count()
        self._all_done = threading.Event()

    def run(self, program):
        """What `program(node)` returns or raises on each rank."""
        outcomes = [None] * len(self.nodes)

        def live(node):
            node.baton.acquire()
            try:
                outcomes[node.rank] = program(node)
            except BaseException as error:
                outcomes[node.rank] = error
            self.pass_baton()

        with ExitStack() as patches:
            clock = SimpleNamespace(**vars(time) | {"monotonic": lambda: self.now})
            for name, module in list(sys.modules.items()):
                if name.startswith("disttune.") and getattr(module, "time", None) is time:
                    patches.enter_context(mock.patch.object(module, "time", clock))
            # Each rank stands for a process, which has no other threads to watch during its trials.
            alone = SimpleNamespace(current_thread=threading.current_thread, enumerate=list)
            patches.enter_context(mock.patch("disttune.verify.threads.threading", alone))
            for node in self.nodes:
                threading.Thread(target=live, args=(node,), name="disttune-rank", daemon=True).start()
                self.wake(node, 0.0)
            self.pass_baton()
            assert self._all_done.wait(_REAL_LIMIT_S), "a rank is blocked outside the transport"
        return outcomes

    def wake(self, node, at):
        if at < node.wakes_at:
            node.wakes_at = at
            heapq.heappush(self._alarms, (at, next(self._order), node))

    def pass_baton(self):
        while self._alarms:
            at, _, node = heapq.heappop(self._alarms)
            if at == node.wakes_at:
                self.now, node.wakes_at = max(self.now, at), -math.inf
                node.baton.release()
                return
        self._all_done.set()


class Node(Transport):
    """A rank's transport, and its hold on the clock. `on_step` runs wherever a fault can strike."""

    def __init__(self, world, rank, size):
        self.world, self.rank, self.size = world, rank, size
        self.baton = threading.Lock()
        self.baton.acquire()
        self.wakes_at = math.inf
        self.on_step = lambda: None
        self.is_dead = False
        self._inbox = []
        self._last_arrival = [0.0] * size
        self._is_listening = self._is_answering = False

    def connect(self, tp_size=None, pp_size=1, *, waits_at_misses=False):
        mapping = Mapping(self.size, self.rank, tp_size or self.size // pp_size, pp_size)
        self.comm = Communicator(self, mapping, TIMEOUT_S, GRACE_S, process=f"r{self.rank}")
        self.comm.waits_at_misses = waits_at_misses  # as if `grace_s` were given, and not just scaled down
        self.comm.mailbox._answer_until = lambda stop: None  # `work` stands in for that thread
        return self.comm

    def send(self, peers, data, *, last=False):
        for peer in () if self.is_dead else peers:
            if not self._is_answering:
                self.on_step()  # so that a message may reach only some of its readers
            self.world.messages += 1
            receiver, at = self.world.nodes[peer], self.world.now + self.world.delay(self.rank, peer)
            at = self._last_arrival[peer] = max(self._last_arrival[peer], at)
            heapq.heappush(receiver._inbox, (at, next(self.world._order), self.rank, data))
            if receiver._is_listening:
                self.world.wake(receiver, at)
        return lambda: True

    def poll(self):
        arrived = []
        while self._inbox and self._inbox[0][0] <= self.world.now:
            arrived.append(heapq.heappop(self._inbox)[2:])
        return arrived

    def idle(self, seconds):
        if self.is_dead:
            raise Killed
        self.on_step()
        self._pause(self.world.now + max(seconds, _SHORTEST_IDLE_S), listening=True)

    def work(self, seconds):
        """Be busy, and answer pings meanwhile where the real thread would."""
        until, mailbox = self.world.now + seconds, self.comm.mailbox
        answers = mailbox._answering and mailbox._waiting is None
        while self.world.now < until:
            self._pause(until, listening=answers)
            if answers:
                self._is_answering = True
                mailbox.poll()
                self._is_answering = False

    def freeze(self, seconds):
        self._pause(self.world.now + seconds, listening=False)

    def die(self):
        self.is_dead = True
        raise Killed

    def _pause(self, until, *, listening):
        if self.world.now > _HORIZON_S:
            raise Hang
        self._is_listening, self.wakes_at = listening, math.inf
        self.world.wake(self, min(until, self._inbox[0][0]) if listening and self._inbox else until)
        self.world.pass_baton()
        self.baton.acquire()
        self._is_listening = False
