"""The public `race`, its results and its budget."""

import dataclasses
import math

import pytest

from disttune.search import front, race
from tests.search.samplers import Sampler, jitter


def test_candidates_may_be_unhashable_and_equal():
    candidates = [{"us": 30}, {"us": 10}, {"us": 10}]
    result = race(candidates, lambda batch: [config["us"] for config in batch])
    assert result.best.config is candidates[1]
    assert result.best is result.successes[0]
    assert [entry.median_us for entry in result.successes] == [10, 10, 30]


def test_failures_are_data_in_the_given_order():
    outcomes = {"a": OSError("one\ntwo"), "b": 0.0, "c": math.nan, "d": math.inf, "e": -1.0, "f": 2.0}
    result = race(outcomes, lambda batch: [outcomes[name] for name in batch])
    assert (result.best.config, result.best.median_us, result.best.error_margin_us) == ("b", 0, 0)
    assert result.failures[0] == ("a", OSError, "one\ntwo")
    assert [failure[:2] for failure in result.failures[1:]] == [(name, ValueError) for name in "cde"]
    assert str(result) == result.summary()
    assert str(result).startswith("2 succeeded, 4 failed\n* b: 0.00")
    assert "! a: OSError: one\n! c" in str(result)


def test_a_long_summary_is_cut_short():
    assert str(race(range(50), Sampler(range(1, 51)))).endswith("... and 45 more succeeded")


def test_results_are_frozen():
    result = race([0], Sampler([1]))
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.best.median_us = 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.failures = ()


def test_the_margin_usually_covers_the_true_latency():
    bests = [race(range(4), Sampler([100, 150, 170, 200], jitter(0.03), seed=seed)).best for seed in range(40)]
    assert sum(abs(best.median_us - 100) <= best.error_margin_us < 10 for best in bests) >= 33


def test_an_empty_space_is_refused():
    with pytest.raises(ValueError, match="Search space is empty"):
        race([], Sampler([]))


@pytest.mark.parametrize("budget_s", [None, 0])
def test_when_all_fail_the_first_cause_is_given(budget_s):
    with pytest.raises(ValueError, match=r"No valid config found.*OSError: broken a") as caught:
        race("abc", lambda batch: [OSError(f"broken {name}") for name in batch], budget_s=budget_s)
    assert isinstance(caught.value.__cause__, OSError)


@pytest.mark.parametrize(
    ("name", "value"),
    [("top_k", value) for value in (0, 1.5, True, None)] + [("budget_s", value) for value in (-1, math.nan, "2", True)],
)
def test_bad_options_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        race([0], Sampler([1]), **{name: value})


@pytest.mark.parametrize(
    ("reply", "kind", "message"),
    [([1.0], ValueError, "1 results for a batch of 2"), (None, TypeError, "a list"), ([1.0, "2"], TypeError, "'2'")],
)
def test_a_malformed_reply_is_explained(reply, kind, message):
    with pytest.raises(kind, match=message):
        race("ab", lambda batch: reply)


def test_a_sampler_may_consume_its_batch():
    assert race([7, 3], lambda batch: [batch.pop(0) for _ in range(len(batch))]).best.config == 3


class ClockedSampler(Sampler):
    """Advances a fake clock by `seconds(index, n)` for each candidate's nth sample."""

    def __init__(self, monkeypatch, seconds, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seconds = seconds
        self.now = 0.0
        monkeypatch.setattr(front, "monotonic", lambda: self.now)

    def _one(self, index):
        self.now += self.seconds(index, self.counts[index])
        return super()._one(index)


def test_a_budget_cuts_slow_compilations_short(monkeypatch):
    sampler = ClockedSampler(monkeypatch, lambda index, n: 0.001 if n else 0.3, range(100, 300))
    result = race(range(200), sampler, budget_s=2)
    assert 2 <= sampler.now <= 2.3
    assert result.best.config == min(sampler.counts)
    assert result.untried == tuple(index for index in range(200) if index not in sampler.counts)
    assert str(result).startswith("7 succeeded, 0 failed, 193 not tried")


def test_a_budget_holds_when_the_first_compilations_were_cached(monkeypatch):
    sampler = ClockedSampler(monkeypatch, lambda index, n: 0.3 if len(sampler.counts) > 70 else 0, range(100, 300))
    race(range(200), sampler, budget_s=2)
    assert 2 <= sampler.now <= 2.3


def test_a_budget_cuts_a_later_round_short(monkeypatch):
    sampler = ClockedSampler(monkeypatch, lambda index, n: 0.1, [100] * 50)
    result = race(range(50), sampler, budget_s=6)
    assert 6 <= sampler.now <= 6.11
    assert len(result.successes) == 50


def test_a_spent_budget_still_finds_one_success(monkeypatch):
    script = {(index, 0): OSError() for index in range(20) if index != 13}
    sampler = ClockedSampler(monkeypatch, lambda index, n: 1, [100] * 20, script=script)
    result = race(range(20), sampler, budget_s=0)
    assert (result.best.config, result.best.num_samples) == (13, 1)
    assert math.isfinite(result.best.error_margin_us)
    assert sampler.batches[-1] == [13]


@pytest.mark.parametrize("budget_s", [100, math.inf])
def test_an_ample_budget_changes_nothing(monkeypatch, budget_s):
    true_us = range(100, 500, 10)
    sampler = ClockedSampler(monkeypatch, lambda index, n: 0.001, true_us, jitter(0.03))
    assert race(range(40), sampler, budget_s=budget_s) == race(range(40), Sampler(true_us, jitter(0.03)))
