"""Ops for the scripts that the tests launch. Their tactics take scripted times, so the winner is known."""

import json
import os
import time
from pathlib import Path

import torch

import disttune
from tests.tuner.scripted import Clock

SECONDS = {-1: 0.003, "slow": 0.006, "fast": 0.0005}
CONFIG = disttune.TuningConfig()


class Sleeper(disttune.TunableRunner):
    def __init__(self, hook=None):
        self.hook_cache = hook  # named so that it isn't part of the identity

    def get_valid_tactics(self, inputs, profile):
        return list(SECONDS)

    def forward(self, inputs, *, tactic=-1):
        if self.hook_cache:
            self.hook_cache()
        Clock.take(SECONDS[tactic])
        return inputs[0] + 1


def rank():
    return int(os.environ.get("RANK", 0))


def pick(op, hook=None):
    """`hook` runs in every launch."""
    return disttune.AutoTuner.get().choose_one(op, [Sleeper(hook)], CONFIG, [torch.ones(2)])[1]


def was_timed(op):
    return disttune.AutoTuner.get().stats.of(op).samples > 0


def report(**facts):
    draft = Path(f"draft{rank()}")
    draft.write_text(json.dumps({"pid": os.getpid(), **facts}))
    draft.rename(f"rank{rank()}.report")


def wait_for(name):
    deadline = time.monotonic() + 60
    while not Path(name).exists():
        assert time.monotonic() < deadline, f"{name} never appeared"
        time.sleep(0.01)
