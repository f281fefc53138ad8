"""Tactics that raise while they are tuned."""

import pytest
import torch

from disttune import (
    AutoTuner,
    autotune,
)
from tests.tuner.scripted import (
    FAST,
    SLOW,
    Scripted,
    entries,
    failures,
    pick,
    raising,
    rows,
    stats,
    tune,
    warnings_in,
)

pytestmark = pytest.mark.usefixtures("scripted")


def test_a_tactic_that_raises_is_recorded_and_skipped(caplog):
    assert tune(Scripted({"bad": FAST, "good": SLOW}, raising("bad"))) == "good"
    assert failures() == {"bad": "RuntimeError"} and stats().failures == 1
    assert ["out of shared memory" in warning for warning in warnings_in(caplog)] == [True]


def test_a_tactic_that_raises_only_later_does_not_win():
    runner = Scripted({"flaky": FAST, "good": SLOW})
    runner.body = lambda inputs, tactic: raising("flaky" if runner.launches.count("flaky") > 2 else None)(
        inputs, tactic
    )
    assert tune(runner) == "good"


def test_when_all_tactics_raise_it_warns_once_and_gives_the_fallback(caplog):
    runner = Scripted({"a": FAST, "b": SLOW}, raising("a", "b"))
    with autotune():
        assert [pick(runner), pick(runner)] == [-1, -1]
    assert runner.launches == ["a", "b"] and not entries()
    assert ["all its candidates failed" in warning for warning in warnings_in(caplog)] == [True]


def test_an_interrupt_passes_through_and_leaves_the_tuner_usable():
    def interrupted(inputs, tactic):
        inputs[0].add_(1)
        raise KeyboardInterrupt

    x = rows(4)
    with pytest.raises(KeyboardInterrupt):
        tune(Scripted(body=interrupted), [x])
    assert not AutoTuner.get().is_tuning_mode and torch.equal(x, rows(4))
    assert tune(Scripted()) == "fast"
