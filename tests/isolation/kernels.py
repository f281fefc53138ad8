"""Candidates that misbehave, importable by a worker."""

import ctypes
import os
import time

import torch

import disttune
from tests.tuner.scripted import Clock


@torch.library.custom_op("isolation_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


def misbehave(how):
    if how == "hangs":
        time.sleep(120)
    elif how == "segfaults":
        ctypes.string_at(0)
    elif how == "aborts":
        os.abort()
    elif how == "exits":
        os._exit(3)
    elif how == "raises":
        raise KeyError("no such tile")


class Doubler(disttune.TunableRunner):
    """Doubles its input. A tactic is a number of milliseconds, or a way to go wrong."""

    def __init__(self, tactics, log=None):
        self.tactics, self.log = tactics, log
        self.calls_cache = {}

    def unique_id(self):
        return ()

    def get_valid_tactics(self, inputs, profile):
        return self.tactics

    def forward(self, inputs, *, tactic=-1):
        if self.log:
            with open(self.log, "a") as log:
                log.write(f"{os.getpid()} {tactic}\n")
        calls = self.calls_cache[tactic] = self.calls_cache.get(tactic, 0) + 1
        Clock.take(0 if isinstance(tactic, str) else abs(tactic) / 1000)
        if tactic == "wrong":
            return inputs[0] * 3
        if tactic == "scribbles and aborts":
            inputs[0].fill_(-1)
            os.abort()
        if tactic == "compiles slowly":
            time.sleep(1.5 if calls == 1 else 0)
        elif isinstance(tactic, str):
            how, _, when = tactic.partition(" ")
            if not when or calls > 1:
                misbehave(how)
        return inputs[0] * 2
