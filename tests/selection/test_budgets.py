"""A budget is shared among the buckets and kept, and a rerun goes on."""

import pytest

from disttune import Space, autotune
from disttune.search.space import listed
from tests.selection.spaces import LARGE, PARAMETERS, Searched, best, time_us
from tests.tuner.scripted import Clock, by_rows, entries, failures, pick, restart, rows, stats, stored, warnings_in

pytestmark = pytest.mark.usefixtures("scripted")

CONFIG = by_rows((1, 2, 4))


def run(runner, budget_s, path=None, config=CONFIG, **settings):
    """Returns the seconds that it took."""
    restart()
    started_ns = Clock.now_ns
    with autotune(cache_path=path, budget_s=budget_s, **settings):
        pick(runner, config=config)
    return (Clock.now_ns - started_ns) / 1e9


def with_fallback(tactics):
    return [-1, *tactics] if isinstance(tactics, list) else [-1, tactics]


@pytest.mark.parametrize("tactics", [LARGE, listed(LARGE, 1000)], ids=["space", "list"])
@pytest.mark.parametrize(("compile_s", "slowness"), [(0.3, 1), (0, 100), (0.1, 30)])
def test_every_bucket_gets_a_usable_pick_and_the_budget_is_kept_to_a_tenth(tactics, compile_s, slowness):
    runner = Searched(with_fallback(tactics), compile_s=compile_s, cost=lambda p, size: slowness * time_us(p, size))
    runner.forward = lambda inputs, *, tactic=-1: Searched.forward(
        runner, inputs, tactic={"BM": 128, "BN": 1, "stages": 1} if tactic == -1 else tactic
    )
    assert 8 < run(runner, 10) < 11
    assert len(entries()) == 3 and not any(entry.complete for entry in entries())
    assert all(entry.evidence.verified and entry.evidence.gain > 1.5 for entry in entries())


@pytest.mark.parametrize("budgets", [[3] * 12, [3, None]])
def test_reruns_finish_a_list_and_compile_little_twice(path, budgets):
    runners, times_us = [], []
    for budget_s in budgets:
        runners.append(Searched([-1, *listed(LARGE, 1000)[::-4]], compile_s=0.1))
        run(runners[-1], budget_s, path)
        times_us.append([entry.evidence.time_us for entry in entries()])
        if all(entry.complete for entry in entries()):
            break
    assert all(entry.complete and not entry.evidence.trials.rows for entry in entries()) and len(runners) > 1
    assert len(set().union(*(runner.tried for runner in runners))) == 92
    assert sum(len(runner.tried) for runner in runners) < 92 + 20 * len(runners)
    assert all(list(own) == sorted(own, reverse=True) for own in zip(*times_us, strict=True))
    assert times_us[-1] == [pytest.approx(min(time_us(p, size) for p in runners[0].listed[1:])) for size in (1, 2, 4)]


def test_a_rerun_skips_what_a_long_list_had_no_room_to_store(path):
    runners = [Searched(list(range(1500)), cost=lambda tactic, size: 3000 - tactic) for _ in range(2)]
    run(runners[0], 7, path, None), run(runners[1], None, path, None)
    assert len(runners[0].tried) > 600 and len(runners[0].tried.keys() & runners[1].tried.keys()) <= 13
    assert len(runners[0].tried | runners[1].tried) == 1500 and entries()[0].complete and entries()[0].tactic > 1480


def test_reruns_go_on_through_a_space_within_one_limit(path):
    runners = []
    while not runners or not all(entry.complete for entry in entries()):
        runners.append(Searched(with_fallback(LARGE), compile_s=0.1))
        run(runners[-1], 4, path, max_trials=100)
        assert len(runners) < 10
    assert len(runners) > 2 and len(set().union(*(runner.tried for runner in runners))) == 99
    assert [pick(runners[0], [rows(size)], CONFIG) for size in (1, 2, 4)] == [best(1), best(2), best(4)]


def test_each_run_gets_further_even_if_one_compilation_outlasts_the_budget(path):
    for _ in range(4):
        run(Searched([-1, *listed(LARGE, 1000)[-3:]], compile_s=2), 1, path, None)
    assert entries()[0].evidence.tried == 4


def test_retune_starts_over(path):
    run(first := Searched(list(range(100)), compile_s=0.1, cost=lambda *_: 300), 2, path, None)
    run(again := Searched(list(range(100)), compile_s=0.1, cost=lambda *_: 300), 2, path, None, retune=True)
    assert first.tried == again.tried


def test_a_higher_limit_goes_on_over_runs_that_the_budget_cuts_short(path):
    run(Searched(with_fallback(LARGE)), None, path, max_trials=20)
    totals = [20]
    for _ in range(2):
        run(Searched(with_fallback(LARGE), compile_s=0.1), 3, path, max_trials=200)
        totals.append(min(entry["evidence"]["trials"]["total"] for entry in stored(path)))
    assert totals[0] < totals[1] < totals[2] and not any(entry["complete"] for entry in stored(path))


def test_reruns_get_past_candidates_that_all_fail(path, caplog):
    def body(inputs, tactic):
        if tactic < 25:
            raise RuntimeError("out of resources")
        return inputs[0] + 1

    def runner():
        return Searched(list(range(30)), body, compile_s=0.1, cost=lambda tactic, size: 3000 - 90 * tactic)

    run(runner(), 1, path)
    assert "'op' is left untuned, because the budget ran out" in warnings_in(caplog) and stats().tuned == 0
    restart()
    with autotune(False, path, strict=True), pytest.raises(RuntimeError, match="before any candidate had worked"):
        pick(runner(), config=CONFIG)
    for _ in range(6):
        run(runner(), 1, path)
    assert [entry.tactic for entry in entries()] == [29] * 3


def test_a_search_of_a_huge_space_leaves_time_for_later_ops(path):
    huge = Space(PARAMETERS | {"other": range(10_000)})
    for _ in range(3):
        restart()
        started_ns, runners = Clock.now_ns, {op: Searched([-1, huge], compile_s=0.1) for op in "abc"}
        with autotune(cache_path=path, budget_s=6):
            for op, runner in runners.items():
                pick(runner, config=CONFIG, op=op)
        assert 5.4 < (Clock.now_ns - started_ns) / 1e9 < 6.6
    assert all(len(runner.tried) > 12 for runner in runners.values())
    assert [len(entries(op)) for op in runners] == [3] * 3


def test_buckets_that_a_run_didnt_reach_come_first_in_the_next(path):
    def slowly_listed(size):
        Clock.spend(1e5)
        return [-1, LARGE]

    for _ in range(6):
        run(Searched(slowly_listed, compile_s=0.1), 2, path, by_rows(tuple(2**n for n in range(8))))
    assert len(entries()) == 8


def test_a_rerun_keeps_the_earlier_pick_if_all_its_finalists_fail_their_last_check(path):
    def body(inputs, tactic):
        is_wrong = tactic >= 12 and len(inputs[0]) == 3
        Clock.spend(1e5 * is_wrong)
        return inputs[0] + 1 + is_wrong

    for _ in range(2):
        runner = Searched([-1, *range(60)], body, 0.1, lambda tactic, size: 300 if tactic >= 12 else 600 + tactic)
        run(runner, 1.2, path, by_rows((4,)))
        assert [entry.tactic for entry in entries()] == [0]
    assert failures()
