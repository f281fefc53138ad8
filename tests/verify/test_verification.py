"""A wrong tactic never wins, and an honest one isn't turned away."""

import dataclasses
import sys

import numpy as np
import pytest
import torch

from disttune import DynamicTensorSpec, TuningConfig
from tests.tuner.scripted import FAST, SLOW, Scripted, entries, evidence, failures, pick, rows, stats, tune, warnings_in
from tests.verify import rivals
from tests.verify.duels import duel, is_accepted, is_rejected

pytestmark = pytest.mark.usefixtures("scripted")


@pytest.mark.parametrize(("name", "dtype"), rivals.HONEST_CASES, ids=str)
def test_honest_rounding_is_accepted(name, dtype):
    make, reference, rival = rivals.HONEST[name]
    inputs = [x.to(dtype) for x in make()]
    assert is_accepted(reference, rival, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("name", rivals.BROKEN)
def test_a_broken_product_is_rejected(name, dtype):
    inputs = [x.to(dtype) for x in rivals.operands(inner=1024)]
    assert is_rejected(rivals.product, rivals.BROKEN[name], inputs)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.001), (torch.float16, 1.01), (torch.bfloat16, 1.04)])
def test_a_small_bias_is_rejected(dtype, factor):
    assert is_rejected(lambda x: x * 1, lambda x: x * factor, [torch.randn(64, 64).to(dtype)])


@pytest.mark.parametrize("scale", [1e-20, 1e-6, 1e20])
def test_the_tolerance_follows_the_size_of_the_values(scale):
    assert is_rejected(lambda x: x * scale, lambda x: x.flip(0) * scale, [torch.randn(64)])


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(torch.float32).min, -1e9, -1e4])
def test_a_masks_fill_value_excuses_nothing(fill):
    x, mask = torch.randn(64, 64), torch.ones(64, 64, dtype=torch.bool).triu(1)
    assert is_rejected(lambda x: x.masked_fill(mask, fill), lambda x: (x + 0.01).masked_fill(mask, fill), [x])


def test_an_outlier_row_excuses_nothing_in_other_rows():
    x, error = torch.randn(512, 256).bfloat16(), torch.zeros(512, 256, dtype=torch.bfloat16)
    x[3] *= 100
    error[9, 9] = 1
    assert is_rejected(lambda x: x * 1, lambda x: x + error, [x])


@dataclasses.dataclass(frozen=True)
class Pair:
    values: torch.Tensor
    indexes: torch.Tensor


@pytest.mark.parametrize("pack", [lambda a, b: (a, b), lambda a, b: [a, None, [b]], lambda a, b: {1: a, 2: b}, Pair])
@pytest.mark.parametrize("offset", [0, 1])
def test_every_output_is_compared(pack, offset):
    check = is_rejected if offset else is_accepted
    assert check(lambda x: pack(x + 1, x.long() * 10**6), lambda x: pack(x + 1, x.long() * 10**6 + offset))


@pytest.mark.parametrize(
    "rival",
    [lambda x: None, lambda x: x[:1] + 1, lambda x: (x + 1).double(), lambda x: (x + 1,), lambda x: x * torch.inf],
)
def test_a_result_of_another_kind_is_rejected(rival):
    assert is_rejected(lambda x: x + 1, rival)


def test_infinities_and_nans_of_the_fallback_may_be_repeated():
    assert is_accepted(torch.log, lambda x: x.double().log().float(), [torch.tensor([-1.0, 0.0, 2.0, torch.inf])])


def fill(x, out):
    out.copy_((x.float() + 1).to(out.dtype))


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool], ids=str
)
@pytest.mark.parametrize("mutates", [(), (1,)])
@pytest.mark.parametrize("written_rows", [0, 63, 64])
def test_a_missing_write_is_caught_where_the_buffer_held_the_right_values(dtype, mutates, written_rows):
    x, out = torch.rand(64, 8), torch.empty(64, 8, dtype=dtype)
    fill(x, out)
    check = is_accepted if written_rows == 64 else is_rejected
    assert check(fill, lambda x, out: fill(x[:written_rows], out[:written_rows]), [x, out], mutates=mutates)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("stale_rows", [1, 64])
@pytest.mark.parametrize("written_rows", [63, 64])
def test_a_missing_write_is_caught_where_the_buffer_held_nearly_right_values(dtype, stale_rows, written_rows):
    x, out = torch.rand(64, 16), torch.empty(16, 64, dtype=dtype).T
    fill(x, out)
    out.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]).add_(1)  # the next number up
    fill(x[:-stale_rows] + 50, out[:-stale_rows])
    check = is_accepted if written_rows == 64 else is_rejected
    assert check(fill, lambda x, out: fill(x[:written_rows], out[:written_rows]), [x, out], mutates=[1])


def test_a_missing_write_of_tiny_values_into_a_zeroed_buffer_is_caught():
    x = torch.randn(64, 16)
    x[-1] *= 1e-6
    reference, rival = (lambda x, out: out.copy_(x)), (lambda x, out: (out[:-1].copy_(x[:-1]), out)[1])
    assert is_rejected(reference, rival, [x, torch.zeros_like(x)], mutates=[1])


@pytest.mark.parametrize(("limit", "check"), [(6, is_rejected), (10, is_accepted)])
def test_an_update_in_place_is_compared_on_the_callers_own_values(limit, check):
    assert check(torch.relu_, lambda x: x.clamp_(0, limit), [torch.linspace(-10, 10, 64)], mutates=[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_sum_in_place_starts_from_the_callers_values_every_time(dtype):
    x, starts = torch.randn(64, 64).to(dtype), []
    before = x.clone()

    def add(x, y):
        starts.append(torch.equal(x, before))
        x.add_(y)

    assert is_accepted(add, add, [x, torch.randn_like(x)], mutates=[0]) and all(starts)


@pytest.mark.parametrize("offset", [1, 50])
def test_an_op_that_overwrites_its_output_is_launched_once_for_the_check(offset):
    def launches(verify):
        runner = Scripted({"only": FAST}, lambda inputs, tactic: fill(*inputs))
        tune(runner, [x := torch.randn(4, 4), x + offset], TuningConfig(mutates=[1], verify=verify), op=str(verify))
        return runner.launches.count("only")

    assert launches(True) == launches(False) + 1


@pytest.mark.parametrize(("given", "period"), [(1, 1), (1, 16), (2, 2), (4, 16), (16, 16)])
def test_a_wrong_row_index_is_caught_in_a_bucket_larger_than_the_call(given, period):
    runner = Scripted(
        {-1: SLOW, "rival": FAST},
        lambda inputs, tactic: inputs[0][torch.arange(len(inputs[0])) % (64 if tactic == -1 else period)],
    )
    config = TuningConfig(dynamic_tensor_specs=[DynamicTensorSpec(0, 0, (64,))])
    assert tune(runner, [torch.randn(given, 8)], config) == "rival"
    assert pick(runner, [torch.randn(64, 8)], config) == -1


def test_a_missing_write_of_a_few_zeros_into_a_zeroed_buffer_is_caught():
    x = torch.rand(256, 8).bfloat16()
    x[-1] = -1
    assert is_rejected(fill, lambda x, out: fill(x[:-1], out[:-1]), [x, torch.zeros_like(x)], mutates=[1])


def test_a_missing_write_is_caught_in_a_kernel_that_bypasses_torch():
    def kernel(x, out):
        out.numpy()[:] = x.numpy() + 1

    with torch.inference_mode():
        assert is_rejected(kernel, lambda x, out: None, [rows(4), rows(4) + 1], mutates=[1])


@pytest.mark.parametrize("second", [lambda x, out: None, lambda x, out: fill(x + 1, out)])
def test_a_wrong_or_missing_write_into_a_second_output_is_caught(second):
    def op(write):
        return lambda x, a, b: (fill(x, a), write(x, b), x + 1)[2]

    assert is_rejected(op(fill), op(second), [rows(4), rows(4) + 1, rows(4) + 1])


def test_an_out_kwarg_is_checked_and_restored():
    out = torch.zeros(4, 4)
    runner = Scripted(body=lambda inputs, tactic, out: fill(inputs[0] + (tactic == "fast"), out))
    assert tune(runner, out=out) == -1 and failures() == {"fast": "VerificationError"}
    assert not out.any()


@pytest.mark.parametrize("allocate", [torch.empty_like, lambda x: torch.empty(x.shape), lambda x: x.new_empty(x.shape)])
def test_a_missing_write_is_caught_where_recycled_memory_held_the_right_values(allocate):
    def op(count):
        def run(x):
            out = allocate(x)
            out[:count] = x[:count] * 0  # zero is right, and is what fresh pages hold as well
            return out

        return run

    assert is_rejected(op(64), op(63), [rows(64)])
    assert "by up to inf" in evidence().failures[0].message


@pytest.mark.parametrize("written_rows", [3, 4])
def test_a_missing_write_into_the_runners_own_buffer_is_caught(written_rows):
    buffer = torch.zeros(4, 4)

    def op(count):
        return lambda x: (fill(x[:count], buffer[:count]), buffer)[1]

    assert (is_accepted if written_rows == 4 else is_rejected)(op(4), op(written_rows))
    assert torch.equal(buffer, rows(4) + 1)


def test_a_tactic_that_damages_an_input_is_rejected_although_its_result_is_right():
    x = rows(4)
    assert is_rejected(lambda x: x + 1, lambda x: x.add_(1).clone(), [x])
    assert torch.equal(x, rows(4))


def test_an_update_of_part_of_a_buffer_is_accepted():
    inputs = [torch.randn(64, 8), torch.tensor([3, 9]), torch.randn(2, 8)]
    reference, rival = (
        (lambda kv, at, new: kv.index_add_(0, at, new)),
        (lambda kv, at, new: kv.index_put_((at,), kv[at] + new)),
    )
    assert is_accepted(reference, rival, inputs, mutates=[0])


def test_scratch_is_neither_compared_nor_restored():
    workspace = torch.zeros(4)
    assert is_accepted(lambda x, w: x + 1, lambda x, w: x + w.fill_(1), [rows(4), workspace], scratch=[1])
    assert workspace.all()


def test_the_dtype_of_scratch_does_not_loosen_the_tolerance():
    inputs = [torch.randn(64, 64), torch.zeros(4, dtype=torch.bfloat16)]
    assert is_rejected(lambda x, w: x * 1, lambda x, w: x * 1.001, inputs, scratch=[1])


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("offset", [0, 1])
def test_a_compiled_tactic_is_checked_as_it_was_compiled(fullgraph, offset):
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return lambda *inputs: [result + offset for result in graph(*inputs)]

    torch.compiler.reset()
    compiled = torch.compile(lambda x: torch.empty_like(x).copy_(x + 1), backend=backend, fullgraph=fullgraph)
    assert (is_rejected if offset else is_accepted)(lambda x: x + 1, compiled)
    assert len(graphs) == 1 and not torch.overrides.has_torch_function((rows(1),)) and sys.getprofile() is None


def test_the_race_resumes_among_those_that_a_rejected_leader_had_beaten(caplog):
    costs = {"wrong": 200, "also wrong": 400} | {tactic: 5000 + 300 * abs(tactic - 12) for tactic in range(20)}
    assert tune(Scripted(costs, lambda inputs, tactic: inputs[0] + isinstance(tactic, str))) == 12
    assert failures() == {"wrong": "VerificationError", "also wrong": "VerificationError"}
    assert evidence().samples > 1 and stats().failures == 2
    assert ["'wrong'" in warning for warning in warnings_in(caplog)] == [True]


def test_only_the_leader_is_checked():
    compared = []

    def matches(actual, expected):
        compared.append((actual, expected))
        return True

    runner = Scripted({n: FAST * n for n in range(1, 30)}, lambda inputs, tactic: tactic)
    assert tune(runner, [torch.randn(4)], TuningConfig(verify=matches)) == 1
    assert compared == [(1, -1)] and runner.launches.count(-1) <= 3


def test_when_every_tactic_is_wrong_the_fallback_runs():
    assert tune(Scripted({1: FAST, 2: SLOW}, lambda inputs, tactic: inputs[0] * tactic)) == -1
    assert not entries()


@pytest.mark.parametrize(
    ("matches", "check"),
    [
        (lambda actual, expected: bool((actual - expected).abs().max() < 2), is_accepted),
        (lambda actual, expected: False, is_rejected),
        (lambda actual, expected: 1 / 0, is_rejected),
    ],
)
def test_a_verify_function_decides(matches, check):
    assert check(lambda x: x + 1, lambda x: x + 2, verify=matches)


def test_with_verify_off_a_wrong_tactic_wins_and_the_entry_says_so(caplog):
    assert duel(lambda x: x + 1, lambda x: x + 2, verify=False) == "rival"
    assert not evidence().verified and not warnings_in(caplog)


@pytest.mark.parametrize(
    ("reference", "reason"),
    [
        (lambda x: torch.from_numpy(np.random.default_rng().random(x.shape, np.float32)), "isn't repeatable"),
        (lambda x: None, "nothing to compare"),
        (lambda x: x * torch.nan, "all NaN"),
    ],
)
def test_a_check_that_cannot_be_made_keeps_the_default_and_is_said_once(reference, reason, caplog):
    assert duel(reference, lambda x: x + 1) == -1
    assert not evidence().verified and reason in evidence().unverified_because
    assert stats().unverified == 1 and sum("unverified" in warning for warning in warnings_in(caplog)) == 1
