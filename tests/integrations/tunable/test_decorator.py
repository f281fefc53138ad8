import collections
import enum
import importlib
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch

import disttune
from disttune import tunable
from tests.integrations.tunable.ops import slow_or_fast, spend, tuned
from tests.tuner.scripted import FAST, ROOT, SLOW, Clock, entries, failures, restart, rows, stats, stored

pytestmark = pytest.mark.usefixtures("scripted")


class Mode(enum.Enum):
    ONE, TWO = 1, 2


@dataclass(frozen=True)
class Tile:
    size: int


def shapes():
    return sorted(entry.key.shapes for entry in entries())


def test_it_runs_the_default_until_it_is_tuned_and_the_pick_from_the_file_afterwards(path):
    log = []

    @slow_or_fast(dynamic={"x": 0}, name="op")
    def add(x, *, tactic):
        """Adds one."""
        spend(tactic, log)
        return x + 1

    assert torch.equal(add(rows(5)), rows(5) + 1)
    assert (log, stats().misses, add.__name__, add.__doc__, add.name) == (["slow"], 1, "add", "Adds one.", "op")
    with disttune.autotune(cache_path=path):
        add(rows(5))
    assert shapes() == [((count, 4),) for count in (1, 2, 4, 8)]
    assert {(entry["tactic"], entry["strategy"]) for entry in stored(path)} == {("fast", "parallel")}
    assert all(entry.evidence.default_us == pytest.approx(SLOW) for entry in entries())

    restart()
    log.clear()
    with disttune.autotune(False, path, strict=True):
        add(rows(3)), add(x=rows(8)), add(rows(3), tactic="slow")
    assert (log, stats().hits) == (["fast", "fast", "slow"], 2)


def test_the_default_is_the_reference_and_keeps_its_place_in_a_tie():
    @tunable(["first", "equal", "wrong"], name="op")
    def add(x, tactic):
        Clock.spend({"first": SLOW, "equal": SLOW - 1, "wrong": FAST}[tactic])
        return x + 1 + (tactic == "wrong")

    tuned(add, rows(2))
    (entry,) = entries()
    assert (entry.tactic, entry.runner) == (-1, "Tactics(default='first')")
    assert failures() == {"wrong": "VerificationError"}


@pytest.mark.parametrize(
    "tactics", [[0, -1], [-1, 0], [1, None], Mode, (Tile(1), Tile(2)), [{"n": 1}, {"n": 2}]], ids=str
)
def test_any_tactic_comes_back_from_the_file(path, tactics):
    default, other = tactics
    log = []

    @tunable(tactics)
    def same(x, *, tactic):
        spend("slow" if tactic == default else "fast")
        log.append(tactic)
        return x + 0

    with disttune.autotune(cache_path=path):
        same(rows(1))
    restart()
    with disttune.autotune(False, path):
        same(rows(1)), same(rows(2)), same(rows(2), tactic=other)
    assert log[-3:] == [other, default, other]


@pytest.mark.parametrize("style", ["by name", "by position"])
def test_a_pick_runs_only_where_the_tactics_function_lists_it(style):
    log, listings = [], []

    def listed(x):
        listings.append(len(x))
        return ["slow", "fast"] if len(x) % 2 == 0 else ["odd"]

    @tunable(listed if style == "by name" else lambda a, b: listed(b), dynamic={"x": 0})
    def scale(factor, x, *, tactic):
        spend(tactic, log)
        return x * factor

    tuned(scale, 2.0, rows(8))
    log.clear()
    for count in (6, 7, 1, 10):
        scale(2.0, rows(count))
    assert log == ["fast", "odd", "odd", "slow"]
    listings.clear()
    scale(2.0, rows(6))
    assert not listings


def test_every_way_of_passing_arguments_has_one_key():
    @slow_or_fast(name="op", key_ignore="layer")
    def mix(x, /, y, bias=None, *rest, scale=1.0, mode="sum", dtype=torch.float32, layer=0, tactic="slow"):
        spend(tactic)
        return ((x + y + sum(rest) + (0 if bias is None else bias)) * scale).to(dtype)

    x = rows(2)
    tuned(mix, x, x)
    assert torch.equal(mix(x, y=x, scale=1.0, layer=5), 2 * x)
    assert torch.equal(mix(x, x, None, dtype=torch.float32, mode="sum"), 2 * x)
    assert (stats().hits, stats().misses) == (3, 0)
    assert torch.equal(mix(x, x, x, x, x), 5 * x)
    mix(x, x, mode="other"), mix(x, x, dtype=torch.float64)
    with torch.autocast("cpu"):
        mix(x, x)
    assert stats().misses == 4
    with pytest.raises(TypeError, match=r"mix\(\): missing a required argument: 'y'"):
        mix(x)
    with pytest.raises(ValueError, match=r"no tactic 'fats': use one of \['slow', 'fast'\]"):
        mix(x, x, tactic="fats")


def test_a_dimension_is_linked_across_optional_tensors_and_lists():
    @slow_or_fast(name="op", dynamic={"mask": -1, "parts": 0})
    def total(mask, parts, *, tactic):
        spend(tactic)
        return sum(parts) if mask is None else sum(parts) * mask[0, :, None]

    tuned(total, None, [rows(2), rows(2, 1)])
    assert shapes() == [((), (1, 4), (1, 1)), ((), (2, 4), (2, 1))]
    disttune.AutoTuner.get().clear_cache()
    assert torch.equal(tuned(total, torch.ones(1, 2), (rows(2),)), rows(2))
    assert shapes() == [((1, 1), (1, 4)), ((1, 2), (2, 4))]
    assert torch.equal(total(torch.ones(1, 2), (rows(2, 3),)), rows(2, 3))
    assert (stats().misses, stats().failures) == (1, 0)
    with pytest.raises(ValueError, match=r"dimension 0 of 'parts' as dynamic, but that has shape \[\]"):
        total(None, [torch.tensor(1.0)])


Pair = collections.namedtuple("Pair", "first second")
CONTAINERS = {
    "dict": (lambda x: {"count": 1, "x": x}, lambda state: state["x"]),
    "named tuple": (lambda x: Pair(None, x), lambda state: state.second),
    "nested": (lambda x: [(1, x)], lambda state: state[0][1]),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_the_tensors_in_any_container_are_in_the_key(path, kind):
    (pack, unpack), log = CONTAINERS[kind], []

    @slow_or_fast(mutates="state")
    def double(state, *, tactic):
        spend(tactic, log)
        unpack(state).mul_(2)

    with disttune.autotune(cache_path=path):
        double(pack(x := rows(2)))
    assert torch.equal(x, 2 * rows(2))
    restart()
    with disttune.autotune(False, path):
        double(pack(rows(2))), double(pack(rows(3))), double(pack(rows(2).double()))
    assert log[-3:] == ["fast", "slow", "slow"]


def test_config_fields_take_argument_names():
    seen = set()

    @tunable(
        ["slow", "fast", "idle"],
        name="op",
        dynamic={"x": 0},
        constraint_specs=[("out", 0, lambda shapes: 2 * shapes[0][0])],
        tensor_initializers={"x": lambda shape, dtype, device: torch.full(shape, 3.0)},
        mutates=("out",),
        scratch="work",
        tune_max_num_tokens=2,
        distributed_tuning_strategy="independent",
    )
    def twice(x, out, *, work, tactic):
        Clock.spend({"slow": SLOW, "fast": 2 * FAST, "idle": FAST}[tactic])
        seen.add((len(x), len(out), x[0, 0].item()))
        work.fill_(len(tactic))
        if tactic != "idle":
            out.add_(torch.cat([x, x]))

    out = torch.zeros(6, 4)
    assert tuned(twice, rows(3), out, work=torch.zeros(1)) is None
    assert torch.equal(out, rows(6))
    assert seen >= {(1, 2, 3.0), (2, 4, 3.0), (3, 6, 1.0)}  # the check also varies the values
    assert {sizes[:2] for sizes in seen} == {(1, 2), (2, 4), (3, 6)}
    assert [(entry.tactic, entry.strategy) for entry in entries()] == [("fast", "independent")] * 2


@pytest.mark.parametrize("own", [None, "broadcast"])
def test_the_strategy_is_the_function_s_own_or_else_the_block_s_or_else_parallel(own):
    add = slow_or_fast(name="op", distributed_tuning_strategy=own)(lambda x, tactic: x + 1)
    for asked in "independent", None, "merge":
        disttune.AutoTuner.get().clear_cache()
        with disttune.autotune(strategy=asked), disttune.autotune():
            add(rows(2)), disttune.ops.linear(rows(1), rows(1))
        assert [entry.strategy for entry in entries()] == [own or asked or "parallel"]
        assert [entry.strategy for entry in entries("disttune::linear")] == [asked or "independent"]


def test_specs_take_argument_names():
    @slow_or_fast(
        dynamic_tensor_specs=[disttune.DynamicTensorSpec(("x", "y"), (0, 0), (1, 2))],
        constraint_specs=[disttune.ConstraintSpec("out", 0, lambda shapes: 2 * shapes[1][0])],
        mutates="out",
        name="op",
    )
    def join(out, x, y, *, tactic):
        spend(tactic)
        torch.cat([x, y], out=out)

    tuned(join, rows(6), rows(3), rows(3))
    assert [shape[1:] for shape in shapes()] == [((count, 4),) * 2 for count in (1, 2, 3)]
    assert {entry.tactic for entry in entries()} == {"fast"}


def plain(x, *, tactic):
    return x


class Layer:
    def method(self, x, *, tactic): ...


BAD = {
    r"write @tunable\(tactics=": lambda: tunable(plain),
    "at least one tactic": lambda: tunable([])(plain),
    "first item is the default, not 'ab'": lambda: tunable("ab")(plain),
    "first item is the default, not {": lambda: tunable({1, 2})(plain),
    "can't hold a object": lambda: tunable([object()])(plain),
    "tactics must take the arguments of plain": lambda: tunable(lambda a, b: [1])(plain),
    "tactics function of plain must return a list": lambda: tunable(lambda x: None)(plain)(rows(1)),
    "takes the tactic by keyword": lambda: tunable([1])(lambda x: x),
    r"can't take \*\*options": lambda: tunable([1])(lambda x, tactic, **options: x),
    "method is a method": lambda: tunable([1])(Layer.method),
    "decorates a Python function": lambda: tunable([1])(Layer),
    "dynamic names 'y', but the arguments of plain are x": lambda: tunable([1], dynamic={"y": 0})(plain),
    "dynamic must map": lambda: tunable([1], dynamic=["x"])(plain),
    "give 'x' one dimension": lambda: tunable([1], dynamic={"x": "rows"})(plain),
    "mutates names 'tactic'": lambda: tunable([1], mutates=["tactic"])(plain),
    "no option 'timeout'": lambda: tunable([1], timeout=3)(plain),
    "timeout_s must be a positive": lambda: tunable([1], timeout_s=0)(plain),
    "name must be a string": lambda: tunable([1], name=""),
    "register_fake takes a function": lambda: tunable([1])(plain).register_fake(None),
}


@pytest.mark.parametrize("message", BAD)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message]()


MODULE = """
import torch
from tests.integrations.tunable.ops import slow_or_fast, spend

@slow_or_fast()
def kept(x, *, tactic):
    spend(tactic)  # {comment}
    return x + 1

@slow_or_fast()
def edited(x, *, tactic):
    spend(tactic)
    return x + {amount}
"""


def test_an_edit_invalidates_that_function_only(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "edited_ops.py").write_text(MODULE.format(comment="old", amount=1))
    module = importlib.import_module("edited_ops")
    tuned(lambda: (module.kept(rows(1)), module.edited(rows(1))))
    (tmp_path / "edited_ops.py").write_text("\n\n" + MODULE.format(comment="newer", amount=2))
    importlib.reload(module)
    del sys.modules["edited_ops"]
    module.kept(rows(1)), module.edited(rows(1))
    assert (stats("edited_ops.kept").misses, stats("edited_ops.edited").misses) == (0, 1)


def test_a_function_without_a_source_file_is_versioned_too():
    def define(amount):
        names = {}
        exec(MODULE.format(comment="", amount=amount), names)
        return names["edited"]

    tuned(define(1), rows(1))
    define(1)(rows(1))
    assert (stats("edited").hits, stats("edited").misses) == (2, 0)
    assert torch.equal(define(2)(rows(1)), rows(1) + 2)
    assert stats("edited").misses == 1


SCRIPT = """
import os, pathlib, torch, disttune
from tests.tuner.scripted import Clock

@disttune.tunable(["plain"])
def inner(x, *, tactic):
    return x + 1

@disttune.tunable(lambda x: ["plain", "quick"], timeout_s=60)
def outer(x, *, tactic):
    Clock.take(0.02 * (tactic == "plain"))
    pathlib.Path(__file__).with_name(f"{os.getpid()}.pid").touch()
    return inner(x, tactic="plain")

if __name__ == "__main__":
    outer(torch.ones(2, requires_grad=True) * 2).sum().backward()
"""


def test_a_script_is_tuned_in_isolation_under_the_name_that_importing_it_gives(tmp_path, path, monkeypatch):
    package = tmp_path / "tuned_package"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "disttune.tune", "--cache", path, package / "script.py"]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    assert "'quick'" in done.stdout
    assert len(list(package.glob("*.pid"))) == 2

    monkeypatch.syspath_prepend(tmp_path)
    outer = importlib.import_module("tuned_package.script").outer
    with disttune.autotune(False, path, strict=True):
        assert torch.equal(outer(torch.ones(2)), torch.full((2,), 2.0))
    assert stats("tuned_package.script.outer").hits == 1


def test_eager_use_imports_no_compiler():
    source = """
import sys, disttune.integrations
assert "torch" not in sys.modules
import torch
same = disttune.tunable([1])(lambda x, tactic: x)
same(torch.ones(1)), disttune.ops.linear(torch.ones(1, 1), torch.ones(1, 1))
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", source], cwd=ROOT, check=True, timeout=200)
