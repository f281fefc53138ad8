"""A random job with one fault, run by the real tuner on simulated ranks."""

import functools
import random
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

from disttune import AutoTuner, DistributedTuningStrategy, DynamicTensorSpec
from disttune.comm.meetings import GATHER_S
from disttune.comm.work_queue import WorkQueue
from disttune.selection.participant import Participant
from disttune.session.settings import Settings
from tests.comm.simulation import GRACE_S, HOP_S, TIMEOUT_S, World
from tests.ranks.scripted import Op

FAULTS = ("exception", "death", "stall", "slowness", "absence", "other op", "failing tactic", "delays", "grace")
_AT_A_CALL = ("absence", "other op", "grace")
_TACTICS = 6
_CALLS = 2


class Injected(KeyboardInterrupt):
    """Like Ctrl-C, it can strike anywhere, and isn't taken for a tactic's failure."""


@dataclass
class Pick:
    tactic: int
    tuning_id: str
    group: list[int]
    has_run: bool
    launches: Counter | None  # of a collective op


@dataclass
class Schedule:
    seed: int
    size: int
    tp_size: int
    fault: str
    victim: int
    step: int  # of the victim's steps, or its calls
    seconds: float
    strategies: list[str]
    buckets: int
    waits_at_misses: bool
    apart_s: float  # the most that a rank spends in its own code before a call
    compiles: bool
    limits: dict[str, float] = field(default_factory=dict)  # with any, the candidates are explored first
    struck: str | None = None  # the phase that the victim was in
    picks: dict[tuple[int, str], Pick] = field(default_factory=dict, repr=False)  # by rank and op
    served: dict[tuple[int, str], tuple[int, bool]] = field(default_factory=dict, repr=False)  # and if it is broken
    used: set[str] = field(default_factory=set)  # the parts of the protocol
    outcomes: list[object] = field(default_factory=list)

    @classmethod
    def from_seed(cls, seed):
        rng = random.Random(seed)
        fault = FAULTS[seed % len(FAULTS)]
        size = 64 if seed % 100 == 99 else rng.choice([16, 32]) if seed % 50 == 25 else rng.choice([2, 2, 3, 3, 4, 6])
        strategies = rng.choices(["parallel", "merge", "broadcast", "collective"], [5, 2, 1, 1], k=_CALLS)
        waits_at_misses = rng.random() < 0.3
        seconds = {
            "stall": rng.choice([0.3, rng.uniform(0.9, 1.3), 3]) * TIMEOUT_S,
            "slowness": rng.uniform(1, 3) * TIMEOUT_S,
            "delays": rng.choice([0.02, 0.2]) * TIMEOUT_S,
            "grace": (GRACE_S if waits_at_misses else 0) + GATHER_S + rng.uniform(-0.02, 0.03),
        }.get(fault, 0.0)
        return cls(
            seed=seed,
            size=size,
            tp_size=size // 2 if size > 3 and rng.random() < 0.3 else size,
            fault=fault,
            victim=rng.choice([0, rng.randrange(size)]),
            step=rng.randrange(
                _CALLS if fault in _AT_A_CALL else 40 if fault == "slowness" else rng.choice([12, 60, 150, 1000])
            ),
            seconds=seconds,
            strategies=["parallel"] * _CALLS if fault == "grace" else strategies,
            buckets=1 if size > 6 else rng.choice([1, 1, 2]),
            waits_at_misses=waits_at_misses,
            apart_s=0.0 if fault == "grace" else rng.choice([0, 0, 0.15, 0.4]) * TIMEOUT_S,
            compiles=rng.random() < 0.35,
        )

    def run(self, path=None):
        rng = random.Random(self.seed)

        def delay(sender, receiver):
            if self.fault == "delays" and self.victim in (sender, receiver):
                self.struck = "transit"
                return rng.uniform(0, self.seconds)
            return HOP_S * rng.choice([1, 1, 8] if self.size <= 6 else [1])

        def noting(kind, method):
            original = getattr(kind, method)

            @functools.wraps(original)
            def noted(*arguments):
                self.used.add(method)
                return original(*arguments)

            return mock.patch.object(kind, method, noted)

        with noting(WorkQueue, "_answer"), noting(Participant, "postpone"), noting(Participant, "_withdraw"):
            self.outcomes = World(self.size, delay).run(lambda node: _Rank(self, node).run(path))
        return self


class _Rank:
    def __init__(self, schedule, node):
        self._schedule, self._node = schedule, node
        self._is_victim = node.rank == schedule.victim
        self._rng = random.Random(f"{schedule.seed} {node.rank}")
        self._phase, self._steps = "joining", 0
        self._broken, self._compiled = set(), set()
        self._ops = []

    def run(self, path):
        schedule, node, tuner = self._schedule, self._node, AutoTuner()
        if self._is_victim and schedule.fault in ("exception", "death", "stall"):
            node.on_step = self._step
        comm = node.connect(
            schedule.tp_size, schedule.size // schedule.tp_size, waits_at_misses=schedule.waits_at_misses
        )
        tuner.setup_distributed_state(comm.mapping, comm)
        self._phase = "entering"
        with tuner.scopes.open(Settings(**schedule.limits), path):
            self._phase = "tuning"
            for number, strategy in enumerate(schedule.strategies):
                node.on_step()
                node.work(self._rng.uniform(0, schedule.apart_s))
                if name := self._name_of_call(number):
                    self._call(tuner, name, strategy)
            self._phase = "leaving"
            self._steps = schedule.step - self._rng.randrange(3)  # a fault that is still to come strikes now
        for op, broken in self._ops:
            tactic = next((e.tactic for e in op.entries(tuner) if e.key.shapes[0][0] == 4), None)
            schedule.served[node.rank, op.name] = tactic, tactic in broken

    def _name_of_call(self, number):
        schedule = self._schedule
        if self._is_victim and schedule.fault in _AT_A_CALL and number == schedule.step:
            schedule.struck = self._phase
            self._node.work(schedule.seconds)
            return {"absence": None, "other op": "other", "grace": f"op{number}"}[schedule.fault]
        return f"op{number}"

    def _call(self, tuner, name, strategy):
        # Each rank has a favourite of its own, so that ranks that decided alone would differ.
        costs = dict(enumerate(self._rng.sample([2**n for n in range(_TACTICS)], _TACTICS)))
        op = Op(
            costs,
            name,
            hook=lambda tactic, x: self._launch(tactic, strategy),
            collective=strategy == "collective",
            distributed_tuning_strategy=None if strategy == "collective" else DistributedTuningStrategy(strategy),
            dynamic_tensor_specs=(DynamicTensorSpec(0, 0, (4, 2)[: self._schedule.buckets]),),
        )
        tactic = op.pick(tuner=tuner)
        entry = next(entry for entry in op.entries(tuner) if entry.key.shapes[0][0] == 4)
        has_run = op.launches[tactic] > 0 and tactic not in self._broken
        launches = op.launches if strategy == "collective" else None
        pick = Pick(tactic, entry.tuning_id, entry.evidence.ranks, has_run, launches)
        self._schedule.picks[self._node.rank, name] = pick
        if self._node.rank not in pick.group and self._node.rank // self._schedule.tp_size == 0:
            self._schedule.used.add("taking over")
        self._ops.append((op, set(self._broken)))
        self._broken.clear()
        self._compiled.clear()

    def _launch(self, tactic, strategy):
        schedule = self._schedule
        self._node.on_step()
        if schedule.compiles and strategy == "parallel" and tactic not in self._compiled:
            self._compiled.add(tactic)
            self._node.work(self._rng.choice([0.01, 0.2]) * TIMEOUT_S)  # so that the ranks use their queue
        if self._is_victim and schedule.fault == "slowness" and self._is_due():
            self._node.work(schedule.seconds)
        if self._is_victim and schedule.fault == "failing tactic" and tactic % 3 == schedule.step % 3 and tactic >= 0:
            schedule.struck = "a collective" if strategy == "collective" else self._phase
            self._broken.add(tactic)
            raise RuntimeError("injected")

    def _is_due(self):
        self._steps += 1
        if self._schedule.struck or self._steps <= self._schedule.step:
            return False
        self._schedule.struck = self._phase
        return True

    def _step(self):
        if not self._is_due():
            return
        if self._schedule.fault == "exception":
            raise Injected
        if self._schedule.fault == "death":
            self._node.die()
        self._node.freeze(self._schedule.seconds)
