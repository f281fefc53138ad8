"""A leader is checked at the sizes, on the data and with the arguments at which kernels break."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from disttune import (
    DynamicTensorSpec,
    TuningConfig,
    autotune,
    last_positive_power_of_2,
    next_positive_power_of_2,
    tunable,
)
from tests.tuner.scripted import FAST, SLOW, Clock, Scripted, by_rows, entries, failures, pick, restart, stats, tune
from tests.verify import rivals
from tests.verify.duels import duel, is_accepted, is_rejected

pytestmark = pytest.mark.usefixtures("scripted")


def right_for(is_right):
    return Scripted(body=lambda inputs, tactic: inputs[0] * (2 if tactic != "fast" or is_right(len(inputs[0])) else 3))


@pytest.mark.parametrize(
    ("is_right", "size", "named"),
    [(lambda n: n % 4 == 0, 16, "15"), (lambda n: n != 14, 14, "14")],
    ids=["odd", "the caller's"],
)
def test_a_fault_at_another_size_of_the_bucket_is_caught(is_right, size, named):
    assert tune(right_for(is_right), [torch.randn(size, 8)], by_rows(())) == -1
    assert entries()[0].evidence.failures[0].message.startswith(f"at size {named}, ")


def test_a_wide_bucket_is_also_checked_at_its_smallest_size():
    with autotune(tuning_buckets=[64]):
        assert pick(right_for(lambda n: n >= 16), [torch.randn(64, 8)], by_rows()) == -1


@pytest.mark.parametrize("buckets", [(16,), (16, 32)])
def test_buckets_that_round_down_are_checked_at_odd_sizes_up_to_one_above_the_largest(buckets):
    runner = right_for(lambda n: n % 4 == 0)
    assert tune(runner, [torch.randn(16, 8)], by_rows(buckets, last_positive_power_of_2)) == -1
    assert max(profile.get_opt_shapes()[0][0] for profile in runner.listings) == buckets[-1] + 1


def test_a_tactic_that_raises_at_an_odd_size_loses_unless_the_default_does_too():
    def op(strict):
        def body(inputs, tactic):
            assert tactic not in strict or len(inputs[0]) % 4 == 0
            return inputs[0] * 2

        return Scripted(body=body)

    assert tune(op({"fast"}), [torch.randn(16, 8)], by_rows(()), op="one") == -1
    assert tune(op({-1, "slow", "fast"}), [torch.randn(16, 8)], by_rows(()), op="all") == "fast"


def test_a_size_that_the_runner_excludes_costs_the_tactic_nothing():
    runner = right_for(lambda n: n % 4 == 0)
    runner.__class__ = type("Tiled", (Scripted,), {"is_valid": lambda self, tactic, shapes: shapes[0][0] % 4 == 0})
    assert tune(runner, [torch.randn(16, 8)], by_rows(())) == "fast"
    assert pick(runner, [torch.randn(13, 8)], by_rows(())) == -1


@pytest.mark.parametrize(
    "make",
    [
        torch.zeros,
        torch.ones,
        lambda *shape: torch.randn(shape[1]).repeat(shape[0], 1),
        lambda *shape: torch.full(shape, torch.nan),
    ],
    ids=["zeros", "ones", "equal rows", "NaN"],
)
@pytest.mark.parametrize(
    ("rival", "check"), [(lambda x, w: x.flip(0) @ w, is_rejected), (lambda x, w: (w.T @ x.T).T, is_accepted)]
)
def test_constant_data_does_not_decide(make, rival, check):
    assert check(torch.mm, rival, [make(8, 16), torch.randn(16, 16)])


def test_nor_in_an_op_that_works_in_place_or_on_arrays():
    assert is_rejected(lambda x: x.mul_(x), lambda x: x.mul_(x.abs()), [torch.ones(8, 8)])
    restart()
    assert is_rejected(lambda x: x * 2, lambda x: x * 3, [np.zeros((8, 8))])


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("make", [torch.ones, torch.randn])
def test_arguments_that_overlap_raise_no_alarm(make, writes):
    def op(product):
        return lambda x, y: x.copy_(product(x, y)) if writes else product(x, y)

    x = make(128, 128).bfloat16()
    assert is_accepted(op(rivals.product), op(rivals.split_k), [x, x.T])


def test_nor_do_equal_indexes():
    inputs = [torch.zeros(8, dtype=torch.int64), torch.randn(16, 4)]
    assert is_rejected(lambda at, table: table[at], lambda at, table: table[at * 0], inputs)


def test_an_op_that_is_defined_for_one_sign_only_is_checked_on_that():
    assert is_rejected(lambda x: x.log().sum(), lambda x: x.log2().sum(), [torch.ones(64)])


def test_a_call_with_no_rows_does_not_decide_for_those_with_some():
    runner = Scripted(body=lambda inputs, tactic: inputs[0] * (3 if tactic == "fast" else 2))
    tune(runner, [torch.empty(0, 8)], by_rows())
    assert {pick(runner, [torch.randn(size, 8)], by_rows()) for size in (1, 4, 8)} == {-1}


def test_where_constant_data_cannot_be_varied_the_next_run_decides(path):
    def dequantized(zero_points):
        return tune(
            Scripted(body=lambda inputs, tactic: inputs[0] - inputs[1]), [torch.randn(4, 8), zero_points], path=path
        )

    assert dequantized(torch.zeros(8, dtype=torch.int32)) == -1 and stats().unverified == 1
    restart()
    assert dequantized(torch.arange(8, dtype=torch.int32)) == "fast"


@pytest.mark.parametrize("neutral", [torch.ones(1), torch.ones(()), torch.ones(8, dtype=torch.bool)], ids=str)
def test_a_tactic_that_ignores_a_neutral_argument_loses(neutral):
    assert is_rejected(torch.mul, lambda x, _: x * 1, [torch.randn(4, 8), neutral])


def test_two_dynamic_sizes_are_also_changed_one_at_a_time():
    def body(inputs, tactic):
        q, k = inputs
        return (q @ k.T).tril(0 if tactic == "fast" else len(k) - len(q))

    specs = [DynamicTensorSpec(index, 0, (), next_positive_power_of_2) for index in (0, 1)]
    assert (
        tune(Scripted(body=body), [torch.randn(16, 8), torch.randn(16, 8)], TuningConfig(dynamic_tensor_specs=specs))
        == -1
    )


def test_under_autocast_float32_is_judged_at_its_precision():
    def halves(x, w):
        return x + x[:, :64] @ w[:64] + x[:, 64:] @ w[64:]

    with torch.autocast("cpu", torch.bfloat16):
        assert is_accepted(lambda x, w: x + x @ w, halves, [torch.randn(64, 128), torch.randn(128, 128)])


def test_an_undeclared_output_that_holds_the_answer_and_is_written_unseen_is_compared():
    def kernel(x, out):
        out.numpy()[:] = x.numpy() + 1
        return x * 2

    x = torch.randn(8, 8)
    assert is_rejected(kernel, lambda x, out: x * 2, [x, x + 1])


def test_a_tactic_that_is_right_for_one_value_of_a_float_loses():
    assert is_rejected(lambda x, p: x.abs() ** p, lambda x, p: x.abs().sqrt(), [torch.randn(8), 0.5])


def test_a_tactic_that_takes_its_input_for_dense_is_not_served_for_a_slice():
    def body(inputs, tactic):
        (x,) = inputs
        return (x.as_strided(x.shape, (x.shape[1], 1)) if tactic == "fast" else x) * 2

    runner, wide = Scripted(body=body), torch.randn(8, 24)
    assert tune(runner, [torch.randn(8, 8)], by_rows()) == "fast" and pick(runner, [wide[:, :8]], by_rows()) == -1
    tune(runner, [wide[:, :8]], by_rows())
    assert [pick(runner, [wide[:size, :8]], by_rows()) for size in (1, 2, 4, 8)] == ["fast", -1, -1, -1]


def test_without_a_fallback_the_first_tactic_that_runs_is_the_reference():
    def body(inputs, tactic):
        return inputs[0] * {"a": 2, "b": 2, "wrong": 3}[tactic]

    assert tune(Scripted({"a": SLOW, "b": 2 * FAST, "wrong": FAST}, body), [torch.randn(3, 8)], by_rows()) == "b"


def test_a_fallback_that_only_refuses_the_built_inputs_stays():
    def body(inputs, tactic):
        assert tactic == "fast" or len(inputs[0]) == 3
        return inputs[0] * (3 if tactic == "fast" else 2)

    assert tune(Scripted({"fast": FAST}, body), [torch.randn(3, 8)], by_rows()) == -1


def test_a_loaded_pick_that_no_longer_matches_is_tuned_again(path):
    def op(default):
        return Scripted(body=lambda inputs, tactic: inputs[0].relu() if tactic == "fast" else default(inputs[0]))

    assert tune(op(torch.relu), [torch.randn(64)], path=path) == "fast"
    restart()
    assert tune(op(torch.tanh), [torch.randn(64)], path=path) == -1 and failures() == {"fast": "VerificationError"}


class Output:
    def __init__(self, values):
        self.values = values


def test_a_result_of_any_class_is_compared():
    assert duel(lambda x: (x + 1, Output(x * 2)), lambda x: (x + 1, Output(x * 3))) == -1


BUFFER, ARRAY = torch.empty(4, 8), np.empty((4, 8), np.float32)
RING = [torch.empty(4, 8) for _ in range(3)]


def into_ring(x):
    RING.append(RING.pop(0))
    return torch.mul(x, 1, out=RING[0])


@pytest.mark.parametrize(
    ("rival", "wins"),
    [
        (torch.clone, True),
        (lambda x: torch.from_numpy(x.numpy().copy()), True),
        (lambda x: x.T.contiguous().T, False),
        (lambda x: x, False),
        (lambda x: BUFFER.copy_(x), False),
        (lambda x: BUFFER.copy_(x)[:], False),
        (into_ring, False),
        (lambda x: torch.from_numpy(ARRAY).copy_(x), False),
    ],
    ids=["new", "new array", "transposed", "the input", "buffer", "view of a buffer", "ring", "array buffer"],
)
def test_a_tunable_functions_pick_returns_what_its_default_does(rival, wins):
    @tunable(tactics=["plain", "rival"], name="op")
    def same(x, *, tactic):
        Clock.spend(SLOW if tactic == "plain" else FAST)
        return x * 1 if tactic == "plain" else rival(x)

    with autotune():
        same(torch.randn(4, 8))
    assert entries()[0].tactic == ("rival" if wins else -1)


def test_a_result_that_another_thread_is_about_to_let_go_is_not_a_kept_buffer(monkeypatch):
    held = []
    monkeypatch.setattr("disttune.verify.layout.time", SimpleNamespace(sleep=lambda seconds: held.clear()))

    @tunable(tactics=["plain", "rival"], name="op")
    def same(x, *, tactic):
        Clock.spend(SLOW if tactic == "plain" else FAST)
        y = x * 1
        held[:] = [y] if tactic == "rival" else []
        return y

    with autotune():
        same(torch.randn(4, 8))
    assert entries()[0].tactic == "rival"
