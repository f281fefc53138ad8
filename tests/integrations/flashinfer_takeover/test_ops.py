"""FlashInfer's real tuner in this process, with runners that do what its own do."""

import contextlib
import dataclasses
import json
import types

import pytest
import torch

import disttune
from disttune.cache import read_cache
from disttune.integrations.flashinfer import uninstall
from disttune.serving.lookup import CacheMissError
from tests.cli.files.caches import succeed
from tests.integrations.flashinfer_takeover import no_cuda, package
from tests.tuner.scripted import FAST, SLOW, Clock

package.require()

from flashinfer import autotuner as fi  # noqa: E402

from disttune.integrations.flashinfer import naming  # noqa: E402

ROWS = fi.DynamicTensorSpec((0, 1), (0, 0), (4, 8), fi.make_bucket_mapper((4, 8), True))
CONFIG = fi.TuningConfig(dynamic_tensor_specs=(ROWS,))


@pytest.fixture(autouse=True)
def on_cpu(scripted, taken_over, monkeypatch):
    no_cuda.stand_in(monkeypatch.setattr)
    no_cuda.own_timings.clear()


class Double(fi.TunableRunner):
    """Writes twice its first input to its second."""

    def __init__(self, best=2):
        self.best = best

    def cost(self, tactic):
        return FAST if tactic == self.best else SLOW + 500 * tactic

    def get_valid_tactics(self, inputs, profile):
        return [0, 1, 2, 3]

    def forward(self, inputs, tactic=-1, **kwargs):
        Clock.spend(self.cost(tactic))
        torch.mul(inputs[0], 2, out=inputs[1])


def arguments(rows=8, dtype=torch.float32):
    return [torch.randn(rows, 16).to(dtype), torch.zeros(rows, 16, dtype=dtype)]


def choose(runner, inputs=None, config=CONFIG, **kwargs):
    return fi.AutoTuner.get().choose_one("op", [runner], config, inputs or arguments(), **kwargs)[1]


def search(runners, inputs):
    shapes = tuple(tuple(value.shape) for value in inputs)
    return fi.AutoTuner.get().search_cache("op", runners, shapes, CONFIG, inputs=inputs)[:3]


@contextlib.contextmanager
def tuning(path=None, **options):
    with disttune.autotune(cache_path=path, **options), fi.autotune():
        yield


def restart():
    disttune.AutoTuner._instance = fi.AutoTuner._instance = None


def samples():
    return disttune.AutoTuner.get().stats["flashinfer:op"].samples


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


class TimingOnly(Double):
    """As the runner of CUTLASS's MoE, which works in memory of its own and returns nothing."""

    def forward(self, inputs, tactic=-1):
        Clock.spend(self.cost(tactic))


def test_an_op_that_cant_be_checked_is_left_to_flashinfers_tuner(path, caplog):
    with tuning(path):
        assert choose(TimingOnly()) == choose(TimingOnly()) == 2
    assert choose(TimingOnly()) == 2 and len(no_cuda.own_timings) == 8
    assert caplog.text.count("'flashinfer:op'") == 1 and "left to FlashInfer's tuner where" in caplog.text
    restart()
    with disttune.autotune(False, cache_path=path, strict=True):
        assert choose(TimingOnly()) == -1
        with fi.autotune():
            assert choose(TimingOnly()) == 2
        assert choose(TimingOnly()) == 2 and search([TimingOnly()], arguments()) == (True, 0, 2)
    restart()
    succeed("pin", path, "flashinfer:op", "default")
    with disttune.autotune(False, cache_path=path), fi.autotune():
        assert choose(TimingOnly()) == -1


def test_a_bucket_with_a_wrong_tactic_isnt_left_to_it(path):
    class Partly(Double):
        def cost(self, tactic):
            return 2 * FAST if tactic == 1 else super().cost(tactic)

        def forward(self, inputs, tactic=-1):
            super().forward(inputs, tactic)
            inputs[1].add_(tactic == 2)
            if tactic == 1 and len(inputs[0]) % 2:  # a size that only the check tries
                raise torch.OutOfMemoryError

    with tuning(path):
        assert choose(Partly()) == -1
    assert all(entry.evidence.kept_default for entry in read_cache(path)) and not no_cuda.own_timings


def test_a_ranking_that_cant_be_checked_is_left_too():
    with tuning():
        assert fi.AutoTuner.get().rank_tactics("op", [TimingOnly()], CONFIG, arguments(), k=2) == [2, 0]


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


def test_layouts_and_dtypes_have_their_own_picks():
    class ByLayout(Double):
        def forward(self, inputs, tactic=-1):
            Clock.spend(FAST if tactic == inputs[0].is_contiguous() else SLOW)
            torch.mul(inputs[0], 2, out=inputs[1])

    transposed = [torch.randn(16, 8).T, torch.zeros(8, 16)]
    with tuning():
        assert (choose(ByLayout()), choose(ByLayout(), transposed)) == (1, 0)
    assert (choose(ByLayout()), choose(ByLayout(), transposed)) == (1, 0)
    # FlashInfer's key can't tell this call from those, and their picks were never checked for it.
    assert choose(ByLayout(), arguments(dtype=torch.float64)) == -1


def made_in_a_function(setting):
    class Made(Double):
        def forward(self, inputs, tactic=-1):
            return setting

    return Made()


class OwnHash(Double):
    def __init__(self, best, length):
        self.best, self.length = best, length

    def __hash__(self):
        return hash((type(self), id(self.best)))


class Arithmetic(Double):
    def __hash__(self):
        return hash(self.best) + 1


class WithExtras(Double):
    def get_cache_key_extras(self, inputs):
        return (inputs[0].ndim, frozenset("abc"))


def test_different_runners_have_different_names():
    settings = [1, 2, -1, -2, [1], [2], {"a": 1}, {"a": 2}, lambda: 1, Double(1), Double(2), torch.half, torch.float]
    settings.append(lambda: 2)
    runners = [kind(setting) for setting in settings for kind in (Double, WithExtras)]
    runners += [made_in_a_function(1), made_in_a_function(2), OwnHash([1], 0), OwnHash([2], 0)]
    runners += [Arithmetic(1), Arithmetic(2)]
    assert len({repr(naming.name_of(runner, arguments())) for runner in runners}) == len(runners)


def test_a_name_has_no_address_no_shard_and_nothing_that_the_hash_leaves_out():
    def sharded(rank):
        runner = Double([torch.randn(2), object()])
        runner.best.append(runner.best)
        runner.ep_rank, runner.plans_cache = rank, {rank: rank}
        return runner

    for one, other in [(sharded(0), sharded(1)), (OwnHash([1], 10), OwnHash([1], 20))]:
        assert hash(one) != hash(other)
        assert naming.name_of(one, arguments()) == naming.name_of(other, arguments())


def test_a_runner_with_extras_is_named_by_all_that_it_hashes_but_its_shard():
    class Hopper(WithExtras):
        """As FlashInfer's CuteDslFusedMoESm90Runner, whose number of experts is in no shape and not in its extras."""

        __module__ = "flashinfer.fused_moe.cute_dsl.sm90_tuner"

        def __init__(self, num_experts, local_expert_offset):
            self.num_experts, self.local_expert_offset = num_experts, local_expert_offset

        def __hash__(self):
            return hash((self.num_experts, self.local_expert_offset))

    first, second, larger = (naming.name_of(Hopper(*given), arguments()) for given in [(16, 0), (16, 8), (32, 0)])
    assert first == second != larger


def test_a_runner_whose_setting_changes_is_another_runner():
    runner = Double(1)
    with tuning():
        assert choose(runner) == 1
        runner.best = 3
        assert choose(runner) == 3
    assert [choose(Double(best)) for best in (1, 3, 2)] == [1, 3, -1]


def test_a_pick_is_validated_at_each_hit_and_the_blocklist_holds(tmp_path):
    class Choosy(Double):
        def validate_tactic(self, inputs, tactic):
            return bool(inputs[0][0, 0] != 42)

    with tuning():
        assert choose(Choosy()) == 2
    assert choose(Choosy(), [torch.full((8, 16), 42.0), torch.zeros(8, 16)]) == -1
    assert choose(Choosy()) == 2
    blocklist = fi.AutoTuner.get()._blocklist
    blocklist.save(str(tmp_path / "blocked.json"), {"op::Choosy": [2]})
    blocklist.load(str(tmp_path / "blocked.json"))
    assert choose(Choosy()) == -1


def test_a_bindings_arrays_are_served_as_tuples(path, caplog):
    class Array:
        def __init__(self, *items):
            self.items = items

        def __iter__(self):
            return iter(self.items)

    class Compound(Double):
        def get_valid_tactics(self, inputs, profile):
            return [Array(64, 1), Array(64, 2), object()]

        def forward(self, inputs, tactic=-1):
            super().forward(inputs, tactic if tactic == -1 else tactic[1])

    with tuning(path):
        assert choose(Compound()) == (64, 2)
    assert "has tactics that can't be stored" in caplog.text


def test_ops_that_look_before_they_choose_see_loaded_picks(path):
    class Optional(Double):
        def forward(self, inputs, tactic=-1):
            super().forward(inputs, tactic)
            return inputs[1]

    with tuning(path):
        fi.AutoTuner.get().choose_one("op", [Double(None), Optional()], CONFIG, arguments())
    restart()
    tuner = fi.AutoTuner.get()
    assert not tuner._has_tune_data("op") and not tuner.may_select_runner_class("Optional")
    with disttune.autotune(False, cache_path=path):
        assert tuner._has_tune_data("op") and tuner.may_select_runner_class("Optional")
        assert search([Double(None), Optional()], arguments(3)) == (True, 1, 2)
        assert search([Double(None), TimingOnly(), Optional()], arguments(3)) == (True, 2, 2)
        assert search([Double(None)], arguments(3)) == (False, 0, -1)


def test_picks_enter_flashinfers_own_cache_and_file(tmp_path):
    own_file = tmp_path / "flashinfer.json"
    with disttune.autotune(), fi.autotune(cache=str(own_file)):
        choose(Double())
    assert sum("'op', 'Double'" in key for key in json.loads(own_file.read_text())) == 2
    uninstall()
    with fi.autotune():
        assert choose(Double()) == 2
    assert not no_cuda.own_timings


def test_autotune_v2_gets_our_picks(tmp_path):
    import flashinfer

    with disttune.autotune(), flashinfer.autotune_v2(cache_root=str(tmp_path)):
        assert choose(Double()) == 2
    assert choose(Double()) == 2 and not no_cuda.own_timings


def test_a_ranking_is_stored_and_may_be_short(path):
    for is_restart in (False, True):
        restart()
        with tuning(path):
            rank = fi.AutoTuner.get().rank_tactics
            assert rank("op", [Double()], CONFIG, arguments(), k=2) == [2, 0]
            assert rank("op", [Double()], CONFIG, arguments(), k=9) == [2, 0, 1, 3]
        assert (samples() == 0) == is_restart and not no_cuda.own_timings


def test_only_calls_in_flashinfers_tuning_mode_are_tuned(path, caplog):
    with disttune.autotune(cache_path=path):
        assert choose(Double()) == choose(Double()) == -1
        with fi.autotune(skip_ops="op"):
            assert choose(Double()) == -1
    assert caplog.text.count("outside flashinfer.autotune()") == 1
    assert not disttune.AutoTuner.get().stats and not no_cuda.own_timings


def test_a_spent_budget_gives_the_default_and_a_hit():
    """MLA's wrapper raises if `search_cache` misses after `choose_one`."""
    with tuning(budget_s=0):
        assert choose(Double()) == -1
        assert search([Double()], arguments()) == (True, 0, -1)
    assert not no_cuda.own_timings and not fi.AutoTuner.get().profiling_cache


@pytest.mark.parametrize("reason", ["skipped", "collective", "serving"])
def test_what_is_left_to_flashinfers_tuner(path, reason):
    module = "flashinfer.comm.pcie_ipc_tuning" if reason == "collective" else __name__
    runner = type("Runner", (Double,), {"__module__": module})()
    with tuning(path, tune_mode=reason != "serving", skip_ops=["flashinfer:op"] * (reason == "skipped")):
        assert choose(runner) == 2
    assert choose(runner) == 2 and len(no_cuda.own_timings) == 8
    assert not path.exists() or not list(read_cache(path))


def test_strict_serving_raises_at_a_miss():
    with disttune.autotune(False, strict=True), pytest.raises(CacheMissError, match="flashinfer:op"):
        choose(Double())


def test_a_protocol_keeps_its_own_loop_and_its_calls_are_ours():
    class Protocol:
        def run(self, context):
            return fi.TuningResult((context.tuning_enabled, choose(Double())))

    with tuning():
        assert fi.AutoTuner.get().choose_with_protocol("layer", Protocol()) == (True, 2)
    assert not no_cuda.own_timings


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
