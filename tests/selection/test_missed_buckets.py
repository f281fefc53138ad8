"""Tuning logged misses from a warm-up's calls."""

import pytest
import torch

import disttune
from disttune import AutoTuner, ConstraintSpec, DynamicTensorSpec, TuningConfig, autotune
from disttune.cache.miss_file import read_misses
from disttune.serving import miss_writer
from disttune.session.missed import TUNED, MissedBuckets
from tests.selection.spaces import LARGE, Searched, time_us
from tests.tuner.scripted import FAST, SLOW, Clock, Scripted, by_rows, entries, pick, restart, rows

CONFIG = by_rows((1, 2))


@pytest.fixture
def cycle(scripted, path, monkeypatch):
    """Serves `production`, and tunes its misses from `warm_up`. Returns why each was left, or None."""
    monkeypatch.setattr(miss_writer, "NEW_MISS_WAIT_S", 0)

    def run(production, warm_up, edit=lambda miss: miss, **settings):
        restart()
        writer = AutoTuner.get().state.log_misses(str(log := path.with_name("misses.jsonl"))).writer
        with autotune(False, path):
            production()
        writer.flush()
        misses, outcomes = list(map(edit, read_misses(log)[0])), {}
        restart()
        AutoTuner.get().state.missed = MissedBuckets(misses, outcomes.update)
        with autotune(cache_path=path, **settings):
            warm_up()
        found = [outcomes.get(place, (None, "not reached")) for place in range(len(misses))]
        return [None if kind == TUNED else reason for kind, reason in found]

    return run


def calls(*sizes, config=CONFIG, op="op", runner=None):
    return lambda: [pick(runner or Scripted(), [rows(size)], config, op) for size in sizes]


def tuned(op="op"):
    return [entry.key.shapes[0][0] for entry in sorted(entries(op), key=lambda entry: entry.tuned_at_us)]


def served_strictly(path, production):
    restart()
    with autotune(False, path, strict=True):
        return production()


def test_the_most_frequent_come_first_and_no_bucket_in_between(cycle, path):
    production = calls(20, 500, 400, 300, 100, 100)
    assert cycle(production, calls(2)) == [None] * 3
    assert tuned() == [512, 128, 32, 1, 2]
    assert served_strictly(path, production) == ["fast"] * 6
    cycle(lambda: None, calls(2, runner=(runner := Scripted())))
    assert "slow" not in runner.launches


def test_the_pick_is_timed_in_its_bucket_and_checked_at_the_size_that_production_had(cycle, path):
    costs = {-1: SLOW, "small": lambda inputs: FAST * len(inputs[0]), "large": 2 * FAST, "wrong at 100": FAST}
    runner = Scripted(costs, lambda inputs, tactic: inputs[0] + (tactic == "wrong at 100" and len(inputs[0]) == 100))
    cycle(production := calls(100, runner=runner), calls(2, runner=runner))
    assert served_strictly(path, production) == ["large"]


def test_a_default_that_refuses_the_larger_size_still_counts_as_the_default(cycle):
    def body(inputs, tactic):
        assert tactic != -1 or len(inputs[0]) < 10
        return inputs[0] + (tactic != -1)

    cycle(calls(128), calls(2, runner=Scripted(body=body)))
    assert {entry.tactic for entry in entries()} == {-1}


def test_sizes_above_tuning_buckets_get_the_ops_own_bucket(cycle, path):
    def within(run):
        def block():
            with autotune(AutoTuner.get().is_tuning_mode, tuning_buckets=(6, 24), strict=is_strict):
                return run()

        return block

    is_strict, production = False, within(calls(100, 100, 100, 300, 10, 20))
    assert cycle(production, within(calls(2))) == [None] * 4
    assert tuned() == [128, 24, 512, 6]
    is_strict = True
    assert served_strictly(path, production) == ["fast"] * 6


def test_several_dynamic_dimensions_are_tuned_in_the_missed_pairs_only(cycle, path):
    up = disttune.next_positive_power_of_2
    specs = DynamicTensorSpec(0, 0, (1,), up), DynamicTensorSpec(0, 1, (1,), up)
    config = TuningConfig(dynamic_tensor_specs=specs, constraint_specs=(ConstraintSpec(1, 0, lambda s: s[0][0] + 1),))
    runner = Scripted(body=lambda inputs, tactic: inputs[0] + inputs[1][1:] * inputs[3])

    def pairs(*sizes):
        return lambda: [pick(runner, [rows(m, n), rows(m + 1, 1), None, 2], config) for m, n in sizes]

    assert cycle(production := pairs((30, 3), (3, 60)), pairs((1, 1))) == [None, None]
    assert sorted(entry.key.shapes[0] for entry in entries()) == [(1, 1), (4, 64), (32, 4)]
    assert served_strictly(path, production) == ["fast"] * 2


def test_what_no_call_can_stand_for_has_a_reason(cycle):
    def production():
        for count, inputs in enumerate([[rows(9).half()], [rows(9, 5)], [torch.ones(9)], [rows(9), rows(1)]]):
            for _ in range(9 - count):
                pick(Scripted(), inputs, CONFIG)
        calls(9, 9, op="other")()
        pick(Scripted(), [rows(9)], CONFIG, causal=True)

    reasons = cycle(production, calls(2))
    assert reasons[0] == "another dtype: called with (float32), not (float16)"
    assert reasons[1] == reasons[2] == "other sizes in dimensions that aren't dynamic: called with 2x4"
    assert "aren't dynamic" in reasons[3]
    assert reasons[4:] == ["not reached", "other flags: called with none, not (causal=True)"]
    assert tuned() == [1, 2]


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda miss: miss._replace(environment=miss.environment._replace(device="cuda: B200")), "another device"),
        (lambda miss: miss._replace(shapes=((2**60, 4),)), "building its inputs or listing its tactics failed"),
        (lambda miss: miss._replace(shapes=()), "aren't dynamic"),
    ],
)
def test_a_miss_that_cant_be_built_here_harms_no_other_bucket(cycle, edit, reason):
    assert reason in cycle(calls(9), calls(2), edit)[0]
    assert tuned() == [1, 2]


def test_a_bucket_whose_pick_production_refuses_isnt_called_covered(cycle, path):
    class Picky(Scripted):
        def is_valid(self, tactic, shapes):
            return shapes[0][0] != 10

    with autotune(cache_path=path):
        calls(16, runner=Picky())()
    (reason,) = cycle(calls(10, runner=Picky()), calls(2, runner=Picky()))
    assert reason == "it keeps the pick that these calls couldn't use: is_valid refused the bucket's pick, 'fast'"


def test_a_budget_is_kept_for_a_more_frequent_miss_of_an_op_that_is_called_later(cycle):
    started = Clock.now_ns
    with autotune():
        calls(1, config=by_rows((1,)))()
    bucket_s = (Clock.now_ns - started) / 1e9

    def production():
        calls(*[8] * 5, 16, 32, 64, 128, 256, 512, op="early")()
        calls(*[64] * 9, op="late")()

    reasons = cycle(production, lambda: (calls(2, op="early")(), calls(2, op="late")()), budget_s=3.5 * bucket_s)
    assert reasons[:2] == [None, None] and reasons[-1] == "the budget ran out"
    assert [entry.complete for entry in entries("late") if entry.key.shapes == ((64, 4),)] == [True]
    assert tuned("early")[0] == 8


def test_a_guided_search_leaves_time_for_the_less_frequent_misses(cycle):
    runner = Searched([-1, LARGE], cost=lambda point, size: 100 * time_us(point))
    assert cycle(calls(8, 8, 8, 16, 16, 32, runner=runner), calls(2, runner=runner), budget_s=6) == [None] * 3
    assert all(entry.evidence.tried > 10 for entry in entries() if entry.key.shapes[0][0] > 2)
