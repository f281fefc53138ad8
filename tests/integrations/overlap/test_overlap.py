"""A key's first launch goes on with the default, and its race comes later."""

import gc
import os
import weakref

import pytest
import torch
import triton

from disttune import AutoTuner, autotune
from disttune.cache import decode_tactic, read_cache
from disttune.integrations.triton import install, uninstall
from disttune.integrations.triton.snapshot import Snapshot
from disttune.selection.deferral import extremes
from disttune.session import deferred
from disttune.timing.compile_pool import CompilePool
from tests.integrations.overlap import program
from tests.integrations.overlap.program import BLOCKS, SIZE, compilations, launch, make_kernel, tensors
from tests.isolation.processes import wait_until

FIRST = BLOCKS[0]


@pytest.fixture(autouse=True)
def cache(driver_variables, fresh_tuner, monkeypatch, tmp_path):
    """Triton's, which is empty."""
    for name, value in (driver_variables | {"TRITON_CACHE_DIR": str(tmp_path / "triton")}).items():
        monkeypatch.setenv(name, value)
    program.set_up(monkeypatch.setattr)
    install()
    yield tmp_path / "triton"
    uninstall()
    if program.DEVICE == "cpu":
        vars(triton.runtime.driver).update(_default=None, _active=None)


def picks():
    return [decode_tactic(entry.tactic)["BLOCK"] for entry in AutoTuner.get().state.table.all()]


def test_the_first_launch_goes_on_while_others_compile_and_the_next_has_the_pick(cache):
    kernel, (x, out) = make_kernel(), tensors()
    with autotune():
        assert launch(kernel, x, out) == FIRST and not picks()
        assert torch.equal(out, 1 + 2 * x)
        wait_until(lambda: len(compilations(cache)) == len(BLOCKS))
        assert [launch(kernel, x, out)] == picks() != [FIRST]
        assert torch.equal(out, 1 + 4 * x)
    blocks, processes = zip(*compilations(cache), strict=True)
    assert blocks == BLOCKS and os.getpid() not in processes[1:-1]
    (stats,) = AutoTuner.get().stats.values()
    assert (stats.tuned, stats.hits, stats.misses) == (1, 2, 0)


def test_a_key_that_is_launched_once_is_tuned_on_what_it_had_then(cache, tmp_path):
    size, scale = SIZE, 2
    kernel, (x, out) = make_kernel(heuristics={"SCALE": lambda _: scale}), tensors()
    with autotune(cache_path=tmp_path / "cache.json"):
        kernel[lambda meta: (triton.cdiv(size, meta["BLOCK"]),)](x, out, size)
        freed, size, scale = weakref.ref(x.untyped_storage()), None, 0
        del x
        out.fill_(7)
        gc.collect()
        assert freed() is None and not picks()
    (entry,) = read_cache(tmp_path / "cache.json")
    assert entry.evidence.verified and entry.evidence.listed == len(BLOCKS) and not entry.evidence.failures
    assert [config.kwargs["BLOCK"] for config in kernel.cache.values()] == picks() != [FIRST]
    assert (out == 7).all() and [vars(kernel)["best_config"]] == list(kernel.cache.values())
    assert [block for block, _ in compilations(cache)] == list(BLOCKS)


def test_the_copies_overlap_and_are_aligned_as_the_arguments_were(cache, monkeypatch):
    whole, seen, restored = tensors(2 * SIZE + 1)[0], [], Snapshot.restored
    monkeypatch.setattr(Snapshot, "restored", lambda self: seen.append(restored(self)) or seen[-1])
    before = whole.clone()
    with autotune():
        launch(make_kernel(), whole[1 : SIZE + 1], whole[SIZE + 1 :])
    x, out, _ = seen[0].args
    assert out.data_ptr() - x.data_ptr() == 4 * SIZE and torch.equal(torch.cat([x, out]), before[1:])
    assert len(compilations(cache)) == len(BLOCKS)


@pytest.mark.parametrize("scales", [(3,), (3, 3)])
def test_a_wrong_first_configuration_never_runs_for_the_program(scales):
    x, out = tensors()
    with autotune():
        assert [launch(make_kernel(scales), x, out)] == picks()
    assert torch.equal(out, 1 + 2 * x)


def test_configurations_that_round_differently_do_not_take_turns(monkeypatch):
    close, picks_at_close = CompilePool.close, []
    monkeypatch.setattr(CompilePool, "close", lambda pool: (picks_at_close.append(picks()), close(pool)))
    kernel, (x, out), again = make_kernel(scales=(2 + 2**-21,)), tensors(), tensors()[1]
    with autotune():
        assert launch(kernel, x, out) == launch(kernel, x, again) != FIRST
    (entry,) = AutoTuner.get().state.table.all()
    assert torch.equal(out, again) and not entry.evidence.failures
    assert picks_at_close == [picks()], "its compilations weren't cut short"


def test_a_winner_outside_the_sample_that_rounds_differently_is_not_picked(monkeypatch):
    monkeypatch.setattr("disttune.selection.deferral.extremes", ends := lambda tactics: [min(tactics), max(tactics)])
    monkeypatch.setattr("disttune.integrations.triton.overlap.extremes", ends)
    kernel, (x, out), again = make_kernel(scales=(2, 2, 2 + 2**-21, 2 + 2**-21)), tensors(), tensors()[1]
    with autotune():
        assert launch(kernel, x, out) == FIRST and not picks()
        assert launch(kernel, x, again) not in (256, 512)
    assert torch.equal(out, again)


def test_the_default_is_the_first_that_compiles():
    kernel, (x, out) = make_kernel(scales=(0,)), tensors()
    with autotune():
        assert launch(kernel, x, out) == BLOCKS[1] and not picks()
    assert torch.equal(out, 1 + 2 * x) and len(picks()) == 1


def test_reset_to_zero_applies_to_the_first_launch_only():
    kernel, (x, out) = make_kernel(reset_to_zero=["out"]), tensors()
    with autotune():
        assert launch(kernel, x, out) == FIRST != launch(kernel, x, out)
    assert torch.equal(out, 4 * x)


def test_a_kernel_that_follows_addresses_is_raced_while_they_hold():
    x, out = tensors()
    with autotune():
        ran = launch(make_kernel(), x, torch.tensor([out.data_ptr()], device=x.device), BY_ADDRESS=True)
        assert [ran] == picks()
    assert torch.equal(out, 1 + 2 * x)


@pytest.mark.parametrize("reason", ["hook", "memory", "deterministic", "compiled", "switch"])
def test_a_launch_waits_for_its_race(reason, monkeypatch):
    kernel = make_kernel(**{"pre_hook": lambda *_, **__: None} if reason == "hook" else {})
    if reason == "memory":
        monkeypatch.setattr(deferred, "MOST_BYTES", 8 * SIZE - 1)
    elif reason == "deterministic":
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    elif reason == "compiled":
        make_kernel().warmup(*tensors(), SIZE, grid=(1,))
    elif reason == "switch":
        monkeypatch.setenv("DISTTUNE_NO_OVERLAP", "1")
    with autotune():
        assert [launch(kernel, *tensors())] == picks() != [FIRST]


def test_the_bound_is_on_all_waiting_races_together(monkeypatch):
    monkeypatch.setattr(deferred, "MOST_BYTES", 9 * SIZE)
    kernel = make_kernel()
    with autotune():
        assert launch(kernel, *tensors()) == FIRST != launch(kernel, *tensors(SIZE - 1))
        assert len(picks()) == 1
    assert len(picks()) == 2


def test_a_caller_that_reads_the_result_of_tuning_gets_it():
    kernel = make_kernel()
    with autotune():
        launch(kernel, *tensors())
        assert [kernel.best_config.kwargs["BLOCK"]] == picks() != [FIRST]


def test_saving_inside_the_block_has_the_pick(tmp_path):
    with autotune():
        assert launch(make_kernel(), *tensors()) == FIRST
        AutoTuner.get().profiling_cache.save_cache(tmp_path / "cache.json")
    assert len(read_cache(tmp_path / "cache.json")) == 1


def test_a_configuration_that_the_program_sets_meanwhile_stays():
    kernel = make_kernel()
    with autotune():
        launch(kernel, *tensors())
        (key,) = kernel.cache
        kernel.cache[key] = triton.Config({"BLOCK": 64})
        assert launch(kernel, *tensors()) == 64 and len(picks()) == 1


def test_no_room_at_the_next_launch_leaves_the_race_to_its_own_arguments(monkeypatch):
    def no_room(_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Snapshot, "restored", no_room)
    kernel = make_kernel()
    with autotune():
        assert launch(kernel, *tensors()) == FIRST
        assert [launch(kernel, *tensors())] == picks() != [FIRST]


@pytest.mark.parametrize(("end", "tuned"), [(KeyboardInterrupt(), 0), (SystemExit(1), 0), (SystemExit(0), 1)])
def test_a_block_that_fails_drops_its_races(end, tuned):
    with pytest.raises(type(end)), autotune():
        assert launch(make_kernel(), *tensors()) == FIRST
        raise end
    assert len(AutoTuner.get().profiling_cache) == tuned


def test_a_forked_child_leaves_the_race_to_its_parent():
    with autotune():
        launch(make_kernel(), *tensors())
        if not (child := os.fork()):
            os._exit(len(AutoTuner.get().profiling_cache))
        assert os.waitpid(child, 0)[1] == 0
    assert len(picks()) == 1


def test_a_capture_begins_after_the_races():
    kernel, (x, out) = make_kernel(), tensors()
    with autotune():
        assert launch(kernel, x, out) == FIRST
        if not x.is_cuda:
            with pytest.raises(AttributeError, match="NoneType"):  # there is no graph without CUDA
                torch.cuda.CUDAGraph.capture_begin(None)
            assert len(picks()) == 1
            return
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = launch(kernel, x, out)
    graph.replay()
    assert [captured] == picks() != [FIRST] and torch.equal(out, 1 + 4 * x)


def test_the_sample_has_both_ends_of_every_option():
    tactics = [
        {"M": m, "N": n, "warps": w, "way": way} for m in (2, 1, 4) for n in (1, 2, 4) for w in (4, 8) for way in "ab"
    ]
    sample = [tactics[index] for index in extremes(dict(enumerate(tactics)))]
    assert sample[0] == tactics[0] and len(sample) == 3
    seen = {name: {tactic[name] for tactic in sample} for name in tactics[0]}
    assert seen == {"M": {1, 2, 4}, "N": {1, 4}, "warps": {4, 8}, "way": {"a", "b"}}
