"""A pick serves only the globals and closures that it was checked with."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest
import torch

from disttune import autotune
from tests.integrations.tunable.ops import slow_or_fast, spend, tuned
from tests.tuner.scripted import Scripted, pick, restart, warnings_in

pytestmark = pytest.mark.usefixtures("scripted")

X = torch.linspace(-2, 2, 16)
CLAMPS, RATE, CALLS, OPTIONS = False, 0.5, 0, {"clamps": False, "act": torch.relu}


@dataclasses.dataclass(slots=True)
class Slotted:
    clamps: bool = False


class Defaults:
    clamps = False


CONFIG = SimpleNamespace(model=SimpleNamespace(clamps=False), slotted=Slotted())


def through_helper():
    return CLAMPS


def flags():
    """Pairs of a function that reads a flag, and of what sets it."""
    module, held, listed = sys.modules[__name__], False, []

    def set_held(_):
        nonlocal held
        held = True

    return {
        "CLAMPS": (lambda: through_helper(), lambda patch: patch.setattr(module, "CLAMPS", True)),
        "OPTIONS": (lambda: OPTIONS["clamps"], lambda patch: patch.setitem(OPTIONS, "clamps", True)),
        "CONFIG.model.clamps": (lambda: CONFIG.model.clamps, lambda p: p.setattr(CONFIG, "model", Slotted(True))),
        "CONFIG.slotted.clamps": (lambda: CONFIG.slotted.clamps, lambda p: p.setattr(CONFIG.slotted, "clamps", True)),
        "Defaults.clamps": (lambda: Defaults.clamps, lambda patch: patch.setattr(Defaults, "clamps", True)),
        "held": (lambda: held, set_held),
        "listed": (lambda: "clamps" in listed, lambda _: listed.append("clamps")),
    }


def clamping(is_set, log, **options):
    @slow_or_fast(**options)
    def op(x, *, tactic):
        spend(tactic, log)
        return x.clamp(min=0) if tactic == "slow" and is_set() else x + 0

    return op


@pytest.mark.parametrize("is_tuning", [False, True])
@pytest.mark.parametrize("name", flags())
def test_the_default_runs_once_a_setting_has_changed(name, is_tuning, monkeypatch, caplog):
    (is_set, set_it), log = flags()[name], []
    tuned(op := clamping(is_set, log, name="op"), X)
    assert torch.equal(op(X), X) and log[-1] == "fast"
    set_it(monkeypatch)
    with autotune(is_tuning):
        assert torch.equal(op(X), X.clamp(min=0)) and torch.equal(op(X), X.clamp(min=0))
    assert sum(f"while {name} differs" in message for message in warnings_in(caplog)) == 1


def test_a_loaded_pick_serves_again_when_the_setting_is_back(path, monkeypatch):
    (is_set, set_it), log = flags()["CLAMPS"], []
    with autotune(cache_path=path):
        clamping(is_set, log)(X)
    restart()
    op = clamping(is_set, log)
    with autotune(False, path):
        op(X)
        with monkeypatch.context() as patch:
            set_it(patch)
            op(X)
        op(X)
    assert log[-3:] == ["fast", "slow", "fast"]


def test_compiled_code_sees_the_change(compiler, monkeypatch):
    is_set, set_it = flags()["CLAMPS"]
    tuned(op := clamping(is_set, None), X)
    function = torch.compile(lambda x: op(x) + 0, backend="aot_eager", fullgraph=True)
    assert torch.equal(function(X), X)
    set_it(monkeypatch)
    assert torch.equal(function(X), X.clamp(min=0))


@pytest.mark.parametrize("retune", [False, True])
def test_a_tuning_that_starts_afresh_takes_the_new_value(retune, monkeypatch):
    (is_set, set_it), log = flags()["CLAMPS"], []
    op = clamping(is_set, log)
    with monkeypatch.context() as patch:
        set_it(patch)
        tuned(op, X)
    if not retune:
        restart()
    with autotune(retune=retune):
        assert torch.equal(op(X), X) and log[-1] == "fast"
        set_it(monkeypatch)
        assert torch.equal(op(X), X.clamp(min=0))


def test_rates_counters_and_logs_leave_the_pick_in_use(monkeypatch, caplog):
    log, counts, state, shapes = [], {"slow": 0, "fast": 0}, SimpleNamespace(calls=0), {}

    @slow_or_fast()
    def op(x, *, tactic):
        global CALLS
        CALLS, state.calls = CALLS + 1, state.calls + 1
        counts[tactic] += 1
        shapes.setdefault(tactic, []).append(x.shape)
        spend(tactic, log)
        return x * RATE

    tuned(op, X)
    for rate in 0.4, 0.3, 0.0:
        monkeypatch.setitem(globals(), "RATE", rate)
        op(X)
    assert log[-3:] == ["fast", "fast", "slow"] and len(warnings_in(caplog)) == 1


SUMS = {
    "list": lambda dim: (lambda dims: lambda x: x.sum(dims))([dim]),
    "dict": lambda dim: (lambda options: lambda x: x.sum(**options))({"dim": dim}),
    "set": lambda dim: (lambda dims: lambda x: x.sum(tuple(dims)))({dim}),
    "default": lambda dim: lambda x, dims=[dim]: x.sum(dims),
}


@pytest.mark.parametrize("kind", SUMS)
def test_functions_that_differ_in_a_container_have_their_own_picks(kind, path):
    square, log = torch.arange(16.0).view(4, 4), []

    def made_for(reduce):
        @slow_or_fast()
        def op(x, *, tactic):
            spend(tactic, log)
            return x.sum(0) if tactic == "fast" else reduce(x)

        return op

    with autotune(cache_path=path):
        assert all(torch.equal(made_for(SUMS[kind](dim))(square), square.sum(dim)) for dim in (0, 1))
    restart()
    with autotune(False, path, strict=True):
        assert all(torch.equal(made_for(SUMS[kind](dim))(square), square.sum(dim)) for dim in (1, 0))
    assert log[-2:] == ["slow", "fast"]


def test_a_function_that_logs_keeps_its_key_as_an_argument():
    seen, runner = ["start"], Scripted()

    def hook():
        seen.append("called")

    with autotune():
        pick(runner, [X, hook])
    hook()
    assert pick(runner, [X, hook]) == "fast"
