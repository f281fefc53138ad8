import numpy as np
import pytest

from disttune import Space, explore
from tests.search.test_proposers import CUBE, bowl, distinct


def sample_bowl(batch):
    return list(map(bowl, batch))


def tried(result):
    return len(result.successes) + len(result.failures)


@pytest.mark.parametrize("seed", range(3))
def test_the_race_finds_the_best_through_noise_and_delays(seed):
    rng, seen = np.random.default_rng(seed), []

    def sample(batch):
        seen.extend(batch)
        return [bowl(point) * rng.lognormal(0, 0.02) * (3 if rng.random() < 0.03 else 1) for point in batch]

    result = explore(CUBE, sample, max_trials=130, seed=seed)
    assert result.best.config == dict.fromkeys("abcd", 5)
    assert result.best.num_samples >= 5
    assert (seen[0], distinct(seen), tried(result), result.untried) == (CUBE.default, 130, 130, ())


def test_with_no_limit_a_small_space_is_raced_whole_and_a_large_one_isnt():
    assert tried(explore(Space({"a": range(20), "b": range(10)}), lambda batch: [1.0] * len(batch))) == 200
    result = explore(CUBE, sample_bowl)
    assert result.best.median_us == 100
    assert 200 < tried(result) < 400


def test_sample_may_change_the_points_that_it_gets():
    result = explore(Space({"a": (3, 1, 2)}), lambda batch: [point.pop("a") for point in batch], top_k=3)
    assert [measurement.config for measurement in result.successes] == [{"a": 1}, {"a": 2}, {"a": 3}]


def test_failures_are_reported():
    space = Space({"a": (1, 2)})
    result = explore(space, lambda batch: [MemoryError("large") if point["a"] > 1 else 1.0 for point in batch])
    assert result.failures == (({"a": 2}, MemoryError, "large"),)
    with pytest.raises(ValueError, match="all 2 failed"):
        explore(space, lambda batch: [MemoryError()] * len(batch))


@pytest.mark.parametrize("budget_s", [0, 3, 30])
def test_a_budget_is_kept_once_something_has_succeeded(budget_s, monkeypatch):
    now, compiled = 0.0, set()

    def sample(batch):
        nonlocal now
        for point in batch:
            now += 0.001 if repr(point) in compiled else 0.3
            compiled.add(repr(point))
        return [MemoryError() if point == CUBE.default else bowl(point) for point in batch]

    monkeypatch.setattr("disttune.search.front.monotonic", lambda: now)
    explore(CUBE, sample, budget_s=budget_s)
    assert now == pytest.approx(budget_s or 0.6, rel=0.1)


@pytest.mark.parametrize(
    ("space", "options", "kind", "message"),
    [
        ({"a": (1, 2)}, {}, TypeError, r"pass disttune.Space\(the dict\)"),
        (7, {}, TypeError, "must be a disttune.Space or a list"),
        ([], {}, ValueError, "empty"),
        (CUBE, {"max_trials": 0}, ValueError, "max_trials must be an int of at least 1"),
        (CUBE, {"max_trials": 2.5}, ValueError, "max_trials"),
        (CUBE, {"seed": None}, ValueError, "seed"),
        (CUBE, {"top_k": 0}, ValueError, "top_k"),
        (CUBE, {"budget_s": -1}, ValueError, "budget_s"),
    ],
)
def test_bad_arguments_are_named(space, options, kind, message):
    with pytest.raises(kind, match=message):
        explore(space, sample_bowl, **options)
