"""Kernels under `@triton.autotune`, in one process."""

import threading

import pytest
import torch
import triton
from triton.runtime.autotuner import Autotuner

from disttune import AutoTuner, autotune
from disttune.cache import Environment
from disttune.integrations.triton import install, uninstall
from tests.cli.files.caches import succeed
from tests.integrations.triton_takeover import kernels
from tests.integrations.triton_takeover.kernels import (
    DEVICE,
    FAST,
    SIZE,
    SLOW,
    added,
    blocks,
    config,
    grid,
    ramp,
    tuned,
)
from tests.tuner.scripted import Clock, entries, evidence, restart, stats, stored, warnings_in

pytestmark = [pytest.mark.usefixtures("taken_over"), *([pytest.mark.gpu] if DEVICE == "cuda" else [])]

ADD, SCALE, SUMS = (f"triton::{kernels.__name__}.{name}" for name in ("add", "scale", "partial_sums"))


def block_of(kernel):
    return kernel.best_config.kwargs["BLOCK"]


def test_a_kernel_is_tuned_verified_stored_and_served_and_applied_once(path):
    kernel = tuned(kernels.add)
    with autotune(cache_path=path):
        assert added(kernel) and added(kernel)
    assert kernel.best_config is kernel.configs[1] and list(kernel.cache.values()) == [kernel.best_config]
    assert evidence(ADD).verified and stats(ADD).tuned == 1
    assert [entry["tactic"] for entry in stored(path)] == [{"dict": {"BLOCK": 128, "num_warps": 4, "num_stages": 3}}]
    restart()
    kernel = tuned(kernels.add, blocks(best=256))
    with autotune(False, path, strict=True):
        assert added(kernel) and added(kernel)
    assert (block_of(kernel), stats(ADD).hits, stats(ADD).samples) == (128, 2, 0)


def test_entries_have_tritons_key_and_no_shapes():
    kernel = tuned(kernels.add)
    with autotune():
        assert added(kernel) and added(kernel, 100) and added(kernel, dtype=torch.float16)
        kernel[grid](ramp(999), ramp(999), n=100)
    keys = ["n=256 float32*2", "n=100 float32*2", "n=256 float16*2"]
    assert [entry.key.options for entry in entries(ADD)] == [f"key={key!r}" for key in keys]
    ours = list(kernel.cache)
    uninstall()
    theirs = tuned(kernels.add, restore_value=["Y"])
    assert added(theirs) and added(theirs, 100) and added(theirs, dtype=torch.float16) and list(theirs.cache) == ours


def test_a_miss_goes_to_tritons_tuner_and_is_counted_and_can_be_tuned_later(caplog):
    kernel = tuned(kernels.add, restore_value=["Y"])
    assert added(kernel) and added(kernel)
    assert (block_of(kernel), len(kernel.configs_timings)) == (64, 3)
    assert stats(ADD).miss_shapes == {((SIZE,), (SIZE,)): 2} and len(warnings_in(caplog)) == 1
    with pytest.raises(RuntimeError, match="no tuned tactic"), autotune(False, strict=True):
        added(kernel)
    with autotune():
        assert added(kernel) and block_of(kernel) == 128
    AutoTuner.get().clear_cache()
    assert added(kernel) and (block_of(kernel), stats(ADD).misses) == (128, 4)  # Triton never tunes a key twice
    kernel.cache.clear()
    assert added(kernel) and block_of(kernel) == 64


def test_a_miss_names_what_changed():
    with autotune():
        assert added(tuned(kernels.add))
    calls = {
        "changed candidates: the kernel's configurations": lambda: added(tuned(kernels.add, blocks(sizes=(64, 128)))),
        "another dtype": lambda: added(tuned(kernels.add), dtype=torch.float16),
        "never tuned for this Triton key": lambda: added(tuned(kernels.add), 100),
    }
    for reason, call in calls.items():
        with pytest.raises(RuntimeError, match=reason), autotune(False, strict=True):
            call()


def test_a_pin_holds_for_other_keys_and_lists_as_long_as_it_is_listed(path):
    with autotune(cache_path=path):
        assert added(tuned(kernels.add))
    for typed, block in ("default", 32), ("{'num_warps': 4, 'BLOCK': 256, 'num_stages': 3}", 256):
        succeed("pin", path, ADD, typed)
        for tunes in (True, False):
            restart()
            kernel = tuned(kernels.add, blocks(sizes=(32, 128, 256)))
            with autotune(tunes, path, retune=True, strict=True):
                assert added(kernel, 100) and added(kernel, 100)
            assert (block_of(kernel), stats(ADD).samples) == (block, 0)
    with pytest.raises(RuntimeError, match="can't be used: the kernel has no such"), autotune(False, strict=True):
        added(tuned(kernels.add, blocks(sizes=(64, 128))))


def test_a_spent_budget_takes_the_first_configuration_and_a_skipped_kernel_goes_to_triton():
    kernel = tuned(kernels.add, restore_value=["Y"])
    with autotune(budget_s=0):
        assert added(kernel) and block_of(kernel) == 64 and not hasattr(kernel, "configs_timings")
    with autotune(skip_ops=[ADD]):
        assert added(kernel, 100) and len(kernel.configs_timings) == 3


def test_it_can_be_undone_even_under_another_librarys_wrapper(monkeypatch):
    kernel, ours = tuned(kernels.add, restore_value=["Y"]), Autotuner.run
    with autotune():
        assert added(kernel) and block_of(kernel) == 128
        with monkeypatch.context() as library:
            library.setattr(Autotuner, "run", lambda *args, **kwargs: ours(*args, **kwargs))
            uninstall()
            assert added(kernel) and block_of(kernel) == 128
            assert added(kernel, 100) and block_of(kernel) == 64
            install()
            assert added(kernel, 200) and block_of(kernel) == 128
    uninstall()
    assert Autotuner.run is ours.__wrapped__


def test_pruning_is_honoured():
    def in_bounds(configs, named, **kwargs):
        return [c for c in configs if c.kwargs["BLOCK"] <= len(named["X"]) and c.kwargs["BLOCK"] != 128]

    prune = {"early_config_prune": in_bounds, "perf_model": lambda BLOCK, **_: -BLOCK, "top_k": 2}
    kernel = tuned(kernels.add, blocks(256, (16, 32, 64, 128, 256)), prune_configs_by=prune)
    with autotune():
        kernel[grid](ramp(), ramp(), 8)
    assert sorted(finalist.tactic["dict"]["BLOCK"] for finalist in evidence(ADD).finalists) == [64, 256]


def test_a_loaded_pick_that_is_pruned_for_these_arguments_is_not_launched(path):
    def launch(size):
        prune = {"early_config_prune": lambda configs, named, **_: configs[:: 256 // len(named["X"])]}
        kernel = tuned(kernels.add, prune_configs_by=prune)
        kernel[grid](ramp(size), ramp(size), 8)
        return block_of(kernel)

    with autotune(cache_path=path):
        assert launch(256) == 128
    restart()
    with autotune(False, path):
        assert launch(128) == 64 and stats(ADD).misses == 1


@pytest.mark.parametrize("options", [{"reset_to_zero": ["Y"]}, {"restore_value": ["Y"]}, {}], ids=str)
def test_results_are_those_under_tritons_tuner_with_a_cold_and_a_warm_cache(path, options):
    for tunes in (True, False):
        restart()
        kernel, x, y = tuned(kernels.add, **options), ramp(), ramp()
        with autotune(tunes, path):
            kernel[grid](x, y, SIZE)
            kernel[grid](x, y, SIZE)
        assert torch.equal(y, x * (2 if "reset_to_zero" in options else 3)) and evidence(ADD).verified


def test_the_hooks_run_around_every_trial():
    calls = []

    def pre_hook(named, reset_only=False):
        calls.append("reset" if reset_only else "pre")
        assert named.keys() >= {"X", "Y", "n", "BLOCK", "num_warps"}

    def post_hook(named, exception):
        calls.append("post" if exception is None else "failed")

    kernel = tuned(kernels.add, blocks(sizes=(3, 64, 128)), pre_hook=pre_hook, post_hook=post_hook)
    with autotune():
        assert added(kernel) and added(kernel)
    *trials, last = calls
    assert set(trials[::2]) == {"pre"} and set(trials[1::2]) == {"post", "failed"} and last == "reset"
    # The first configuration doesn't compile, so the second is the reference.
    assert [failure.tactic["dict"]["BLOCK"] for failure in evidence(ADD).failures] == [3]
    assert evidence(ADD).verified


@pytest.mark.parametrize("outside", [True, False])
def test_heuristics_work_on_either_side(outside):
    heuristics = triton.heuristics({"FACTOR": lambda named: named["n"] // 64})
    kernel = heuristics(tuned(kernels.scale)) if outside else tuned(heuristics(kernels.scale))
    x, y = ramp(), ramp()
    with autotune():
        kernel[grid](X=x, Y=y, n=SIZE)
    assert torch.equal(y, 4 * x) and block_of(kernel.fn if outside else kernel) == 128 and evidence(SCALE).verified


def test_a_right_configuration_that_writes_other_partial_sums_wins(caplog):
    kernel, x, sums = tuned(kernels.partial_sums), ramp(), torch.zeros(4, device=DEVICE)
    with autotune():
        kernel[grid](x, sums, SIZE)
    assert sums.tolist() == [x[:128].sum(), x[128:].sum(), 0, 0]
    assert evidence(SUMS).verified and not evidence(SUMS).failures and not warnings_in(caplog)


def test_a_mismatch_rejects_a_configuration_with_the_references_kwargs():
    miscompiled = triton.heuristics({"FACTOR": lambda named: 3 if named["num_warps"] == 8 else 2})(kernels.scale)
    kernel = tuned(miscompiled, [config(2 * SLOW, 2, BLOCK=64), config(SLOW, 4, BLOCK=64), config(FAST, 8, BLOCK=64)])
    x, y = ramp(), ramp()
    with autotune():
        kernel[grid](x, y, SIZE)
    assert kernel.best_config.num_warps == 4 and torch.equal(y, 2 * x) and evidence(SCALE).verified
    assert [failure.kind for failure in evidence(SCALE).failures] == ["VerificationError"]


def test_no_trial_finds_a_lock_taken():
    state, seen, locks = torch.zeros(2, dtype=torch.int32, device=DEVICE), ramp(1), set()
    kernel = tuned(kernels.take_ticket, post_hook=lambda named, exception: locks.add(named["State"][0].item()))
    with autotune():
        kernel[grid](state, seen, SIZE)
    assert locks == {0} and state.tolist() == [0, 1]


def test_an_output_of_any_size_is_restored_also_behind_reinterpret(monkeypatch):
    monkeypatch.setattr("disttune.verify.guard.LARGE_BYTES", 0)
    x, y = ramp(), ramp()
    with autotune():
        tuned(kernels.add)[grid](x, triton.reinterpret(y.view(torch.int32), triton.language.float32), SIZE)
    assert torch.equal(y, 2 * x) and stats(ADD).tuned == 1


class Wrapping(Autotuner):
    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs)


class OwnLoop(Autotuner):
    def run(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        allowed = [config for config in self.configs if config.kwargs["BLOCK"] != 128]
        self.best_config = min(allowed, key=lambda config: self._bench(*args, config=config, **kwargs))
        return self.fn.run(*args, **kwargs, **self.best_config.all_kwargs())


class OwnBench(Autotuner):
    def _bench(self, *args, config, **kwargs):
        return [float("inf")] * 3 if config.kwargs["BLOCK"] == 128 else super()._bench(*args, config=config, **kwargs)


def test_a_subclass_that_calls_the_bases_run_is_taken_over():
    kernel = Wrapping(kernels.add, kernels.add.arg_names, blocks(), ["n"], None, None)
    with autotune():
        assert added(kernel)
    assert added(kernel) and (block_of(kernel), stats(ADD).tuned, stats(ADD).misses) == (128, 1, 0)


@pytest.mark.parametrize(("kind", "warnings"), [(OwnLoop, 0), (OwnBench, 1)])
def test_a_configuration_that_a_subclass_excludes_is_never_launched(kind, warnings, caplog):
    launched = set()
    recorded = triton.heuristics({"BLOCK": lambda named: launched.add(named["BLOCK"]) or named["BLOCK"]})(kernels.add)
    kernel = kind(recorded, recorded.arg_names, blocks(), ["n"], None, ["Y"], do_bench=kernels.steady_bench)
    with autotune():
        assert added(kernel) and added(kernel, 100)
    assert launched == {64, 256} and len(warnings_in(caplog)) == warnings


@pytest.mark.skipif(DEVICE == "cuda", reason="pretends to have two GPUs")
def test_each_model_of_gpu_has_its_own_pick(monkeypatch):
    gpu, costs = [0], {(0, 64): FAST, (1, 128): FAST}
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: gpu[0])
    monkeypatch.setattr("disttune.serving.call.environment_of", lambda device: Environment(f"model {gpu[0]}", ""))

    def spend(named):
        Clock.spend(costs.get((gpu[0], named["BLOCK"]), SLOW))

    kernel, used = tuned(kernels.add, [triton.Config({"BLOCK": size}, pre_hook=spend) for size in (64, 128)]), []
    with autotune():
        for gpu[0] in (0, 1, 0, 1, 0):
            assert added(kernel)
            used.append(block_of(kernel))
    assert used == [64, 128, 64, 128, 64] and stats(ADD).tuned == 2


def test_two_tuners_of_one_kernel_keep_their_own_entries():
    small, large = tuned(kernels.add, blocks(32, (16, 32))), tuned(kernels.add)
    with autotune():
        assert added(small) and added(large)
    assert added(small) and added(large) and (block_of(small), block_of(large)) == (32, 128)


def test_a_backward_kernel_is_tuned_on_another_thread():
    kernel, x, results = tuned(kernels.add), ramp().requires_grad_(), []
    x.register_hook(lambda grad: results.append((added(kernel), threading.current_thread())))
    # On CUDA, autograd has a thread of its own as well.
    thread = threading.Thread(target=(x * 2).sum().backward)
    with autotune():
        thread.start()
        thread.join(60)
    assert results[0][0] and results[0][1] is not threading.main_thread() and block_of(kernel) == 128


def test_mistakes_get_tritons_own_errors():
    with autotune():
        with pytest.raises(ValueError, match="Conflicting meta-parameters"):
            tuned(kernels.add)[grid](ramp(), ramp(), SIZE, BLOCK=64)
        with pytest.raises(Exception, match="power of 2"):
            added(tuned(kernels.add, blocks(sizes=(3, 5))))


def test_a_key_is_pruned_once_as_in_triton():
    prune = {"early_config_prune": lambda configs, named, **_: configs[: len(named["X"]) // 64]}
    kernel = tuned(kernels.add, prune_configs_by=prune)
    with autotune():
        kernel[grid](ramp(256), ramp(256), 8)
        assert added(tuned(kernels.add), 100)
        kernel[grid](ramp(64), ramp(64), 8)
    assert (block_of(kernel), stats(ADD).tuned) == (128, 2)


def test_a_loaded_pick_that_triton_refuses_is_a_miss():
    limit = [256]

    def fit(named):
        if named["BLOCK"] > limit[0]:
            raise triton.OutOfResources(named["BLOCK"], limit[0], "shared memory")
        return 2

    kernel, x, y = tuned(triton.heuristics({"FACTOR": fit})(kernels.scale)), ramp(), ramp()
    with autotune():
        kernel[grid](x, ramp(), SIZE)
    limit[0] = 64
    kernel[grid](x, y, SIZE)
    assert torch.equal(y, 2 * x) and (block_of(kernel), stats(SCALE).hits, stats(SCALE).misses) == (64, 1, 1)


def test_a_changed_list_of_configurations_is_tuned_anew_but_a_reordered_one_is_not():
    kernel = tuned(kernels.add)
    with autotune():
        assert added(kernel) and kernel.configs_timings[kernel.best_config][0] > 0
        kernel.configs.reverse()
        assert added(kernel) and (block_of(kernel), stats(ADD).tuned) == (128, 1)
        kernel.configs = blocks(32, (16, 32))
        assert added(kernel) and block_of(kernel) == 32


def test_a_hook_that_hides_the_writes_leaves_the_entry_unverified():
    saved = []
    kernel = tuned(
        kernels.add,
        pre_hook=lambda named, reset_only=False: saved.append(named["Y"].clone()),
        post_hook=lambda named, exception: named["Y"].copy_(saved.pop()),
    )
    with autotune():
        assert added(kernel)
    assert "a hook restores them" in evidence(ADD).unverified_because


@pytest.mark.parametrize(("wrong", "step", "warps"), [(1, 1, 8), (1, 2, 4), (SIZE, 1, 4)])
def test_a_few_quantised_results_may_be_off_by_one(wrong, step, warps):
    def perturb(named, exception):
        if named["num_warps"] == 8:
            named["Y"][:wrong] += step

    kernel = tuned(kernels.add, [config(SLOW, 4, BLOCK=64), config(FAST, 8, BLOCK=64)], post_hook=perturb)
    with autotune():
        kernel[grid](ramp(dtype=torch.int8) % 8, ramp(dtype=torch.int8) % 8, SIZE)
    assert kernel.best_config.num_warps == warps and evidence(ADD).verified


@pytest.mark.skipif(DEVICE != "cpu", reason="only the interpreter takes any number of warps")
def test_a_long_list_is_searched_from_its_first_configuration_under_a_limit():
    configs = [config(FAST + 20 * abs(warps - 90) + 500 * (size != 128), warps, BLOCK=size)
               for size in (64, 128, 256) for warps in range(1, 101)]  # fmt: skip
    kernel = tuned(kernels.add, configs)
    with autotune(max_trials=40):
        assert added(kernel)
    (entry,) = AutoTuner.get().state.table.all()
    assert (entry.evidence.listed, entry.evidence.tried) == (300, 40) and entry.evidence.verified and entry.complete
    assert entry.evidence.trials.rows[0].tactic["dict"].items() >= {"BLOCK": 64, "num_warps": 1}.items()
    assert kernel.best_config.kwargs["BLOCK"] == 128 and abs(kernel.best_config.num_warps - 90) <= 3
