"""Calls for which different tactics are right have different keys."""

import argparse
import collections
import dataclasses
import functools
import logging
import operator
import os
import queue
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from disttune import AutoTuner, TunableRunner, TuningConfig, autotune, tunable
from disttune.serving.call import Call
from disttune.spec.values import MAX_VALUES
from disttune.tuner.chooser import MANY_KEYS
from tests.integrations.tunable.ops import slow_or_fast, spend, tuned
from tests.tuner.scripted import Scripted, pick, restart, rows, run_python, stats, tune, warnings_in

pytestmark = pytest.mark.usefixtures("scripted")

X = torch.linspace(-2, 2, 16)


class Plain:
    def __init__(self, slope):
        self.slope = slope

    def apply(self, x):
        return torch.where(x > 0, x, x * self.slope)

    def __call__(self, x):
        return self.apply(x)


class Slotted:
    __slots__ = ("slope",)
    __init__, apply, __call__ = Plain.__init__, Plain.apply, Plain.__call__


class Closing(Plain):
    def __del__(self):
        pass


class Table(dict):
    def __call__(self, x):
        return leaky(x, self["slope"])

    def clear(self):
        raise TypeError("it is read-only")


@dataclasses.dataclass
class Record(Plain):
    slope: float


@dataclasses.dataclass(frozen=True)
class Frozen(Plain):
    slope: float


def leaky(x, slope):
    return Plain(slope)(x)


def hooked(slope):
    module = nn.Identity()
    module.register_forward_hook(lambda _, inputs, result: leaky(result, slope))
    return module


def over_object(slope):
    settings = SimpleNamespace(slope=slope)
    return lambda x: leaky(x, settings.slope)


class Bound:
    """A copy's lambda would still read the original."""

    def __init__(self, slope):
        self.slope, self.act = slope, lambda x: leaky(x, self.slope)

    def __call__(self, x):
        return self.act(x)


def patched(slope):
    module = nn.LeakyReLU(slope)
    module.forward = functools.partial(nn.LeakyReLU.forward, module)
    return module


VARIED = {
    "object": Plain,
    "slots": Slotted,
    "dataclass": Record,
    "frozen": Frozen,
    "method": lambda slope: Plain(slope).apply,
    "module": nn.LeakyReLU,
    "child": lambda slope: nn.Sequential(nn.Identity(), nn.LeakyReLU(slope)),
}
EXACT = {
    "closure": lambda slope: lambda x: leaky(x, slope),
    "closed-over object": over_object,
    "default": lambda slope: lambda x, slope=slope: leaky(x, slope),
    "partial": lambda slope: functools.partial(leaky, slope=slope),
    "hook": hooked,
    "finalizer": Closing,
    "lambda over self": Bound,
    "patched forward": patched,
    "read-only dict": lambda slope: Table(slope=slope),
}


def activation(shortcut, log=None):
    @slow_or_fast(name="op")
    def op(x, act, *, tactic):
        spend(tactic, log)
        return shortcut(x) if tactic == "fast" else act(x)

    return op


def key_of(value):
    call = Call("op", [Scripted()], TuningConfig(), [rows(1), value], {})
    assert call.has_key
    return call.key(call.space(), ()).inputs


@pytest.mark.parametrize(("first", "second"), [(0, 2), (0.0, 0.25), (0.5, 0.25)])
@pytest.mark.parametrize("kind", [*VARIED, *EXACT])
def test_a_tactic_that_is_right_for_one_setting_is_not_run_for_another(kind, first, second):
    make, log = (VARIED | EXACT)[kind], []
    op = activation(lambda x: leaky(x, first), log)
    assert torch.equal(tuned(op, X, make(first)), leaky(X, first))
    op(X, make(first))
    assert log[-1] == ("slow" if first and kind in VARIED else "fast")  # the check has tried another float
    assert torch.equal(op(X, make(second)), leaky(X, second))


@pytest.mark.parametrize("kind", VARIED)
def test_a_changing_float_in_an_object_is_tuned_once(kind):
    with autotune():
        assert {pick(Scripted(), [rows(4), VARIED[kind](0.9**step)]) for step in range(1, 9)} == {"fast"}
    assert stats().tuned == 1


def test_lambdas_differ_by_their_code():
    op, acts = activation(torch.relu), [lambda x: x.relu(), lambda x: x.tanh()]
    tuned(op, X, acts[0])
    assert torch.equal(op(X, acts[1]), X.tanh()) and torch.equal(tuned(op, X, acts[1]), X.tanh())


@pytest.mark.parametrize("make", [Plain, Slotted, Record, lambda slope: nn.Sequential(Holder(slope))])
def test_a_changed_attribute_is_not_served_from_a_remembered_lookup(make):
    op, act = activation(torch.relu), make(0)
    tuned(op, X, act)
    op(X, act), op(X, act)
    (act[0] if isinstance(act, nn.Sequential) else act).slope = 3
    assert torch.equal(op(X, act), leaky(X, 3)) and stats().misses == 1


class Holder(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.slope = slope

    def forward(self, x):
        return leaky(x, self.slope)


@pytest.mark.parametrize("make", [Plain, Frozen])
def test_compiled_code_has_the_same_keys(make):
    op = activation(torch.relu)
    compiled = torch.compile(lambda x, act: op(x, act) + 1, backend="eager")
    tuned(op, X, make(0))
    with torch.no_grad():
        assert all(torch.equal(compiled(X, make(slope)), leaky(X, slope) + 1) for slope in (0, 2, 0, 3))


@pytest.mark.parametrize("hold", [lambda t: t, lambda t: [t], lambda t: {"b": t}, Plain])
def test_a_tensor_outside_the_inputs_counts_by_presence_dtype_and_layout_but_not_by_size(hold):
    runner, config = Scripted(), TuningConfig()
    tune(runner, config=config, op="without")
    assert pick(runner, config=config, op="without", bias=hold(rows(2))) == -1
    tune(runner, config=config, bias=hold(rows(2)))
    others = rows(9), nn.Parameter(rows(2)), rows(2).half(), rows(4, 2).T, torch.ones(4), None
    assert [pick(runner, config=config, bias=hold(other)) for other in others] == ["fast"] * 2 + [-1] * 4


def test_a_hit_with_a_tensor_kwarg_builds_no_key_and_an_ignored_object_is_not_read(monkeypatch):
    runner, config, inputs = Scripted(), TuningConfig(key_ignore=[1]), [rows(4), Plain(0)]
    tune(runner, inputs, config, bias=rows(1))
    pick(runner, inputs, config, bias=rows(1))
    monkeypatch.setattr("disttune.spec.values.Reading.__init__", lambda *_: pytest.fail("it was read"))
    assert pick(runner, [rows(4), Plain(1)], config, bias=rows(1)) == "fast"


def test_a_call_that_passes_a_float_kwarg_has_another_key_than_one_that_omits_it():
    runner, config, inputs = Scripted(), TuningConfig(), [rows(4)]
    tune(runner, inputs, config)
    assert (pick(runner, inputs, config), pick(runner, inputs, config, cap=30.0)) == ("fast", -1)
    tune(runner, inputs, config, cap=30.0)
    assert pick(runner, inputs, config, cap=50.0) == "fast"


def test_a_list_that_depends_on_the_size_of_a_held_tensor_is_asked_for_each():
    class Narrow(Scripted):
        def get_valid_tactics(self, inputs, profile):
            return [-1, "fast"] if len(inputs[1].slope) == 1 else [-1]

    runner, config = Narrow(), TuningConfig()
    tune(runner, [rows(4), Plain(rows(1))], config)
    assert [pick(runner, [rows(4), Plain(rows(size))], config) for size in (1, 4, 1)] == ["fast", -1, "fast"]


@pytest.mark.parametrize("kind", ["closure", "method", "partial", "default"])
def test_runners_differ_by_the_functions_that_they_hold(kind):
    class Activating(TunableRunner):
        def __init__(self, act):
            self.act = act

        def get_valid_tactics(self, inputs, profile):
            return [-1, "fast"]

        def forward(self, inputs, *, tactic=-1):
            spend(tactic)
            return leaky(inputs[0], 0.5) if tactic == "fast" else self.act(inputs[0])

    make = (VARIED | EXACT)[kind]
    tune(Activating(make(0.5)), [X])
    assert [pick(Activating(make(slope)), [X]) for slope in (0.5, 0.25)] == ["fast", -1]


def made_with(act, log):
    calls = 0

    @slow_or_fast()
    def op(x, *, tactic):
        nonlocal calls
        calls += 1
        spend(tactic)
        log.append(tactic)
        return leaky(x, 0.5) if tactic == "fast" else act(x) if callable(act) else leaky(x, act)

    return op


def wrapped_with(slope, log):
    def op(x, *, tactic):
        spend(tactic)
        log.append(tactic)
        return x

    @functools.wraps(op)
    def wrapper(x, *, tactic):
        return leaky(op(x, tactic=tactic), 0.5 if tactic == "fast" else slope)

    return slow_or_fast()(wrapper)


@pytest.mark.parametrize(
    ("factory", "make"),
    [(made_with, make) for make in (float, Plain, nn.LeakyReLU, EXACT["closure"])] + [(wrapped_with, float)],
)
def test_the_functions_of_a_factory_have_their_own_picks(factory, make, path):
    log = []
    with autotune(cache_path=path):
        factory(make(0.5), log)(X)
        assert torch.equal(factory(make(0.25), log)(X), leaky(X, 0.25))
    restart()
    with autotune(False, path, strict=True):
        assert all(torch.equal(factory(make(slope), log)(X), leaky(X, slope)) for slope in (0.5, 0.25))
    assert log[-2:] == ["fast", "slow"]


def test_a_closure_that_is_read_once_has_the_sizes_of_its_tensors():
    def made_for(weight):
        @slow_or_fast()
        def op(x, *, tactic):
            spend(tactic)
            return x * (weight[:4] if tactic == "fast" else weight).sum()

        return op

    tuned(made_for(torch.ones(4)), X)
    assert torch.equal(made_for(torch.ones(6))(X), X * 6)


def test_a_function_without_a_closure_keeps_its_key():
    op = tunable(["only"])(lambda x, tactic: x + 1)
    tuned(op, X)
    (key,) = AutoTuner.get().profiling_cache.get_specific_custom_op(op.name)
    assert (key.runners, key.inputs, key.options) == (("Tactics(default='only')",), "float32", "")


@pytest.mark.parametrize("ignored", [(), ("state",)])
def test_an_object_with_a_counter_gets_its_pick_and_a_warning(ignored, caplog):
    log, state = [], SimpleNamespace(step=0)

    @slow_or_fast(name="op", key_ignore=ignored)
    def op(x, state, *, tactic):
        spend(tactic, log)
        state.step += 1
        return x + state.step

    with autotune():
        for step in range(1, MANY_KEYS + 2):
            assert torch.equal(op(X, state), X + step) and log[-1] == "fast"
    op(X, state)
    assert (stats().tuned, stats().misses) == ((1, 0) if ignored else (MANY_KEYS + 1, 1))
    assert ["key_ignore" in warning for warning in warnings_in(caplog)] == ([] if ignored else [True, True])


@pytest.mark.parametrize(
    "make", [lambda: list(range(MAX_VALUES + 1)), lambda: functools.reduce(lambda a, _: Plain(a), range(100))]
)
def test_an_argument_that_is_too_large_for_a_key_gets_the_default(make, caplog):
    runner = Scripted()
    assert tune(runner, [rows(4), make()]) == -1 and not runner.launches
    assert "key_ignore" in warnings_in(caplog)[0]
    assert tune(runner, [rows(4), make()], TuningConfig(key_ignore=[1])) == "fast"


def test_cycles_and_shared_parts_are_read_once():
    def web(size):
        nodes = [Plain(index) for index in range(size)]
        for node in nodes:
            node.others = list(nodes)
        return nodes[0]

    assert key_of(web(20)) == key_of(web(20)) != key_of(web(21))


def test_caches_and_handles_leave_no_trace():
    def holder(rank):
        handles = (
            logging.getLogger(f"rank{rank}"),
            threading.Thread(name=str(rank)),
            queue.Queue(rank),
            threading.Lock(),
        )
        return SimpleNamespace(handles=handles, device=torch.device("cuda", rank), plan_cache={rank: rank})

    assert key_of(holder(0)) == key_of(holder(1))
    assert key_of(SimpleNamespace(use_cache=True)) != key_of(SimpleNamespace(use_cache=False))


def test_marks_that_libraries_make_anew_in_each_process_leave_no_trace():
    from torch.distributed._composable.contract import generate_state_key

    def marked(serial):
        module = nn.ReLU()
        vars(module)[generate_state_key()] = {}  # as `fully_shard` does
        module.generation_config = SimpleNamespace(top_k=5, _original_object_hash=serial)
        return module

    assert key_of(marked(1)) == key_of(marked(2))


def test_placements_and_reductions_are_values_and_not_handles():
    from torch.distributed import ReduceOp
    from torch.distributed.tensor import Partial, Shard

    def keys():
        values = Shard(0), Shard(1), Partial("sum"), Partial("max"), ReduceOp(ReduceOp.SUM), ReduceOp(ReduceOp.MAX)
        return list(map(key_of, values))

    assert len(set(keys())) == 6 and keys() == keys()


def awkward_values():
    names, layer = {"alpha", "beta", "gamma", "delta"}, nn.TransformerEncoderLayer(4, 1, 4)
    return [
        *(names, Plain(names), {Plain(name) for name in names}, argparse.Namespace(a=1), collections.deque([1])),
        *(layer, hooked(1), torch.optim.Adam(layer.parameters()), torch.Generator(), np.random.default_rng()),
        *(torch.jit.script(nn.ReLU()), torch.jit.script(nn.Tanh()), torch.fx.symbolic_trace(nn.ReLU())),
        *(torch.ops.aten.relu.default, torch.ops.aten.tanh.default, torch.ops.aten.relu, torch.ops.aten.tanh),
        *(torch.Tensor.relu, torch.Tensor.tanh, np.sin, np.cos, operator.itemgetter(0), operator.itemgetter(1)),
        *(torch.channels_last, torch.contiguous_format, torch.device("cpu"), torch.device("meta"), 1j, 2j),
        *(torch.distributed.ReduceOp.SUM, torch.distributed.ReduceOp.MAX, functools.cache(leaky), object()),
        *(lambda x: x in {"alpha", "beta", "gamma"}, nn.functional.relu, nn.functional.silu, activation(torch.relu)),
        *(torch.compile(leaky, backend="eager"), torch.compile(hooked, backend="eager")),
        *(torch.compile(nn.ReLU(), backend="eager"), torch.compile(nn.Tanh(), backend="eager")),
    ]


def test_keys_differ_between_values_but_not_between_processes():
    keys = [key_of(value) for value in awkward_values()]
    assert len(set(keys)) == len(keys)
    source = f"from {__name__} import *\nprint(ascii([key_of(value) for value in awkward_values()]))"
    child = run_python(source, PYTHONHASHSEED="2" if os.environ.get("PYTHONHASHSEED") == "1" else "1")
    assert child.stdout.strip() == ascii(keys), child.stderr
