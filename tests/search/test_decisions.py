"""Who wins, and at what cost, under each kind of noise."""

import itertools

import numpy as np
import pytest

from disttune.search.engine import MAX_ROUNDS
from tests.search.samplers import Sampler, bimodal, jitter, settle

SPACES = {"pair": [100, 104], "small": [100, 110, 500], "large": [100, *np.linspace(104, 900, 120)]}


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("lucky_us", [0.0, 20.0, 90.0])
def test_the_best_survives_a_slow_sample_and_a_lucky_rival(space, lucky_us):
    true_us = SPACES[space]
    for slow_at, lucky_at, slow_us in itertools.product(range(3), range(3), [115.0, 300.0]):
        script = {(0, slow_at): slow_us, (len(true_us) - 1, lucky_at): lucky_us}
        assert settle(Sampler(true_us, jitter(0.005), script=script)).ranking()[0] == 0, script


@pytest.mark.parametrize("space", SPACES)
def test_the_best_survives_a_tripled_first_sample_when_nothing_else_is_noisy(space):
    assert settle(Sampler(SPACES[space], script={(0, 0): 300.0})).ranking()[0] == 0


@pytest.mark.parametrize("true_us", [[120, 100], [120, 100, *np.linspace(125, 400, 20)]], ids=["pair", "many"])
@pytest.mark.parametrize("noise", [bimodal(0.15, 3), bimodal(0.35, 1.8), jitter(0.15)], ids=["rare", "common", "wide"])
def test_a_fifth_better_wins_on_a_noisy_host(true_us, noise):
    for seed in range(20):
        engine = settle(Sampler(true_us, noise, seed=seed), default=0)
        assert engine.ranking()[0] == 1
        assert engine.clearly_faster(1, 0)


@pytest.mark.parametrize(("cycle", "winner"), [([50, 130, 130], 1), ([290, 80, 80], 0)])
def test_the_median_decides_not_the_minimum_or_the_mean(cycle, winner):
    script = {(0, n): cycle[n % 3] for n in range(300)}
    assert settle(Sampler([0, 100], script=script)).ranking()[0] == winner


def test_samples_go_to_the_leaders():
    sampler = Sampler([100, 101, *np.linspace(130, 280, 40), *np.linspace(400, 900, 40)], jitter(0.02))
    settle(sampler)
    assert sampler.counts[0] >= 5
    assert sampler.counts[1] >= 3
    assert {sampler.counts[index] for index in range(10, 42)} == {2}
    assert {sampler.counts[index] for index in range(42, 82)} == {1}
    assert len(sampler.batches) <= 7


def test_more_noise_gets_more_samples():
    quiet, noisy = Sampler([100, 105], jitter(0.005)), Sampler([100, 105], jitter(0.1))
    settle(quiet)
    settle(noisy)
    assert noisy.counts.total() > 3 * quiet.counts.total()


def test_a_single_candidate_gets_a_few_samples_however_noisy():
    sampler = Sampler([100], bimodal(0.5, 3))
    settle(sampler)
    assert 3 <= sampler.counts[0] <= 5


def test_the_top_k_come_out_in_order():
    true_us = [1000, 100, 5000, 1060, 400, 1120, 9000]
    for seed in range(10):
        sampler = Sampler(true_us, jitter(0.02), seed=seed)
        assert settle(sampler, top_k=4).ranking()[:4] == [1, 4, 0, 3]
        assert min(sampler.counts[index] for index in (1, 4, 0, 3)) >= 5


def test_a_plateau_settles_in_few_rounds():
    sampler = Sampler([100] * 500, jitter(0.003))
    settle(sampler)
    assert len(sampler.batches) <= 7


def test_rounds_are_bounded_when_every_round_is_slower_than_the_last():
    sampler = Sampler([100] * 30, lambda rng: 1.5 ** len(sampler.batches))
    settle(sampler)
    assert len(sampler.batches) <= MAX_ROUNDS


def test_a_wide_gap_is_clear_after_one_sample():
    sampler = Sampler([100, 2000], jitter(0.03))
    engine = settle(sampler)
    assert sampler.counts[1] == 1
    assert engine.clearly_faster(0, 1)
    assert not engine.clearly_faster(1, 0)
    assert not engine.clearly_faster(0, 0)


@pytest.mark.parametrize(("other_us", "clear"), [(100, False), (101, False), (103, True)])
def test_a_tiny_gap_is_not_clear_even_without_noise(other_us, clear):
    assert settle(Sampler([100, other_us])).clearly_faster(0, 1) is clear


@pytest.mark.parametrize("default", [None, 0])
@pytest.mark.parametrize("noise", [jitter(0.03), jitter(0.6), bimodal(0.25, 2)], ids=["jitter", "wild", "bimodal"])
def test_the_luckiest_of_equals_is_rarely_clearly_faster(noise, default):
    engines = [settle(Sampler([100] * 20, noise, seed=seed), default=default) for seed in range(30)]
    assert sum(engine.clearly_faster(engine.ranking()[0], 0) for engine in engines) <= 3


def test_naming_the_default_proves_a_modest_gain_over_it():
    def proofs(**options):
        samplers = [Sampler([107, 100, *range(150, 200, 2)], jitter(0.03), seed=seed) for seed in range(20)]
        return sum(settle(sampler, **options).clearly_faster(1, 0) for sampler in samplers)

    assert proofs(default=0) >= 19 > proofs()


def test_a_large_gain_is_proved_on_a_very_noisy_machine():
    engines = [settle(Sampler([230, 100, 155], jitter(0.6), seed=seed), default=0) for seed in range(20)]
    assert sum(engine.clearly_faster(1, 0) for engine in engines) >= 18


def test_a_default_whose_first_samples_read_high_keeps_its_place():
    script = {(0, turn): 115.0 for turn in range(3)}
    engine = settle(Sampler([100, 104, *range(150, 200, 2)], jitter(0.005), script=script), default=0)
    assert engine.ranking()[0] == 0
