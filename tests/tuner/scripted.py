"""Runners whose tactics take scripted time on a clock that only they advance."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import torch

from disttune import (
    AutoTuner,
    DynamicTensorSpec,
    TunableRunner,
    TuningConfig,
    autotune,
    next_positive_power_of_2,
)

ROOT = Path(__file__).parents[2]
FAST, SLOW = 200, 2000  # µs, long enough for a sample to be one launch


class Clock:
    now_ns = 0

    @classmethod
    def spend(cls, microseconds):
        cls.now_ns += int(microseconds * 1000)

    @classmethod
    def take(cls, seconds):
        """In place of a sleep, in a kernel that may run in a process which no fixture has prepared."""
        cls.install()
        cls.spend(FAST + seconds * 1e6)

    @classmethod
    def install(cls, assign=setattr):
        from disttune.selection import scheduler
        from disttune.timing import host

        assign(scheduler, "time", SimpleNamespace(monotonic=lambda: cls.now_ns / 1e9))
        assign(host, "perf_counter_ns", lambda: cls.now_ns)


class Scripted(TunableRunner):
    """`costs` maps each tactic to its µs, or to a function of the inputs. `body` computes the result."""

    def __init__(self, costs=None, body=None, name="scripted"):
        self.costs = {-1: SLOW, "slow": SLOW, "fast": FAST} if costs is None else costs
        self.body = body or (lambda inputs, tactic, **kwargs: inputs[0] + 1)
        self.name = name
        self.launches = []
        self.listings = []

    def unique_id(self):
        return self.name

    def get_valid_tactics(self, inputs, profile, **kwargs):
        self.listings.append(profile)
        return list(self.costs)

    def forward(self, inputs, *, tactic=-1, **kwargs):
        self.launches.append(tactic)
        cost = self.costs.get(tactic, SLOW)
        Clock.spend(cost(inputs) if callable(cost) else cost)
        return self.body(inputs, tactic, **kwargs)


def by_rows(buckets=(1, 2, 4, 8), mapping=next_positive_power_of_2, **fields):
    return TuningConfig(dynamic_tensor_specs=(DynamicTensorSpec(0, 0, buckets, mapping),), **fields)


def rows(count, width=4, **options):
    return torch.ones(count, width, **options)


def pick(runner, inputs=None, config=None, op="op", **kwargs):
    inputs = [rows(4)] if inputs is None else inputs
    return AutoTuner.get().choose_one(op, [runner], config or TuningConfig(), inputs, **kwargs)[1]


def tune(runner, inputs=None, config=None, op="op", path=None, **kwargs):
    with autotune(cache_path=path):
        return pick(runner, inputs, config, op, **kwargs)


def restart():
    """Forget all that is in memory, as a new process would."""
    AutoTuner._instance = None


def stats(op="op"):
    return AutoTuner.get().stats[op]


def entries(op="op"):
    return list(AutoTuner.get().profiling_cache.get_specific_custom_op(op).values())


def evidence(op="op"):
    (entry,) = entries(op)
    return entry.evidence


def failures(op="op"):
    return {failure.tactic: failure.kind for failure in evidence(op).failures}


def stored(path):
    return json.loads(Path(path).read_text())["entries"]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def run_python(source, *arguments, **variables):
    """Run `source` in a new process, with this module's names and its clock."""
    prelude = "import os, sys\nfrom tests.tuner.scripted import *\nClock.install()\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(source), *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=200)


def raising(*tactics):
    def body(inputs, tactic):
        if tactic in tactics:
            raise RuntimeError(f"{tactic} is out of shared memory")
        return inputs[0] + 1

    return body
