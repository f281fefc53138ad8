"""The tactic that calls torch's BLAS directly."""

import os
import random
import threading

import pytest
import torch
import torch.nn.functional as F

import disttune
from disttune.ops import linear, native
from disttune.ops.linear_runner import RUNNER
from tests.ops.reference import assert_is_linear, operands, strided
from tests.tuner.scripted import Clock

pytestmark = pytest.mark.skipif(not native.find_sgemm(), reason="this torch doesn't export its BLAS")


def test_any_sizes_without_a_call_of_torchs_product(monkeypatch):
    sizes = random.Random(0)
    monkeypatch.setattr(torch._C._nn, "linear", None)
    for _ in range(100):
        m, n, k = sizes.randint(1, 70), sizes.choice([1, 3, 17, 259]), sizes.choice([1, 3, 16, 300])
        inputs = operands(m, n, k, bias=sizes.random() < 0.5)
        assert_is_linear(native.linear("blas", *inputs), inputs, (m, n, k))


def test_gaps_and_overlaps_in_the_operands():
    x, weight, bias = operands(5, 9, 19)
    padded = F.pad(weight, (1, 2), value=torch.nan)[:, 1:-2]
    overlapping = weight.as_strided((9, 19), (2, 1))
    for layout in (padded, strided(weight), overlapping, weight[:1].expand(9, -1), weight[0][:, None].t()):
        for rows in (x, strided(x)):
            inputs = rows, layout, bias[: len(layout)]
            assert_is_linear(native.linear("blas", *inputs), inputs)


def test_it_is_listed_for_small_float32_products():
    def is_listed(*inputs):
        return "blas" in RUNNER.get_valid_tactics(inputs, None)

    assert is_listed(*operands(1024, 1024, 128))
    assert not is_listed(*operands(2048, 1024, 128))
    assert not is_listed(*operands(4, 8, 8, torch.bfloat16))


@pytest.mark.parametrize(
    ("blas_us", "native_us", "pick"), [(1000, 990, "blas"), (1005, 2000, "blas"), (1040, 990, -1), (980, 900, "native")]
)
def test_it_takes_the_defaults_place_unless_it_is_slower_by_3_percent(tuner, monkeypatch, blas_us, native_us, pick):
    costs = {-1: 1000, "blas": blas_us, "native": native_us}
    monkeypatch.setattr(type(RUNNER), "get_valid_tactics", lambda *args: list(costs))
    monkeypatch.setattr(
        type(RUNNER), "as_served", lambda _, inputs, tactic: lambda: Clock.spend(costs[tactic]) or F.linear(*inputs)
    )
    Clock.install(monkeypatch.setattr)
    with disttune.autotune():
        linear(*operands(8, 8, 8))
    assert [entry.tactic for entry in tuner.state.table.in_use()] == [pick] * 4


def test_a_call_that_needs_gradients_runs_torchs_own_and_skips_the_lookup(tuner, monkeypatch):
    x, weight, _ = operands(4, 8, 8)
    weight.requires_grad_()
    monkeypatch.setattr(type(RUNNER), "get_valid_tactics", lambda *args: ["blas"])
    with disttune.autotune():
        linear(x, weight)
    first = linear(x, weight)
    monkeypatch.setattr(type(tuner.chooser), "choose", None)
    assert {y.grad_fn.name() for y in (first, linear(x, weight))} == {F.linear(x, weight).grad_fn.name()}


def test_a_pick_that_it_cannot_take_runs_torchs_call(monkeypatch):
    inputs = operands(4, 8, 8, torch.float64)
    assert torch.equal(RUNNER(inputs, tactic="blas"), F.linear(*inputs))
    monkeypatch.setattr(native, "find_sgemm", lambda: 0)
    inputs = operands(4, 8, 300)
    assert torch.equal(RUNNER(inputs, tactic="blas"), F.linear(*inputs))
    assert "blas" not in RUNNER.get_valid_tactics(inputs, None)


def test_a_tensor_without_memory_is_an_error_and_not_a_crash():
    with pytest.raises(RuntimeError, match="empty, or has no memory"):
        native.linear("blas", torch.ones(2, 4), torch._efficientzerotensor(3, 4), None)


def test_a_new_thread_keeps_to_torchs_count_of_one():
    inputs, started = operands(64, 512, 512), []

    def run():
        before = set(os.listdir("/proc/self/task"))
        native.linear("blas", *inputs)
        started.append(set(os.listdir("/proc/self/task")) - before)

    (thread := threading.Thread(target=run)).start()
    thread.join()
    assert started == [set()]
