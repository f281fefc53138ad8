"""Guided searches of kernels that Triton really compiles."""

import os

import pytest
import torch
import triton

from disttune import AutoTuner, Space, autotune, tunable
from disttune.selection.deferral import Deferral
from disttune.timing import compiling
from disttune.triton_internals.compiler import Recipes
from tests.integrations.overlap import program
from tests.integrations.overlap.program import compilations, launch, make_kernel, tensors
from tests.integrations.overlap.test_overlap import cache  # noqa: F401

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def _three_threads(monkeypatch):
    monkeypatch.setattr(compiling, "compile_threads", lambda: 3)


def test_a_limit_holds_for_a_kernels_configurations_and_its_race_isnt_deferred(cache):
    kernel, (x, out) = make_kernel(), tensors()
    with autotune(max_trials=3):
        block = launch(kernel, x, out)
        (entry,) = AutoTuner.get().state.table.all()
    assert torch.equal(out, 1 + 2 * x) and entry.tactic["dict"]["BLOCK"] == block and entry.evidence.verified
    blocks, processes = zip(*compilations(cache), strict=True)
    assert len(blocks) == 3 and blocks[0] == program.BLOCKS[0] and os.getpid() not in processes


@pytest.mark.parametrize("trouble", [None, "workers die", "no forks"])
def test_a_space_is_compiled_once_in_other_processes_and_a_compilation_may_fail(cache, monkeypatch, trouble):
    if trouble == "no forks":
        monkeypatch.setenv("DISTTUNE_NO_OVERLAP", "1")
    if trouble == "workers die":
        monkeypatch.setattr(Recipes, "run", lambda *_: os._exit(1))
    kernel = triton.jit(program.accumulate, do_not_specialize=["n"])
    space = Space({"BLOCK": (4, 256, 512, 100), "unused": range(60)})  # a block must be a power of two

    @tunable(tactics=space, dynamic_tensor_specs=[("x", 0, (program.SIZE // 2,), lambda size: size)])
    def doubled(x, *, tactic):
        out = torch.empty_like(x).fill_(1)
        kernel[(triton.cdiv(len(x), tactic["BLOCK"]),)](x, out, len(x), BLOCK=tactic["BLOCK"])
        return out

    x, _ = tensors()
    with autotune(max_trials=24):
        assert torch.equal(doubled(x), 1 + 2 * x)
    entries = AutoTuner.get().state.table.all()
    assert len(entries) == 2 and all(e.tactic["dict"]["BLOCK"] in (256, 512) and e.evidence.verified for e in entries)
    assert all({failure.tactic["dict"]["BLOCK"] for failure in e.evidence.failures} == {100} for e in entries)
    blocks, processes = zip(*compilations(cache), strict=True)
    assert blocks == (4, 256, 512) and [process == os.getpid() for process in processes] == [True, *[bool(trouble)] * 2]


def test_a_compiler_pass_that_fails_in_a_worker_isnt_repeated_here(cache, monkeypatch):
    run = Recipes.run

    def failing(self, recipe):
        run(self, recipe)
        if (program.BLOCKS[0], os.getpid()) not in compilations(cache):
            raise RuntimeError("PassManager::run failed")

    monkeypatch.setattr(Recipes, "run", failing)
    with autotune(max_trials=3):
        launch(make_kernel(), *tensors())
    (entry,) = AutoTuner.get().state.table.all()
    assert {"PassManager::run failed"} == {failure.message for failure in entry.evidence.failures}


@pytest.mark.parametrize(
    ("count", "limits", "may_defer"),
    [
        (201, {}, True),
        (200, {"budget_s": 100}, True),
        (201, {"budget_s": 100}, False),
        (201, {"max_trials": 999}, False),
    ],
)
def test_a_long_list_isnt_compiled_in_the_background_under_a_limit_or_a_budget(
    cache, monkeypatch, count, limits, may_defer
):
    class DecidedError(Exception):
        pass

    def decided(self):
        raise DecidedError(is_allowed(self))

    is_allowed = Deferral.is_allowed.fget
    monkeypatch.setattr(Deferral, "is_allowed", property(decided))
    configs = [triton.Config({"BLOCK": 256}, num_stages=stages) for stages in range(count)]
    kernel = triton.autotune(configs, key=["n"])(triton.jit(program.accumulate))
    with pytest.raises(DecidedError, match=str(may_defer)), autotune(**limits):
        launch(kernel, *tensors())
