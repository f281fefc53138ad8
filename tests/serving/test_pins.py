"""What a running op does with a pin."""

import pytest

from disttune import AutoTuner, autotune, tunable
from disttune.cli.job.summary import print_summary
from disttune.integrations.compiler import picks
from disttune.serving import environment
from tests.cli.files.caches import succeed
from tests.tuner.scripted import FAST, SLOW, Clock, Scripted, by_rows, pick, restart, rows, stats, tune, warnings_in

pytestmark = pytest.mark.usefixtures("scripted")


def served(path, runner=None, sizes=(1, 2, 4), config=None, **options):
    restart()
    with autotune(False, path, **options):
        return [pick(runner or Scripted(), [rows(size)], config or by_rows((1, 2, 4))) for size in sizes]


@pytest.fixture
def cache(path):
    tune(Scripted(), config=by_rows((1, 2, 4)), path=path)
    restart()
    return path


def test_an_ops_pin_holds_for_new_buckets_libraries_runners_and_versions(cache, monkeypatch):
    succeed("pin", cache, "op", "slow")
    runner = Scripted(name="renamed")
    runner.version = 2
    upgraded = environment.environment_of(rows(1).device)._replace(libraries="torch 99")
    monkeypatch.setattr("disttune.serving.call.environment_of", lambda device: upgraded)
    assert served(cache, runner, (1, 1000), strict=True) == ["slow"] * 2 and runner.listings == []
    assert AutoTuner.get().search_cache("op", [runner], [(7, 4)], by_rows())[:3] == (True, 0, "slow")
    assert AutoTuner.get().choose_one("op", [Other(), runner], by_rows(), [rows(2)]) == (runner, "slow")


class Other(Scripted):
    pass


def test_retuning_with_other_candidates_leaves_a_buckets_pin_alone(cache, capsys):
    succeed("pin", cache, "op", "slow", "--bucket", "2x4")
    runner = Scripted({"new": FAST, "slow": SLOW}, lambda inputs, tactic: sizes.append(len(inputs[0])) or inputs[0] + 1)
    sizes = []
    with autotune(cache_path=cache, retune=True):
        assert [pick(runner, [rows(size)], by_rows((1, 2, 4))) for size in (1, 2, 2, 4)] == [
            "new",
            "slow",
            "slow",
            "new",
        ]
        print_summary(AutoTuner.get().scopes.innermost().session.summary, "c.json", 1)
    assert sizes.count(2) == 1  # so that it is compiled
    assert "'slow' (pinned)" in (out := capsys.readouterr().out) and "Left 1 pinned bucket alone" in out
    assert served(cache) == ["new", "slow", "new"]


def test_unpinning_brings_back_the_measured_pick_even_while_a_job_holds_the_pin(cache):
    succeed("pin", cache, "op", "default")
    with autotune(cache_path=cache):
        assert pick(Scripted(), config=by_rows((1, 2, 4))) == -1 and stats().misses == 0
        succeed("pin", cache, "op", "--unpin")
        pick(Scripted(), op="other")
    with autotune(False, cache):
        assert pick(Scripted(), config=by_rows((1, 2, 4))) == "fast"
    assert served(cache) == ["fast"] * 3


def test_a_pin_in_an_engines_own_buckets_rounds_as_they_do(path):
    with autotune(cache_path=path, tuning_buckets=(6, 48)):
        pick(Scripted(), config=by_rows())
    succeed("pin", path, "op", "slow", "--bucket", "48x4")
    assert served(path, sizes=(5, 7, 99)) == ["fast", "slow", -1]


class Picky(Scripted):
    def is_valid(self, tactic, shapes):
        return tactic != "slow" or shapes[0][0] > 1


def test_a_pin_that_a_call_cant_use_is_said_and_the_measured_pick_stands_in(path, caplog):
    tune(Picky(), [rows(2)], by_rows((2,)), path=path)
    succeed("pin", path, "op", "slow")
    restart()
    assert tune(Picky(), [rows(1)], by_rows((1, 2)), path=path) == "fast"
    assert served(path, Picky()) == ["fast", "slow", "slow"] and stats().misses == 1
    assert ["its pin, 'slow', can't be used: is_valid refused it" in line for line in warnings_in(caplog)] == [True] * 2
    with pytest.raises(RuntimeError, match="can't be used: the call has no runner Picky"):
        served(path, Other(), strict=True)


def test_tuning_says_when_a_pin_is_no_longer_listed_or_fails(cache, caplog):
    def body(inputs, tactic):
        return inputs[0] + {-1: 1, "fast": 1}[tactic]

    succeed("pin", cache, "op", "slow")
    assert tune(Scripted({"fast": FAST}), path=cache) == "slow"
    restart()
    assert tune(Scripted({"fast": FAST}, body), path=cache) == "fast"
    unlisted, _, failed = warnings_in(caplog)
    assert "pinned to 'slow', which it doesn't list" in unlisted and "its launch failed: KeyError" in failed
    assert served(cache) == ["slow"] * 3


def function(tactics):
    @tunable(tactics, name="f", dynamic={"x": 0})
    def f(x, *, tactic):
        Clock.spend(FAST if tactic == ("fast" if len(x) > 1 else "plain") else SLOW)
        used.append(tactic)
        return x + 1

    used = []
    return lambda size: (f(rows(size)), used[-1])[1]


@pytest.mark.parametrize("make", [list, lambda listed: lambda x: listed], ids=["list", "function"])
def test_a_tunable_functions_default_is_shown_and_pinned_by_its_name(path, caplog, make):
    with autotune(cache_path=path):
        (f := function(make(["plain", "fast", -1])))(2)
    assert "'plain' (default)" in succeed("show", path).out
    states = {picks.state}
    for typed, tactic in ("-1", -1), ("plain", "plain"):
        succeed("pin", path, "f", typed)
        with autotune(cache_path=path, retune=True, strict=True):
            assert [f(2), f(64)] == [tactic] * 2
        states.add(picks.state)
    assert len(states) == 3  # a CUDA graph is recorded again
    assert function(make(["fast", "plain"]))(2) == "plain" and not warnings_in(caplog)
    assert function(make(["fast", "other"]))(2) == "fast"
    assert "its pin, 'plain', can't be used: the function doesn't list it" in warnings_in(caplog)[0]
