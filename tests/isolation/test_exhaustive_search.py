"""`exhaustive_search` in one process, without a worker."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from disttune import Measurement, TuningResult, exhaustive_search
from tests.tuner.scripted import Clock
from tests.verify.test_no_trace import beside


def take_ms(ms):
    Clock.take(ms / 1000)


def search(space, kernel=take_ms, args_fn=lambda config: (config,), **options):
    return exhaustive_search(space, None, None, kernel, args_fn, **{"quiet": True} | options)


def test_the_fastest_config_wins_and_every_config_is_reported():
    result = search(iter([20, 1, 12]), top_k=1)
    assert isinstance(result, TuningResult) and isinstance(result.best, Measurement)
    assert [measurement.config for measurement in result.successes] == [1, 12, 20]
    assert result.best.config == 1 and result.best.median_us >= 1000
    assert str(result).startswith("3 succeeded, 0 failed")


def test_configs_may_be_unhashable_or_equal_and_come_back_as_given():
    space = [{"ms": 12}, {"ms": 1}, {"ms": 12}]
    result = search(space, args_fn=lambda config: (config["ms"],), top_k=1)
    assert result.best.config is space[1]
    assert len(result.successes) == 3


def test_failures_keep_their_class_and_the_order_of_the_space():
    class TileError(Exception):
        pass

    def kernel(config):
        if config == "kernel":
            raise TileError("too big")

    def args_fn(config):
        if config == "args":
            raise MemoryError("no room")
        return (config,)

    result = search(["args", "fine", "kernel"], kernel, args_fn)
    assert result.failures == (("args", MemoryError, "no room"), ("kernel", TileError, "too big"))
    assert result.best.config == "fine"


def test_a_config_that_fails_only_later_is_a_failure():
    calls = Counter()

    def args_fn(config):
        calls[config] += 1
        if config == 0 and calls[config] > 2:
            raise OSError("late")
        return (config,)

    result = search([0, 5], args_fn=args_fn)
    assert (result.best.config, result.failures) == (5, ((0, OSError, "late"),))


def test_args_fn_runs_for_every_launch_and_outside_the_timed_span():
    made, seen = [], []

    def args_fn(config):
        Clock.take(0.02 if config == 0 else 0)
        made.append(torch.zeros(4))
        return made[-1], config

    def kernel(x, config):
        seen.append(float(x.add_(1).sum()))
        take_ms(config)

    assert search([0, 8], kernel, args_fn).best.config == 0
    assert seen == [4.0] * len(made)


def test_it_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    with beside(lambda: None) as wait:
        search([1], lambda x: x.sum(), lambda config: wait() or (torch.randn(8),))
    assert torch.equal(state, torch.get_rng_state())


def test_a_kernel_can_be_made_for_each_config_and_gets_its_grid_and_hints():
    launches, built = set(), Counter()

    class Kernel:
        def __getitem__(self, grid):
            return lambda *args, **hints: launches.add((grid, args, *hints.items()))

    def make_kernel(config):
        built[config] += 1
        return Kernel()

    exhaustive_search([2, 4], None, lambda c: (c, 1), make_kernel, lambda c: ("x",), lambda c: {"num_warps": c})
    assert launches == {((2, 1), ("x",), ("num_warps", 2)), ((4, 1), ("x",), ("num_warps", 4))}
    assert built == {2: 1, 4: 1}


def test_it_prints_its_summary_unless_quiet(capsys):
    search([1])
    assert capsys.readouterr().out == ""
    search([1], quiet=False)
    assert capsys.readouterr().out.startswith("1 succeeded, 0 failed")


def test_any_object_with_the_two_members_is_a_stream():
    stream = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    assert exhaustive_search([1], stream, None, take_ms, lambda c: (c,), quiet=True).best.config == 1


def test_an_empty_space_and_one_where_all_fail_are_errors():
    with pytest.raises(ValueError, match="Search space is empty"):
        search([])
    with pytest.raises(ValueError, match=r"No valid config found.*ZeroDivisionError"):
        search([0, 0], lambda config: 1 / config)
    with pytest.raises(ValueError, match="args_fn must return a tuple"):
        search([1], args_fn=lambda config: torch.ones(1))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stream", 0),
        ("grid_fn", (1,)),
        ("kernel", "gemm"),
        ("args_fn", None),
        ("hints_fn", {}),
        ("top_k", 0),
        ("single_run_timeout_sec", 0),
        ("comm", "world"),
    ],
)
def test_a_bad_argument_is_named(name, value):
    good = {"search_space": [1], "stream": None, "grid_fn": None, "kernel": take_ms, "args_fn": lambda c: (c,)}
    with pytest.raises((TypeError, ValueError), match=name):
        exhaustive_search(**good | {name: value})
