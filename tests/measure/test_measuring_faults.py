"""What goes wrong while other tuners measure. The cases that need CUDA are in test_gpu.py."""

import gc
import itertools
import os
import random
import sys
import weakref

import numpy as np
import pytest
import torch

from disttune import AutoTuner, DynamicTensorSpec, TuningConfig, autotune, next_positive_power_of_2
from disttune.timing import DeviceLostError
from tests.tuner.scripted import FAST, SLOW, Clock, Scripted, by_rows, entries, pick, restart, rows, stats, tune

pytestmark = pytest.mark.usefixtures("scripted")


@pytest.mark.parametrize("mutates", [(), (0,)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_in_place_op_is_applied_once_and_every_trial_starts_from_the_same_values(mutates, mode):
    starts = set()

    def add(inputs, tactic):
        starts.update(inputs[0].flatten().tolist())
        inputs[0].add_(1)

    with mode():
        runner, x = Scripted(body=add), torch.arange(16.0).view(4, 4) * 2
        tactic = tune(runner, [x], by_rows(mutates=mutates))
        runner([x], tactic=tactic)
    assert tactic == "fast" and starts == set(range(0, 32, 2)) and x.flatten().tolist() == list(range(1, 32, 2))


def test_expert_indexes_are_in_range_in_every_bucket():
    seen = set()

    def route(inputs, tactic):
        seen.update(inputs[0].flatten().tolist())
        return inputs[1][inputs[0]]

    tune(Scripted(body=route), [torch.tensor([[5, 7], [6, 5], [7, 6]]), rows(8)], by_rows((1, 2, 64, 1000)))
    assert seen == {5, 6, 7} and len(entries()) == 5 and stats().failures == 0


def test_a_seeded_program_has_the_same_random_state_with_a_cold_a_warm_and_no_cache(path):
    def draw(generator):
        return float(torch.rand(())), random.random(), np.random.rand(), float(torch.rand((), generator=generator))

    def program(tunes):
        restart()
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)
        generator = torch.Generator().manual_seed(1)
        config = by_rows(tensor_initializers=[(0, lambda shape, dtype, device: torch.randn(shape))])
        with autotune(tunes, path):
            pick(Scripted(body=lambda inputs, tactic, generator: draw(generator)), config=config, generator=generator)
        return draw(generator)

    assert program(True) == program(True) == program(False)


def test_a_ruined_context_stops_the_tuning_names_the_tactic_and_suggests_isolation():
    def body(inputs, tactic):
        if tactic == "ruinous":
            raise DeviceLostError("The CUDA context is ruined")
        return inputs[0] + 1

    runner = Scripted({"earlier": SLOW, "ruinous": FAST, "later": SLOW}, body)
    with pytest.raises(RuntimeError, match=r"'ruinous'.*--isolate"):
        tune(runner)
    assert "later" not in runner.launches and not entries() and stats().failures == 0


@pytest.mark.parametrize(("lucky", "unlucky"), list(itertools.product(range(1, 4), repeat=2)))
def test_the_best_wins_despite_a_rivals_lucky_sample_and_its_own_slow_one(lucky, unlucky):
    def odd_one_out(usual_us, odd_us, position):
        launches = itertools.count()
        return lambda inputs: odd_us if next(launches) == position else usual_us

    costs = {tactic: 1300 + 50 * tactic for tactic in range(20)}
    costs |= {"lucky": odd_one_out(2000, 200, lucky), "best": odd_one_out(1000, 3000, unlucky)}
    assert tune(Scripted(costs)) == "best"


def test_200_slow_compilations_and_a_budget_of_two_seconds_give_a_prompt_usable_result():
    compiled = set()

    def compile_once(inputs, tactic):
        Clock.spend(0 if tactic in compiled else 300_000)
        compiled.add(tactic)
        return inputs[0] + 1

    started_ns = Clock.now_ns
    with autotune(budget_s=2):
        tactic = pick(Scripted({tactic: SLOW - tactic for tactic in range(200)}, compile_once))
    assert Clock.now_ns - started_ns < 2.7e9  # one compilation in progress, and the fallback's for the check
    assert tactic in compiled - {-1} and not entries()[0].complete


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("trouble", [None, "raises", "raises later", "is wrong", "fallback raises", "all raise"])
def test_all_scratch_is_freed_without_a_collection_and_the_peak_is_one_buckets(trouble):
    made, sizes_alive, fast_launches = [], [], itertools.count()

    def body(inputs, tactic):
        result = inputs[0] + (2 if (trouble, tactic) == ("is wrong", "fast") else 1)
        made.extend(map(weakref.ref, (inputs[0], result)))
        sizes_alive.append({len(tensor) for ref in made if (tensor := ref()) is not None})
        is_later = (trouble, tactic) == ("raises later", "fast") and next(fast_launches) % 2
        if is_later or trouble == "all raise" or (trouble, tactic) in (("raises", "fast"), ("fallback raises", -1)):
            try:
                raise KeyError(tactic)
            except KeyError as cause:
                raise RuntimeError("no") from cause
        return result

    def tune_on_own_tensors():
        inputs = [rows(3, 37), rows(5, 37)]
        tune(Scripted({"fast": FAST, "slow": SLOW}, body), inputs, by_rows())
        return list(map(weakref.ref, inputs))

    callers = tune_on_own_tensors()
    assert all(len({next_positive_power_of_2(size) for size in sizes - {3}}) <= 1 for sizes in sizes_alive)
    assert not any(ref() is not None for ref in (*made, *callers))
    assert not [x.shape for x in gc.get_objects(0) if type(x) is torch.Tensor and x.shape[1:] == (37,)]


def test_100_000_lookups_with_new_configs_and_lambdas_take_flat_time_and_memory():
    runner, inputs, tuner = Scripted(), [rows(3)], AutoTuner.get()

    def look_up():
        spec = DynamicTensorSpec(0, 0, lambda size: (4,), lambda size: 4)
        return tuner.choose_one("op", [runner], TuningConfig(dynamic_tensor_specs=(spec,)), inputs)

    def calls_made():
        events = []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            look_up()
        finally:
            sys.setprofile(None)
        return events.count("call") + events.count("c_call")

    with autotune():
        look_up()
    look_up()
    calls, blocks = calls_made(), sys.getallocatedblocks()
    for _ in range(100_000):
        look_up()
    assert sys.getallocatedblocks() - blocks < 5000
    assert calls_made() <= calls and stats().misses == 0


def test_lookups_of_ever_new_shapes_take_bounded_memory():
    runner, config, x = Scripted(), by_rows(), rows(1)

    def miss(sizes):
        for size in sizes:
            pick(runner, [x.expand(size, 4)], config)
        return sys.getallocatedblocks()

    before = sys.getallocatedblocks()
    full = miss(range(4096))
    assert miss(range(4096, 3 * 4096)) - full < (full - before) / 4
    assert stats().misses == 3 * 4096 and len(stats().miss_shapes) == 256


def test_a_ruined_context_is_named_though_every_clean_up_after_it_raises(monkeypatch):
    def refuse(*_):
        raise RuntimeError("CUDA error")

    def body(inputs, tactic):
        if tactic == "fast":
            monkeypatch.setattr(torch, "set_rng_state", refuse)
            raise DeviceLostError("ruined")

    with pytest.raises(DeviceLostError, match=r"tactic 'fast'.*--isolate"):
        tune(Scripted(body=body))


def test_a_budget_is_kept_to_within_a_few_launches():
    started_ns = Clock.now_ns
    with autotune(budget_s=2.1):  # enough to launch and time each once, and then little more
        assert pick(Scripted({tactic: 10_000 + tactic for tactic in range(100)})) == 0
    assert Clock.now_ns - started_ns < 2.2e9


def test_the_reported_gain_does_not_rest_on_one_freak_sample_of_the_default():
    times_us = iter([FAST, 50 * FAST])  # its first launch, and its first sample
    costs = {-1: lambda _: next(times_us, 2 * FAST), "fast": FAST} | dict.fromkeys(range(20), SLOW)
    assert tune(Scripted(costs)) == "fast"
    assert entries()[0].evidence.default_us == 2 * FAST


def test_a_runner_without_a_fallback_is_prepared_with_a_tactic_that_it_lists():
    class Strict(Scripted):
        def forward(self, inputs, *, tactic=-1, do_preparation=False):
            self.costs[tactic]
            return super().forward(inputs, tactic=tactic)

    assert tune(Strict({"slow": SLOW, "fast": FAST})) == "fast"


def test_a_winner_that_runs_only_in_the_worker_loses():
    parent = os.getpid()

    def body(inputs, tactic):
        if tactic == "fast" and os.getpid() == parent:
            raise RuntimeError("not here")
        Clock.take(0 if tactic == "fast" else 0.005)
        return inputs[0] + 1

    assert tune(Scripted({"slow": 0, "fast": 0}, body), config=TuningConfig(timeout_s=30)) == "slow"


def test_a_check_that_runs_out_of_memory_keeps_the_default_until_the_next_run(monkeypatch):
    def no_room(value):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("disttune.verify.launching.copy_of", no_room)
    x = rows(4)
    assert tune(Scripted(body=lambda inputs, tactic: inputs[0].add_(1)), [x]) == -1 and torch.equal(x, rows(4))
    assert "enough memory" in entries()[0].evidence.unverified_because
    monkeypatch.setattr("disttune.verify.launching.copy_of", torch.clone)
    assert tune(Scripted(body=lambda inputs, tactic: inputs[0].add_(1)), [x]) == "fast"
