import dataclasses
import enum
import functools
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from disttune import AutoTuner, TunableRunner, TuningConfig


class Runner(TunableRunner):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def get_valid_tactics(self, inputs, profile):
        return [0]

    def forward(self, inputs, *, tactic=-1, **kwargs):
        return inputs, tactic, kwargs

    @functools.cached_property
    def plan(self):
        return "planned"


class Mode(enum.Enum):
    ROWS = 1
    COLUMNS = 2


@dataclasses.dataclass(frozen=True)
class Tile:
    size: int


def key(runner):
    return AutoTuner().profiling_cache.get_cache_key("op", runner, [(1,)], TuningConfig())


def awkward_runners():
    names = {"alpha", "beta", "gamma", "delta", "epsilon"}
    home = Path("/kernels")
    values = [names, dict.fromkeys(names), {home}, home, object(), lambda: 0, functools.partial(max, names)]
    values += [threading.Lock(), torch.randn(3), torch.nn.Linear(2, 3), torch.Generator(), Mode.ROWS, Tile(4)]
    values += [Runner(inner=frozenset(names)), torch.matmul, torch.ops.aten.mm.default, [names] * 50]
    runners = [Runner(value=value) for value in values]
    runners[0].itself = runners[0]
    return runners


def test_calling_a_runner_calls_forward():
    assert Runner()([1], tactic=2, flag=3) == ([1], 2, {"flag": 3})


def test_a_runner_must_define_both_methods():
    with pytest.raises(TypeError, match="get_valid_tactics"):
        type("Half", (TunableRunner,), {"forward": Runner.forward})()


def test_identity_is_the_same_in_a_process_with_another_hash_seed():
    source = f"from {__name__} import *\nprint(ascii([key(runner) for runner in awkward_runners()]))"
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    child = subprocess.run(
        [sys.executable, "-c", source],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": seed},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert child.stdout.strip() == ascii([key(runner) for runner in awkward_runners()]), child.stderr


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (1, 2),
        (1, True),
        (1, "1"),
        (torch.float16, torch.bfloat16),
        (Mode.ROWS, Mode.COLUMNS),
        (Tile(1), Tile(2)),
        (torch.ones(2), torch.ones(3)),
        (Path("a"), Path("b")),
        ([0] * 500 + [1], [0] * 500 + [2]),
    ],
)
def test_attributes_tell_runners_apart(one, other):
    assert key(Runner(value=one)) == key(Runner(value=one)) != key(Runner(value=other))


def test_the_class_tells_runners_apart():
    assert key(Runner()) != key(type("Other", (Runner,), {})())


def test_caches_are_no_part_of_identity():
    used = Runner(kernel_cache={1: 2})
    assert used.plan == "planned"
    assert key(used) == key(Runner())


def test_a_held_lock_is_the_same_lock():
    with (lock := threading.RLock()):
        held = key(Runner(lock=lock))
    assert held == key(Runner(lock=lock))


def test_a_module_is_the_same_runner_in_training_and_in_evaluation():
    class Layer(torch.nn.Module, Runner):
        forward = Runner.forward

    assert key(Layer().train()) == key(Layer().eval())


def test_unique_id_replaces_the_attributes_and_is_read_once():
    class Named(Runner):
        def unique_id(self):
            self.reads += 1
            return self.name

    runner = Named(name="a", reads=0, other=1)
    first = key(runner)
    runner.name = "b"
    assert key(runner) == first == key(Named(name="a", reads=0, other=2))
    assert runner.reads == 1


def test_frozen_and_slotted_runners_have_identities():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Frozen(Runner):
        size: int

    assert key(Frozen(1)) == key(Frozen(1)) != key(Frozen(2))


def test_a_new_runner_at_an_old_address_has_its_own_identity():
    assert len({key(Runner(size=size)) for size in range(100)}) == 100
