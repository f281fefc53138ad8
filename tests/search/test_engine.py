"""Stopping, amending and resuming a `Race`."""

import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from disttune.search import Race
from tests.search.samplers import Sampler, jitter, settle


def test_a_stop_waits_until_everyone_has_a_sample_and_the_race_resumes_as_if_unbroken():
    true_us = [103, 100, 150, 101]
    broken, unbroken = Sampler(true_us, jitter(0.03)), Sampler(true_us, jitter(0.03))
    engine = Race(4)
    assert not engine.run(broken, lambda: True)
    assert broken.counts == dict.fromkeys(range(4), 1)
    assert len(engine.ranking()) == 4
    assert engine.run(broken)
    settle(unbroken)
    assert broken.batches == unbroken.batches


def test_a_settled_race_takes_no_more_samples():
    engine = settle(Sampler([100, 101], jitter(0.03)))
    idle = Sampler([100, 101])
    assert engine.run(idle, lambda: True)
    assert not idle.batches


def test_rounds_are_shuffled_without_global_random_state():
    python_state, numpy_state = random.getstate(), np.random.get_state()
    sampler = Sampler([100] * 30)
    settle(sampler)
    assert sampler.batches[0] != sorted(sampler.batches[0])
    assert random.getstate() == python_state
    np.testing.assert_equal(np.random.get_state(), numpy_state)


def test_disqualifying_the_winner_brings_back_those_it_beat():
    sampler = Sampler([1, 110, 100], script={(2, 0): 250.0})
    engine = settle(sampler)
    assert engine.ranking() == [0, 1, 2]
    cause, taken = RuntimeError("wrong output"), sampler.counts[0]
    engine.disqualify(0, cause)
    assert engine.run(sampler)
    assert engine.ranking() == [2, 1]
    assert engine.failures == {0: cause}
    assert sampler.counts[0] == taken
    assert engine.measurement(2).num_samples == sampler.counts[2]
    assert engine.clearly_faster(1, 0)
    assert not engine.clearly_faster(0, 1)


def test_late_challengers_join_and_are_sampled_before_any_stop():
    sampler = Sampler([100, 200, 50, 900])
    engine = Race(2)
    engine.run(sampler)
    assert engine.add(2) == range(2, 4)
    assert engine.ranking() == [0, 1]
    assert not engine.clearly_faster(0, 2)
    assert not engine.run(sampler, lambda: True)
    assert sorted(sampler.batches[-1]) == [2, 3]
    assert engine.run(sampler)
    assert engine.ranking() == [2, 0, 1, 3]


def test_one_sample_that_is_barely_ahead_does_not_displace_a_measured_winner():
    sampler = Sampler([100, 200, 99], jitter(0.02), script={(2, 0): 97.0})
    engine = Race(2)
    engine.run(sampler)
    engine.add(1)
    engine.run(sampler, lambda: True)
    assert engine.ranking() == [0, 2, 1]


def test_a_failure_in_a_later_round_is_a_failure():
    cause = RuntimeError("late")
    engine = settle(Sampler([10, 100], script={(0, 3): cause}))
    assert engine.failures == {0: cause}
    assert engine.ranking() == [1]


def test_the_winner_is_confirmed_after_a_long_run_of_failing_leaders():
    true_us = [10.0**power for power in range(20)]
    engine = settle(Sampler(true_us, script={(index, 1): OSError() for index in range(19)}))
    assert engine.ranking() == [19]
    assert engine.measurement(19).num_samples >= 5


def test_all_may_fail():
    engine = Race(3, default=0)
    assert engine.run(lambda batch: [KeyError(index) for index in batch])
    assert engine.ranking() == []
    assert set(engine.failures) == {0, 1, 2}
    with pytest.raises(ValueError, match="no samples"):
        engine.measurement(0)


def test_an_empty_race_can_be_filled_later():
    engine, sampler = Race(0), Sampler([5])
    assert engine.run(sampler)
    assert engine.ranking() == []
    engine.add(1)
    assert engine.run(sampler)
    assert engine.ranking() == [0]


@pytest.mark.filterwarnings("error")
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.floats(0, 1e300) | st.just(math.nan), min_size=1, max_size=5), min_size=1, max_size=6))
def test_any_latencies_give_a_complete_and_finite_result(cycles):
    script = {(index, n): cycle[n % len(cycle)] for index, cycle in enumerate(cycles) for n in range(200)}
    engine = settle(Sampler([0] * len(cycles), script=script), top_k=2, default=0)
    assert sorted([*engine.ranking(), *engine.failures]) == list(range(len(cycles)))
    for index in engine.ranking():
        result = engine.measurement(index)
        samples = [script[index, n] for n in range(result.num_samples)]
        assert result.median_us == pytest.approx(np.median(samples))
        assert result.mean_us == pytest.approx(np.mean(samples))
        assert 0 <= result.error_margin_us < math.inf
