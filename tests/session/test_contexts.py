"""`autotune` and its options."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from disttune import AutoTuner, TuningConfig, autotune
from tests.tuner.scripted import (
    FAST,
    SLOW,
    Scripted,
    by_rows,
    entries,
    pick,
    restart,
    rows,
    run_python,
    stats,
    stored,
    tune,
    warnings_in,
)

pytestmark = pytest.mark.usefixtures("scripted")


def on_a_thread(function):
    """A daemon, so that a deadlock fails the test and doesn't hang the run."""
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), daemon=True)
    thread.start()
    thread.join(20)
    (result,) = results
    return result


def test_the_file_is_saved_on_the_way_and_the_entries_stay_in_memory(path):
    with autotune(cache=path):
        pick(Scripted())
        assert len(stored(path)) == 1
        pick(Scripted(), op="second")
    assert len(stored(path)) == 2 and list(path.parent.iterdir()) == [path]
    assert pick(Scripted()) == "fast"


def test_an_exception_leaves_the_finished_entries_saved(path):
    with pytest.raises(ZeroDivisionError), autotune(cache_path=path):
        pick(Scripted(), config=by_rows())
        raise ZeroDivisionError
    assert len(stored(path)) == 4 and not AutoTuner.get().is_tuning_mode


def test_loading_runs_and_writes_nothing(path):
    tune(Scripted(), path=path)
    before, runner = path.stat(), Scripted()
    restart()
    with autotune(False, str(path)):
        assert not AutoTuner.get().is_tuning_mode
        assert [pick(runner), pick(runner, op="new")] == ["fast", -1]
    assert pick(runner) == "fast" and not runner.launches and not runner.listings
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_loading_a_missing_file_is_said_and_makes_none(path, caplog):
    with autotune(False, path):
        assert "no such cache file" in warnings_in(caplog)[0]
    assert not path.exists()


def test_a_loaded_pick_is_checked_once_and_not_timed_while_tuning(path):
    tune(Scripted(), config=by_rows(), path=path)
    restart()
    runner = Scripted()
    with autotune(cache_path=path):
        assert {pick(runner, [rows(size)], by_rows()) for size in (1, 4, 4, 8)} == {"fast"}
    launches = list(runner.launches)
    assert set(launches) == {"fast", -1} and stats().samples == 0
    assert tune(runner, config=by_rows(), path=path) == "fast" and runner.launches == launches


def test_a_loaded_pick_that_now_raises_is_replaced(path):
    tune(Scripted(), path=path)
    restart()
    assert tune(Scripted(body=lambda inputs, tactic: 1 / (tactic != "fast")), path=path) == -1
    assert [entry["tactic"] for entry in stored(path)] == [-1]


def test_the_inner_context_rules():
    tuner, runner = AutoTuner.get(), Scripted()
    with autotune():
        with autotune(False):
            assert not tuner.is_tuning_mode and pick(runner) == -1
            with autotune():
                assert pick(runner, op="innermost") == "fast"
        assert tuner.is_tuning_mode and pick(runner) == "fast"
    assert not tuner.is_tuning_mode


def test_nested_contexts_each_save_to_their_file(path):
    inner = path.with_name("inner.json")
    with autotune(cache_path=path):
        tune(Scripted(), op="inner", path=inner)
        pick(Scripted(), op="outer")
    assert [entry["op"] for entry in stored(inner)] == ["inner"]
    assert "outer" in [entry["op"] for entry in stored(path)]


def test_a_fresh_tuner_follows_the_context_but_keeps_its_own_entries():
    fresh, arguments = AutoTuner(), ("op", [Scripted()], TuningConfig(), [rows(4)])
    assert AutoTuner.get() is AutoTuner.get() is not fresh
    with autotune():
        assert fresh.is_tuning_mode and fresh.choose_one(*arguments)[1] == "fast"
    assert not fresh.is_tuning_mode
    assert [tuner.choose_one(*arguments)[1] for tuner in (AutoTuner.get(), fresh)] == [-1, "fast"]


def test_threads_share_the_context_and_each_bucket_is_tuned_once():
    runner, config, together = Scripted(), by_rows(), threading.Barrier(4, timeout=20)

    def work(size):
        together.wait()
        return {pick(runner, [rows(size)], config) for _ in range(200)}

    with autotune(), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, (1, 2, 4, 8), timeout=60)) == [{"fast"}] * 4
    assert (stats().tuned, stats().hits, stats().misses) == (4, 800, 0)


def in_backward(function):
    x, results = rows(1, requires_grad=True), []
    x.register_hook(lambda grad: results.append(function()))
    with torch.enable_grad():
        x.sum().backward()
    return results[0]


def test_an_op_in_a_backward_pass_on_another_thread_is_tuned():
    with autotune():
        assert on_a_thread(lambda: in_backward(lambda: pick(Scripted()))) == "fast"


@pytest.mark.parametrize("get_tuner", [AutoTuner.get, AutoTuner])
def test_a_tactic_whose_backward_pass_calls_an_op_does_not_deadlock(get_tuner):
    tuner = get_tuner()

    def choose(op, runner):
        return tuner.choose_one(op, [runner], TuningConfig(), [rows(4)])[1]

    outer = Scripted(body=lambda inputs, tactic: on_a_thread(lambda: in_backward(lambda: choose("inner", Scripted()))))
    with autotune():
        assert choose("op", outer) == "fast"


def test_a_tactic_that_waits_for_an_op_on_its_own_thread_does_not_deadlock(monkeypatch, caplog):
    monkeypatch.setattr("disttune.tuner.chooser.THREAD_PATIENCE_S", 0.05)
    with autotune():
        assert pick(Scripted(body=lambda inputs, tactic: on_a_thread(lambda: pick(Scripted(), op="inner")))) == "fast"
        assert pick(Scripted(), op="inner") == "fast"
    assert sum("another thread" in warning for warning in warnings_in(caplog)) == 1


def test_a_budget_of_zero_launches_nothing_and_says_so(caplog):
    runner = Scripted()
    with autotune(budget_s=0):
        assert pick(runner, config=by_rows()) == -1
    assert not runner.launches and stats().untuned == 4
    assert ["budget" in warning for warning in warnings_in(caplog)] == [True]


def test_the_budget_is_for_the_whole_context_and_a_later_run_finishes(path):
    costs = {tactic: 100_000 - 4000 * tactic for tactic in range(20)}
    with autotune(cache_path=path, budget_s=1):
        first, second = pick(Scripted(costs)), pick(Scripted(costs), op="second")
    assert 0 <= first < 19 and second == -1
    assert [entry["complete"] for entry in stored(path)] == [False]
    restart()
    with autotune(False, path):
        assert pick(Scripted(costs)) == first
    assert [tune(Scripted(costs), op=op, path=path) for op in ("op", "second")] == [19, 19]
    assert [entry["complete"] for entry in stored(path)] == [True, True]


def test_an_inner_context_spends_the_outer_budget():
    with autotune(budget_s=0), autotune(budget_s=100):
        assert pick(Scripted()) == -1


def test_skipped_ops_are_not_tuned(caplog):
    runner = Scripted()
    with autotune(skip_ops=["op"], strict=True):
        assert [pick(runner), pick(Scripted(), op="other")] == [-1, "fast"]
    assert not runner.launches and not warnings_in(caplog)


def test_retune_measures_again_once_and_replaces_the_entry(path):
    tune(Scripted({"a": FAST, "b": SLOW}), path=path)
    restart()
    runner = Scripted({"a": SLOW, "b": FAST})
    assert tune(runner, path=path) == "a"
    with autotune(cache_path=path, retune=True):
        assert [pick(runner), pick(runner)] == ["b", "b"]
    assert stats().tuned == 1 and [entry["tactic"] for entry in stored(path)] == ["b"]


def test_tuning_buckets_replace_the_ops_own_also_in_a_process_that_only_names_the_file(path):
    runner = Scripted({"three": lambda inputs: FAST if len(inputs[0]) == 3 else 2 * SLOW, "twelve": SLOW})
    with autotune(cache_path=path, tuning_buckets=[12, 3]):
        pick(runner, [rows(5)], by_rows())
    assert sorted(entry.key.shapes[0][0] for entry in entries()) == [3, 12]
    expected = ["three", "three", "twelve", "twelve"]
    assert [pick(runner, [rows(n)], by_rows()) for n in (1, 3, 4, 12)] == expected
    source = "print([pick(Scripted(), [rows(n)], by_rows()) for n in (1, 3, 4, 12)])"
    child = run_python(source, DISTTUNE_CACHE=str(path))
    assert child.stdout.strip() == str(expected), child.stderr


def test_a_size_gets_the_nearest_bucket_that_has_been_tuned():
    runner = Scripted({"twelve": lambda inputs: FAST if len(inputs[0]) == 12 else 2 * SLOW, "other": SLOW})
    tune(runner, config=by_rows())
    assert pick(runner, [rows(5)], by_rows()) == "other"
    with autotune(tuning_buckets=[4, 12]):
        pick(runner, config=by_rows())
    assert [pick(runner, [rows(n)], by_rows()) for n in (2, 5, 8, 9, 13)] == [*["other"] * 3, "twelve", -1]


def test_strict_raises_on_every_miss_and_only_inside_its_context():
    runner, config = Scripted(), TuningConfig()
    tune(runner)
    with autotune(False, strict=True):
        assert pick(runner) == "fast"
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"'op' at \(\(5, 4\),\)"):
                pick(runner, [rows(5)], config)
    assert pick(runner, [rows(5)], config) == -1


def test_a_cache_variable_that_names_no_file_is_said_and_survived(path, monkeypatch, caplog):
    monkeypatch.setenv("DISTTUNE_CACHE", str(path))
    assert pick(Scripted()) == -1
    assert str(path) in warnings_in(caplog)[0]


@pytest.mark.parametrize("strategy", ["independent", "broadcast", "merge", "parallel"])
def test_every_strategy_works_in_a_group_of_one(strategy):
    with autotune(strategy=strategy):
        assert pick(Scripted()) == "fast"
        pick(Scripted(), config=TuningConfig(distributed_tuning_strategy="merge"), op="own")
    assert [entries(op)[0].strategy for op in ("op", "own")] == [strategy, "merge"]


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"tune_mode": "cache.json"}, TypeError, "cache_path"),
        ({"cache_path": 3}, TypeError, "cache_path"),
        ({"cache_path": "a", "cache": "b"}, TypeError, "not both"),
        ({"strategy": "fastest"}, ValueError, "strategy"),
        ({"budget_s": -1}, ValueError, "budget_s"),
        ({"budget_s": float("nan")}, ValueError, "budget_s"),
        ({"skip_ops": [1]}, TypeError, "skip_ops"),
        ({"tuning_buckets": []}, ValueError, "tuning_buckets"),
        ({"tuning_buckets": [1.5]}, TypeError, "tuning_buckets"),
    ],
)
def test_a_bad_option_is_named(arguments, error, text):
    with pytest.raises(error, match=text), autotune(**arguments):
        pytest.fail("the block ran")
    assert not AutoTuner.get().is_tuning_mode
