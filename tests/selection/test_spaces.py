"""Spaces in the tuner, on one rank."""

import json
import os
import weakref

import pytest
import torch

from disttune import AutoTuner, Space, TunableRunner, TuningConfig, autotune, tunable
from disttune.search.space import listed
from tests.selection.spaces import LARGE, PARAMETERS, Searched, best, key, time_us
from tests.tuner.scripted import Clock, by_rows, entries, evidence, pick, restart, rows, stats, stored, tune

pytestmark = pytest.mark.usefixtures("scripted")

SMALL = Space({"BM": (2, 4, 8), "BN": (16, 32), "stages": (3, 4)})
TWO = by_rows((2, 8), lambda size: 2 if size <= 2 else 8)


def limited(runner, max_trials, inputs=None, config=None, path=None, **settings):
    with autotune(cache_path=path, max_trials=max_trials, **settings):
        return pick(runner, inputs, config)


def function_of(tactics, seen=None):
    @tunable(tactics=tactics, dynamic={"x": 0}, name="op")
    def op(x, *, tactic):
        Clock.spend(time_us(tactic, len(x)))
        if seen is not None:
            seen.append(dict(tactic))
        tactic.pop("stages")
        return x + 1

    return op


def test_a_small_space_is_raced_whole_as_the_list_of_its_points(path):
    runner = Searched(SMALL)
    assert tune(runner, path=path) == best() and len(runner.tried) == 12 == evidence().listed
    assert not evidence().trials.rows
    restart()
    assert tune(Searched(listed(SMALL, 100)), path=path) == best() and stats().tuned == 0


def test_a_huge_space_stops_when_progress_has():
    runner = Searched(Space(PARAMETERS | {f"p{n}": range(10) for n in range(7)}))
    assert time_us(tune(runner)) == time_us(best())
    assert 200 < len(runner.tried) < 500 and entries()[0].complete
    assert evidence().tried == len(runner.tried) == len(evidence().trials.rows) and evidence().listed is None


def test_every_candidate_is_timed_in_every_bucket_and_each_gets_its_own_verified_best():
    runner = Searched()
    limited(runner, 80, config=TWO)
    assert len(runner.tried) == 80 and all({2, 8} <= sizes for sizes in runner.tried.values())
    assert [pick(runner, [rows(count)], TWO) for count in (2, 5)] == [best(2), best(8)]
    assert all(entry.complete and entry.evidence.verified and entry.evidence.max_trials == 80 for entry in entries())


def test_the_limit_also_covers_an_ops_later_calls_in_the_block():
    runner = Searched()
    with autotune(max_trials=30):
        pick(runner), pick(runner, [rows(8)])
    assert len(runner.tried) == 30 and all(sizes == {4, 8} for sizes in runner.tried.values())


def test_a_higher_limit_goes_on_and_the_same_one_measures_nothing(path):
    limited(first := Searched(), 30, path=path)
    restart()
    limited(Searched(), 30, path=path)
    assert stats().tuned == 0
    restart()
    limited(second := Searched(), 70, path=path)
    assert len(first.tried | second.tried) == 70 == evidence().trials.total and len(second.tried) <= 40 + 12


@pytest.mark.parametrize(("max_trials", "tried"), [(1, 1), (50, 50), (1000, 366)])
def test_a_limit_holds_for_a_list_too(max_trials, tried):
    runner = Searched(listed(LARGE, 1000))
    found = limited(runner, max_trials)
    assert len(runner.tried) == tried and (found == best() or max_trials == 1)


def test_the_fallback_and_other_tactics_may_stand_beside_a_space():
    runner = Searched([-1, "library", LARGE], cost=lambda tactic, size: 150 if tactic == "library" else time_us(tactic))
    assert limited(runner, 20) == "library" and evidence().default_us == 2000


def test_candidates_that_are_fast_because_they_are_wrong_dont_mislead_the_search():
    def cost(point, size):
        return 120 if point["BN"] <= 4 else time_us(point)

    runner = Searched(body=lambda inputs, tactic: inputs[0] + 1 + (tactic != -1 and tactic["BN"] <= 4), cost=cost)
    assert limited(runner, 80) == best()
    assert {failure.kind for failure in evidence().failures} == {"VerificationError"}


def test_finalists_that_fail_their_last_check_let_the_next_ones_in():
    def body(inputs, tactic):
        return inputs[0] + 1 + (tactic != -1 and len(inputs[0]) % 2 and tactic["stages"] > 1)

    assert limited(Searched(body=body), 360, [rows(8)], by_rows((8,), lambda size: 8))["stages"] == 1


def test_failures_are_trials_too_and_only_some_keep_their_messages():
    def body(inputs, tactic):
        if tactic != -1 and tactic["stages"] != 4:
            raise (MemoryError if tactic["stages"] > 1 else KeyError)("doesn't fit")
        return inputs[0] + 1

    assert limited(Searched(body=body), 200) == best()
    failed = sum(row.time_us == float("inf") for row in evidence().trials.rows)
    assert failed > len(evidence().failures) == 32
    assert {failure.kind for failure in evidence().failures} == {"MemoryError", "KeyError"}


def test_a_space_that_fails_everywhere_leaves_the_op_untuned(caplog):
    assert limited(Searched(body=lambda inputs, tactic: 1 / 0), 20) == -1
    assert "all its candidates failed" in caplog.text and not entries()


def test_a_space_may_differ_between_buckets_and_a_pick_is_served_only_where_it_is_in_it():
    runner = Searched(lambda size: Space(PARAMETERS | {"extra": range(4)}, where=lambda BM: size >= BM))
    limited(runner, 120, config=TWO)
    assert all(point[0] <= min(sizes) for point, sizes in runner.tried.items())
    assert [pick(runner, [rows(count)], TWO)["BM"] for count in (2, 8)] == [2, 8]
    assert pick(runner, [rows(7)], TWO) == -1


@pytest.mark.usefixtures("no_collector")
def test_only_one_buckets_inputs_exist_at_a_time_and_the_callers_are_put_back():
    made, most_alive, total = {}, [], torch.zeros(1)

    def body(inputs, tactic):
        made[id(inputs[0])] = weakref.ref(inputs[0])
        most_alive.append(len({len(alive) for ref in made.values() if (alive := ref()) is not None} & {2, 8}))
        inputs[1].add_(1)
        return inputs[1].clone()

    assert limited(Searched(body=body), 20, [rows(5), total], TWO) != -1
    assert (
        max(most_alive) == 1
        and total.item() == 0
        and not any(ref() is not None and len(ref()) != 5 for ref in made.values())
    )


@pytest.mark.parametrize("change", ["device", "libraries", "shapes"])
def test_the_picks_of_related_entries_are_tried_first(path, change):
    limited(Searched(), 80, path=path)
    document = json.loads(path.read_text())
    document["entries"][0][change] = [[4, 5]] if change == "shapes" else "another"
    path.write_text(json.dumps(document))
    restart()
    runner = Searched()
    assert limited(runner, 4, path=path) == best() and list(runner.tried)[1] == key(best())


def test_a_function_gets_points_and_its_default_is_tried_once(path):
    seen = []
    op = function_of(LARGE, seen)
    op(rows(2))
    assert seen == [LARGE.default]
    with autotune(cache_path=path, max_trials=70):
        op(rows(2))
    assert len(set(map(key, seen))) == 70 and all(point in LARGE for point in seen)
    restart()
    with autotune(False, path, strict=True):
        op(rows(1)), op(rows(2)), op(rows(2)), op(rows(2), tactic=best(8))
    assert seen[-4:] == [best(1), best(2), best(2), best(8)]
    with pytest.raises(ValueError, match="has no tactic"):
        op(rows(2), tactic=best(3))


@pytest.mark.parametrize("edited", [Space(PARAMETERS), Space(PARAMETERS, where=lambda BM, BN: BM * BN <= 2048)])
def test_an_edited_space_is_tuned_again(path, edited):
    with autotune(cache_path=path, max_trials=10):
        function_of(LARGE)(rows(1))
    before = stored(path)[0]["candidates"]
    restart()
    with pytest.raises(RuntimeError, match="changed candidates"), autotune(False, path, strict=True):
        function_of(edited)(rows(1))
    with autotune(cache_path=path, max_trials=10):
        function_of(edited)(rows(1))
    assert stored(path)[0]["candidates"] != before


def test_a_function_may_return_a_space_for_its_arguments():
    seen = []
    op = function_of(lambda x: Space(PARAMETERS | {"BM": (1, len(x)), "extra": range(4)}), seen)
    with autotune(max_trials=60):
        op(rows(4))
    op(rows(4)), op(rows(3))
    assert [point["BM"] for point in seen[-2:]] == [4, 1]


def test_a_plain_dict_is_refused():
    with pytest.raises(TypeError, match=r"not a dict.*disttune\.Space\(the dict\)"):
        function_of(PARAMETERS)
    with pytest.raises(TypeError, match="not a dict"):
        function_of(lambda x: PARAMETERS)(rows(1))
    with pytest.raises(TypeError, match="not a dict"):
        tune(Searched(PARAMETERS))


@pytest.mark.parametrize("max_trials", [0, -1, 2.5, True, "3"])
def test_a_bad_limit_is_refused(max_trials):
    with pytest.raises(ValueError, match="max_trials must be an int of at least 1"), autotune(max_trials=max_trials):
        pass


def test_a_constraint_that_raises_during_the_search_reaches_the_caller():
    runner = Searched()
    runner.listed = Space(PARAMETERS, where=lambda **point: 1 / (len(runner.tried) < 10))
    with pytest.raises(ValueError, match=r"where failed.*ZeroDivisionError"):
        tune(runner)


def test_a_runner_that_holds_a_space_keeps_its_identity(path):
    class Holder(TunableRunner):
        def __init__(self):
            self.space = Space(PARAMETERS, where=lambda BM: BM < 100)

        def get_valid_tactics(self, inputs, profile):
            return self.space

        def forward(self, inputs, *, tactic=-1):
            Clock.spend(2000 if tactic == -1 else time_us(tactic))
            return inputs[0] + 1

    found = limited(Holder(), 10, path=path)
    restart()
    with autotune(False, path, strict=True):
        assert pick(Holder()) == found


def test_capture_lists_a_space_unless_it_is_huge():
    tuner = AutoTuner.get()
    with tuner.capture() as captured:
        pick(Searched(SMALL))
    assert [tactic for ((_, tactic),) in captured] == listed(SMALL, 100)
    with pytest.raises(ValueError, match="too large to list"), tuner.capture():
        pick(Searched(Space({f"p{n}": range(10) for n in range(9)})), config=TuningConfig())


def test_a_compiled_function_runs_its_spaces_default_and_then_its_pick():
    seen = []
    op = function_of(LARGE, seen)
    compiled = torch.compile(lambda x: op(x) * 2, backend="aot_eager", fullgraph=True)
    compiled(rows(1))
    assert seen[-1] == LARGE.default
    with autotune(max_trials=60):
        compiled(rows(1))
    assert torch.equal(compiled(rows(1)), 4 * rows(1)) and seen[-1] == best(1)


def test_an_isolated_search_survives_a_point_that_ends_its_process():
    def body(inputs, tactic):
        if tactic == LARGE.default:
            os._exit(1)
        return inputs[0] + 1

    config = by_rows((2, 4), timeout_s=60)
    assert limited(Searched([-1, LARGE], body), 6, config=config) != LARGE.default
    assert [[failure.kind for failure in entry.evidence.failures] for entry in entries()] == [["WorkerCrashError"]] * 2


def test_a_tensor_that_a_function_closes_over_is_put_back_after_each_visit_to_a_bucket():
    calls = torch.zeros(1)

    @tunable(tactics=LARGE, dynamic={"x": 0}, name="op")
    def op(x, *, tactic):
        Clock.spend(time_us(tactic, len(x)))
        return x + calls.add_(1)

    with autotune(max_trials=20):
        assert torch.equal(op(rows(2)), 2 * rows(2))
    assert calls.item() == 1 and all(entry.tactic != -1 and entry.evidence.verified for entry in entries())
