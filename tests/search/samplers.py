"""Scripted samplers, with known true latencies."""

from collections import Counter

import numpy as np

from disttune.search import Race


def steady(rng):
    return 1.0


def jitter(sigma):
    return lambda rng: rng.lognormal(0, sigma)


def bimodal(slow_share, factor):
    return lambda rng: rng.lognormal(0, 0.02) * (factor if rng.random() < slow_share else 1)


class Sampler:
    """Answers with `true_us[index]` times the noise, or with `script[index, n]` for a candidate's nth sample."""

    def __init__(self, true_us, noise=steady, *, seed=0, script=None):
        self.true_us = list(true_us)
        self.noise = noise
        self.rng = np.random.default_rng(seed)
        self.script = script or {}
        self.counts = Counter()
        self.batches = []

    def __call__(self, batch):
        self.batches.append(list(batch))
        return [self._one(index) for index in batch]

    def _one(self, index):
        key = index, self.counts[index]
        self.counts[index] += 1
        return self.script[key] if key in self.script else self.true_us[index] * self.noise(self.rng)


def settle(sampler, **options):
    engine = Race(len(sampler.true_us), **options)
    assert engine.run(sampler)
    return engine
