"""How runners are launched and checked."""

import dataclasses
import types

import pytest
import torch

import disttune
from tests.integrations.flashinfer_takeover import no_cuda
from tests.integrations.flashinfer_takeover.ops import (
    CONFIG,
    ROWS,
    Double,
    arguments,
    choose,
    fi,
    on_cpu,  # noqa: F401
    restart,
    tuning,
)
from tests.tuner.scripted import FAST, SLOW, Clock


def test_every_field_of_the_config_is_accepted_and_inputs_are_built_as_flashinfer_does():
    class Packed(list):
        def __init__(self, items, rows):
            super().__init__(items)
            self.rows = rows

    class Strict(Double):
        def get_valid_tactics(self, inputs, profile):
            assert isinstance(profile, fi.OptimizationProfile)
            return super().get_valid_tactics(inputs, profile)

        def forward(self, inputs, tactic=-1, *, layer):
            x, _, ids, scales, weight, nothing, length = inputs
            assert inputs.rows == len(x) == len(ids) == len(scales) // 2
            assert ids.max() < 3 and (nothing, length, layer) == (None, 5, 1) and fi.is_in_profile_measurement()
            assert weight.shape == (3,)
            super().forward(inputs, tactic)

    def refuse(*_):
        raise AssertionError("FlashInfer doesn't initialize an input whose size is fixed")

    fields = {
        "dynamic_tensor_specs": (dataclasses.replace(ROWS, input_idx=(0, 1, 2, 5), dim_idx=(0, 0, 0, 0)),),
        "constraint_specs": (fi.ConstraintSpec(3, 0, lambda shapes: 2 * shapes[0][0]),),
        "tensor_initializers": ((2, lambda shape, dtype, device: torch.arange(shape[0]) % 3), (4, refuse)),
        "inputs_pre_hook": lambda inputs: Packed(inputs, len(inputs[0])),
        "use_cold_l2_cache": True,
        "use_cuda_graph": True,
        "cuda_graph_profile_replays": 2,
        "profiling_repeat": 5,
        "use_cold_l2_graph_replay": True,
        "cold_chain_launches": 2,
        "value_aware_input_indices": (2,),
        "profile_arena_input_indices": (0, 2),
        "use_cuda_graph_individual_timing": True,
    }
    assert fields.keys() == {field.name for field in dataclasses.fields(fi.TuningConfig)}
    config, weight = fi.TuningConfig(**fields), torch.randn(3)
    with tuning():
        inputs = [*arguments(), torch.full((8,), 99), torch.randn(16), weight, None, 5]
        assert choose(Strict(), inputs, config, layer=1) == 2
    inputs = [*arguments(3), torch.full((3,), 99), torch.randn(6), weight, None, 77]
    assert choose(Strict(), inputs, config, layer=2) == 2


def test_trials_leave_the_callers_tensors_and_random_numbers_alone():
    class Accumulate(Double):
        def forward(self, inputs, tactic=-1, do_preparation=False):
            super().forward(inputs, tactic)
            inputs[2].add_(1)

    inputs = [*arguments(), torch.randn(5)]
    before, state = [value.clone() for value in inputs], torch.get_rng_state()
    with tuning():
        assert choose(Accumulate(), inputs) == 2
    assert all(map(torch.equal, inputs, before)) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("is_wrong", [lambda rows: True, lambda rows: rows % 2], ids=["always", "at odd sizes"])
def test_a_wrong_tactic_loses(is_wrong):
    class Wrong(Double):
        def forward(self, inputs, tactic=-1):
            super().forward(inputs, tactic)
            if tactic == 2 and is_wrong(len(inputs[0])):
                inputs[1][-1] = 0

    with tuning():
        assert choose(Wrong()) == -1


@pytest.mark.parametrize(("size", "pick"), [(1 << 20, 2), (64, -1)], ids=["workspace", "too small for one"])
def test_a_workspace_isnt_compared(size, pick):
    class SplitK(Double):
        def forward(self, inputs, tactic=-1):
            super().forward(inputs, tactic)
            inputs[2].resize_(size + 8 * (tactic == 2 and size > 64))[:8] = tactic + 2  # a backend may grow it

    keep_out_of_key = fi.ConstraintSpec(2, 0, lambda shapes: shapes[2][0])
    config = dataclasses.replace(CONFIG, constraint_specs=(keep_out_of_key,))
    with tuning():
        assert choose(SplitK(), [*arguments(), torch.zeros(size, dtype=torch.uint8)], config) == pick


def test_a_runner_is_prepared_for_every_size_that_it_runs_and_also_when_served(path):
    class Buffered(Double):
        def forward(self, inputs, tactic=-1, do_preparation=False):
            if do_preparation:
                self.buffer = torch.empty_like(inputs[0])
                return
            if tactic != -1 and self.buffer.shape != inputs[0].shape:
                overruns.append(inputs[0].shape)
            super().forward(inputs, tactic)

    overruns = []
    for block in (tuning(path), disttune.autotune(False, cache_path=path, strict=True)):
        restart()
        runner = Buffered()
        with block, fi.autotune():
            assert choose(runner) == 2
        runner(arguments(), tactic=choose(runner))
        assert choose(runner) == 2  # although its hash has changed
    assert not overruns and not no_cuda.own_timings


def test_what_a_preparation_writes_doesnt_pass_for_a_tactics_result():
    class Lazy(Double):
        def forward(self, inputs, tactic=-1, do_preparation=False):
            super().forward([inputs[0], inputs[1].clone()] if tactic == 2 and len(inputs[0]) % 2 else inputs, tactic)

    with tuning():
        assert choose(Lazy()) == -1


def test_precompiling_takes_the_place_of_preparation():
    class Compiled(Double):
        def schedule_precompile(self, inputs, profiles, tactic_filter):
            events.append(len(profiles))

        def precompile_tactics(self, inputs, tactics, profile, **kwargs):
            events.append(tactics)
            return True

        def forward(self, inputs, tactic=-1, do_preparation=False):
            assert not do_preparation
            super().forward(inputs, tactic)

    events = []
    with tuning():
        assert choose(Compiled()) == 2
    assert events[:2] == [2, [0, 1, 2, 3]]


def test_no_trial_is_larger_than_flashinfers_would_be():
    class Sized(Double):
        def forward(self, inputs, tactic=-1):
            sizes.add(len(inputs[0]))
            super().forward(inputs, tactic)

    sizes = set()
    with disttune.autotune(), fi.autotune(tuning_buckets=(6,)):
        assert choose(Sized(), arguments(5)) == 2
    assert max(sizes) == 6 and choose(Sized(), arguments(8)) == 2


def test_isolation_is_declined(caplog):
    disttune.AutoTuner.get().state.isolate_s = 5
    with tuning():
        assert choose(Double()) == 2
    assert "runs in this process" in caplog.text


def test_flashinfers_own_fp8_gemm(path, monkeypatch):
    """Its op, config and runner are the real ones. Only the compiled cuBLASLt module is stood in for."""
    from flashinfer.gemm import gemm_base

    def run(a, b, out, scale_a, scale_b, workspace, algorithm, bias):
        number = 0 if algorithm is None else int(algorithm[0])
        ran.append(number)
        Clock.spend({3: FAST, 4: 2 * FAST}.get(number, SLOW))
        workspace[:4] = number
        out.copy_((a.float() * scale_a) @ (b.float() * (1 if number == 3 else scale_b)))
        return 1

    def list_algorithms(*arguments):
        arguments[6].zero_().view(-1, 64)[:4, 0] = torch.arange(1, 5)
        return 4

    module = types.SimpleNamespace(
        bmm_fp8=lambda *arguments: run(*arguments[:-1], None, None),
        bmm_fp8_run_with_descriptor=run,
        bmm_fp8_get_algos=list_algorithms,
    )
    monkeypatch.setattr(gemm_base, "gen_gemm_module", lambda: types.SimpleNamespace(build_and_load=lambda: module))
    monkeypatch.setattr(gemm_base, "get_gemm_module", gemm_base.get_gemm_module.__wrapped__)  # uncached
    monkeypatch.setattr(gemm_base, "get_compute_capability", lambda device: (9, 0))
    weight, one = torch.randn(1, 16, 32).to(torch.float8_e4m3fn).mT, torch.tensor(1.0)
    workspace, ran = torch.zeros(1 << 20, dtype=torch.uint8), []

    def multiply(rows):
        x, out = torch.randn(1, rows, 32).to(torch.float8_e4m3fn), torch.empty(1, rows, 16, dtype=torch.bfloat16)
        gemm_base.fp8_gemm_sm100(x, weight, one.clone(), one.clone(), out, workspace, ["cublas"])
        torch.testing.assert_close(out, (x.float() @ weight.float()).bfloat16())

    for block, rows in ((tuning(path), 4), (disttune.autotune(False, cache_path=path, strict=True), 3)):
        restart()
        ran.clear()
        with block:
            multiply(rows)
        assert ran[-1] == 4  # 3 is faster, but ignores a scale that happens to be 1
    assert ran == [4]
