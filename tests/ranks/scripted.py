"""An op whose tactics take as long as a test says, on a clock that only they move."""

import threading
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from disttune import AutoTuner, DynamicTensorSpec, TunableRunner, TuningConfig

SHARED = ["broadcast", "merge", "parallel"]
STRICT = ["broadcast", "merge"]
ROWS = (DynamicTensorSpec(0, 0, (2, 4, 8)),)


class _Clock(threading.local):
    ns = 0


_clock = _Clock()
_STOPPED = SimpleNamespace(monotonic=lambda: 0.0)


def spend(ms):
    _clock.ns += int(1e6 * ms)


@contextmanager
def scripted_timer(scheduler_time=_STOPPED):
    """The host timer reads the scripted clock, so that the machine's load can't decide a race, or move a share."""
    with (
        mock.patch("disttune.timing.host.perf_counter_ns", lambda: _clock.ns),
        mock.patch("disttune.selection.scheduler.time", scheduler_time),
    ):
        yield


class Op(TunableRunner):
    """`costs` gives each tactic's time in ms, or a function from the number of its launch to that.

    `hook(tactic, x)` runs in each launch, and may raise or return another result.
    """

    def __init__(self, costs, name="op", *, listed=None, hook=None, **config):
        self.costs, self.name, self.hook = costs, name, hook
        self.listed = list(costs if listed is None else listed)
        self.config = TuningConfig(**config)
        self.launches = Counter()

    def unique_id(self):
        return "scripted"

    def get_valid_tactics(self, inputs, profile):
        return self.listed

    def forward(self, inputs, *, tactic=-1):
        cost_ms = self.costs.get(tactic, 1000)
        spend(cost_ms(self.launches[tactic]) if callable(cost_ms) else cost_ms)
        self.launches[tactic] += 1
        result = self.hook(tactic, inputs[0]) if self.hook else None
        return inputs[0] + 1 if result is None else result

    def pick(self, rows=4, columns=2, tuner=None):
        return (tuner or AutoTuner.get()).choose_one(self.name, [self], self.config, [torch.ones(rows, columns)])[1]

    def entries(self, tuner=None):
        return list((tuner or AutoTuner.get()).profiling_cache.get_specific_custom_op(self.name).values())

    @property
    def stats(self):
        return AutoTuner.get().stats.of(self.name)


def all_reducing(job, costs, members=None, **config):
    return Op(costs, "reduce", hook=lambda tactic, x: job.all_reduce(x.clone(), members), collective=True, **config)


def favouring(best, count=4):
    """Costs for the tactics `0 .. count - 1`."""
    return {tactic: 1 if tactic == best else 10 + tactic for tactic in range(count)}


def failing_on(*tactics):
    def hook(tactic, x):
        if tactic in tactics:
            raise RuntimeError(f"tactic {tactic} is broken here")

    return hook


def error_of(function, *args):
    """The type and text of what `function` raises, or None."""
    try:
        function(*args)
    except (Exception, KeyboardInterrupt) as error:
        return f"{type(error).__name__}: {error}"
    return None


def files_in(folder):
    return sorted(path.name for path in folder.iterdir())
