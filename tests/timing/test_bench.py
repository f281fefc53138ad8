"""`bench` on the CPU, on a scripted clock."""

import itertools
import time
from types import SimpleNamespace

import numpy as np
import pytest

from disttune.timing import DistributedBenchContext, bench

pytestmark = pytest.mark.usefixtures("no_cuda")


def nothing():
    pass


def context(**changes):
    fields = {"rank": 0, "world_size": 2, "barrier": nothing, "max_reduce": float, "stream": None}
    return DistributedBenchContext(**fields | changes)


def test_rounds_time_each_in_order_after_a_cooldown(clock, monkeypatch):
    monkeypatch.setattr(time, "sleep", clock.log.append)
    funcs = {"b": clock.step("b", 2000), "a": clock.step("a", 1000)}
    result = bench(funcs, references={"ref": lambda: clock.step("ref", 500)}, rounds=2)
    assert [name for name, _ in itertools.groupby(clock.log)] == [1.0, "b", 1.0, "a", 1.0, "ref"] * 2
    assert result == {
        "impls": {"b": 2000, "a": 1000, "ref": 500},
        "round_samples": {"b": [2000] * 2, "a": [1000] * 2, "ref": [500] * 2},
        "errors": {},
        "timer": "host",
        "benchmark_protocol": {
            "warmup": 25,
            "repeat": 100,
            "cudagraph_rep": None,
            "budget_unit": "ms",
            "l2_flush_bytes": 0,
            "sample_aggregate": "median",
            "cooldown_s": 1.0,
            "rounds": 2,
            "round_aggregate": "mean",
            "order": ["b", "a", "ref"],
        },
    }


def test_budgets_decide_the_launch_count_and_warm_ups_are_not_samples(clock):
    launch = clock.step("a", [10**6] + [2000] * 20 + [1000] * 10)
    assert bench({"a": launch}, warmup=40, repeat=10, cooldown_s=0)["impls"] == {"a": 1000}
    assert len(clock.log) == 31


def test_rounds_are_averaged(clock):
    launch = clock.step("a", [1000] * 6 + [4000] * 3)
    result = bench({"a": launch}, warmup=0, repeat=0, rounds=3, cooldown_s=0)
    assert result["round_samples"] == {"a": [1000, 1000, 4000]}
    assert result["impls"] == {"a": 2000}


def test_a_failed_builder_is_reported_and_left_out(clock):
    references = {"broken": lambda: 1 / 0, "empty": nothing}
    result = bench({"a": clock.step("a", 1000)}, references=references, cooldown_s=0)
    assert list(result["impls"]) == ["a"]
    assert "division by zero" in result["errors"]["broken"]
    assert "isn't callable" in result["errors"]["empty"]


@pytest.mark.parametrize("distributed", [None, context()])
def test_an_exception_from_a_closure_is_raised(distributed):
    with pytest.raises(ZeroDivisionError):
        bench({"a": lambda: 1 / 0}, cooldown_s=0, distributed=distributed)


@pytest.mark.parametrize("timer", ["proton", "event", "cudagraph_proton"])
def test_a_timer_that_cannot_start_never_falls_back(timer):
    with pytest.raises(RuntimeError, match="timer='event'"):
        bench({"a": nothing}, timer=timer)


def test_distributed_takes_the_median_of_sample_wise_maxima(clock):
    # Each rank is slow in a different third of the samples, so that each alone has a median of 10.
    mine, theirs = [90] * 10 + [10] * 20, iter([10] * 20 + [70] * 10)
    reduced = []

    def max_reduce(us):
        reduced.append(us)
        return max(us, next(theirs))

    result = bench(
        {"a": clock.step("launch", [999] * 5 + mine)},
        distributed=context(barrier=clock.step("barrier", 500), max_reduce=max_reduce),
        prepare={"a": clock.step("prepare", 500)},
        cooldown_s=0,
    )
    assert result["impls"] == {"a": 70}
    assert reduced == mine
    assert clock.log == ["barrier", "prepare", "launch"] * 35
    protocol = result["benchmark_protocol"]
    assert (result["timer"], protocol["rank_aggregate"]) == ("host", "sample_wise_max")
    assert protocol["rank_local_scope_stream_counts"] == {"a": [{"min": 0, "max": 0}]}


def test_a_communicator_also_spreads_a_builders_failure(clock):
    theirs = iter([[1, 0], [300] * 30])
    comm = SimpleNamespace(
        rank=0, world_size=2, barrier=nothing, allreduce_max=lambda array: np.maximum(array, next(theirs))
    )
    references = {"broken there": lambda: clock.step("broken"), "fine": lambda: clock.step("fine", 200)}
    result = bench({}, references=references, distributed=comm, cooldown_s=0)
    assert result["impls"] == {"fine": 300}
    assert result["errors"] == {"broken there": "it failed on another rank"}


@pytest.mark.parametrize(
    ("arguments", "error", "named"),
    [
        ({"timer": "sundial"}, ValueError, "timer"),
        ({"timer": "kineto"}, ValueError, "distributed"),
        ({"prepare": {"a": nothing}}, ValueError, "prepare"),
        ({"rounds": 0}, ValueError, "rounds"),
        ({"repeat": -1}, ValueError, "repeat"),
        ({"cooldown_s": float("nan")}, ValueError, "cooldown_s"),
        ({"funcs": {}}, ValueError, "funcs"),
        ({"funcs": [nothing]}, TypeError, "funcs"),
        ({"funcs": {"a": 3}}, TypeError, "funcs"),
        ({"references": {"a": nothing}}, ValueError, "references"),
        ({"distributed": "yes"}, TypeError, "distributed"),
        ({"distributed": context(), "timer": "event"}, ValueError, "timer"),
        ({"distributed": context(), "warmup": 1}, ValueError, "warmup"),
        ({"distributed": context(), "repeat": 1}, ValueError, "repeat"),
        ({"distributed": context(), "cudagraph_rep": 1}, ValueError, "cudagraph_rep"),
        ({"distributed": context(), "prepare": {"typo": nothing}}, ValueError, "prepare"),
    ],
)
def test_bad_arguments_are_named(arguments, error, named):
    with pytest.raises(error, match=named):
        bench(**{"funcs": {"a": nothing}} | arguments)


@pytest.mark.parametrize(
    ("field", "value", "error"),
    [
        ("world_size", 0, ValueError),
        ("world_size", True, ValueError),
        ("world_size", 2.0, ValueError),
        ("rank", 2, ValueError),
        ("rank", -1, ValueError),
        ("barrier", None, TypeError),
        ("max_reduce", 1, TypeError),
        ("stream", object(), TypeError),
    ],
)
def test_a_bad_context_is_refused(field, value, error):
    with pytest.raises(error, match=field):
        context(**{field: value})
