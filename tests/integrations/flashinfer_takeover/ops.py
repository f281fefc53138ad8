"""What the tests in this process share: FlashInfer's real tuner, and runners that do what its own do."""

import contextlib

import pytest
import torch

import disttune
from tests.integrations.flashinfer_takeover import no_cuda, package
from tests.tuner.scripted import FAST, SLOW, Clock

package.require()

from flashinfer import autotuner as fi  # noqa: E402

ROWS = fi.DynamicTensorSpec((0, 1), (0, 0), (4, 8), fi.make_bucket_mapper((4, 8), True))
CONFIG = fi.TuningConfig(dynamic_tensor_specs=(ROWS,))


@pytest.fixture(autouse=True)
def on_cpu(scripted, taken_over, monkeypatch):
    no_cuda.stand_in(monkeypatch.setattr)
    no_cuda.own_timings.clear()


class Double(fi.TunableRunner):
    """Writes twice its first input to its second."""

    def __init__(self, best=2):
        self.best = best

    def cost(self, tactic):
        return FAST if tactic == self.best else SLOW + 500 * tactic

    def get_valid_tactics(self, inputs, profile):
        return [0, 1, 2, 3]

    def forward(self, inputs, tactic=-1, **kwargs):
        Clock.spend(self.cost(tactic))
        torch.mul(inputs[0], 2, out=inputs[1])


def arguments(rows=8, dtype=torch.float32):
    return [torch.randn(rows, 16).to(dtype), torch.zeros(rows, 16, dtype=dtype)]


def choose(runner, inputs=None, config=CONFIG, **kwargs):
    return fi.AutoTuner.get().choose_one("op", [runner], config, inputs or arguments(), **kwargs)[1]


def search(runners, inputs):
    shapes = tuple(tuple(value.shape) for value in inputs)
    return fi.AutoTuner.get().search_cache("op", runners, shapes, CONFIG, inputs=inputs)[:3]


@contextlib.contextmanager
def tuning(path=None, **options):
    with disttune.autotune(cache_path=path, **options), fi.autotune():
        yield


def restart():
    disttune.AutoTuner._instance = fi.AutoTuner._instance = None


def samples():
    return disttune.AutoTuner.get().stats["flashinfer:op"].samples


class TimingOnly(Double):
    """As the runner of CUTLASS's MoE, which works in memory of its own and returns nothing."""

    def forward(self, inputs, tactic=-1):
        Clock.spend(self.cost(tactic))
