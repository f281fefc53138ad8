"""The products' own CPU kernel."""

import functools
import logging
import multiprocessing
import os
import platform
import random

import pytest
import torch
import torch.nn.functional as F
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import disttune
from disttune.ops import bmm_fp8, fp8_op, linear, native
from disttune.ops.linear_op import OP_NAME
from disttune.ops.linear_runner import RUNNER
from tests.ops.reference import assert_is_bmm, assert_is_linear, fp8_operands, operands, strided

FORMS = ["native", "native_packed"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=FORMS)
def tactic(request, monkeypatch):
    monkeypatch.setattr(native, "_MIN_PACKED_ROWS", 1)
    return request.param


def scaled_bmm(tactic, a, b, a_scale, b_scale, dtype):
    out = torch.full((*a.shape[:2], b.shape[2]), torch.nan, dtype=dtype)
    fp8_op.RUNNER([a, b, a_scale, b_scale, out, "auto"], tactic=tactic)
    return out


def check_random_shapes(tactic, count):
    sizes = random.Random(0)
    for _ in range(count):
        m = sizes.choice([sizes.randint(1, 14), sizes.randint(15, 70), 16 * sizes.randint(1, 4)])
        n, k = sizes.choice([1, 3, 4, 8, 17, 70, 259]), sizes.choice([1, 3, 8, 16, 33, 300])
        dtype = sizes.choice(DTYPES)
        inputs = operands(m, n, k, dtype, bias=sizes.random() < 0.5)
        assert_is_linear(native.linear(tactic, *inputs), inputs, (m, n, k))
        x, weight, bias = inputs
        stored = F.pad(weight.t(), (1, sizes.choice([0, 2])), value=torch.nan)[:, 1 : n + 1]  # as [k, n], with gaps
        for each in (tactic, native.BLAS):
            assert_is_linear(native.linear(each, x, stored.t(), bias), inputs, (m, n, k))
        inputs = fp8_operands(sizes.randint(1, 3), m, n, k)
        assert_is_bmm(scaled_bmm(tactic, *inputs, dtype), inputs, dtype, (m, n, k))


def test_any_sizes(tactic):
    check_random_shapes(tactic, 150)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flag is x86's")
@pytest.mark.parametrize("target", ["-march=x86-64", "-mavx2"])
def test_a_build_for_an_older_cpu(tactic, monkeypatch, target):
    if target == "-mavx2" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this CPU has no AVX2")
    kernel = native.load_kernel(target)
    monkeypatch.setattr(native, "load_kernel", lambda: kernel)
    check_random_shapes(tactic, 30)
    assert native.evictor(torch.ones(4, 4)) is None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_bits_do_not_depend_on_threads(tactic, dtype):
    inputs = operands(41, 203, 4099, dtype)  # several bands of rows
    alone = native.linear(tactic, *inputs)
    assert_is_linear(alone, inputs)
    torch.set_num_threads(3)
    assert torch.equal(native.linear(tactic, *inputs), alone)


@pytest.mark.parametrize("threads", [2, 5, 16])
def test_narrow_and_wide_results_are_shared_out_whole(tactic, threads):
    for m, n, k in ((1, 3, 20000), (2, 37, 2048), (7, 192, 256), (1, 1000, 40), (30, 2100, 64)):
        inputs = operands(m, n, k, torch.bfloat16)
        torch.set_num_threads(1)
        alone = native.linear(tactic, *inputs)
        torch.set_num_threads(threads)
        assert torch.equal(native.linear(tactic, *inputs), alone)


def test_a_transposed_weight_is_shared_out_whole():
    for m, n, k in ((1, 2304, 768), (3, 70, 5000), (41, 2100, 1700)):
        x, weight, bias = inputs = operands(m, n, k)
        torch.set_num_threads(1)
        assert_is_linear(alone := native.linear("native", x, weight := weight.t().contiguous().t(), bias), inputs)
        torch.set_num_threads(5)
        assert torch.equal(native.linear("native", x, weight, bias), alone)


def test_it_runs_on_the_threads_of_torch_and_leaves_them_running(tactic):
    torch.set_num_threads(8)
    torch.ones(1 << 20).exp_()
    before = set(os.listdir("/proc/self/task"))
    for n in (1, 40, 200):
        native.linear(tactic, *operands(1, n, 1024))
    torch.ones(1 << 20).exp_()
    assert set(os.listdir("/proc/self/task")) <= before
    assert native.find_team() or "OpenMP" not in torch.__config__.parallel_info()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_number_is_read_exactly(tactic, dtype):
    weight = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)[:, None]
    y = native.linear(tactic, torch.ones(1, 1, dtype=dtype), weight, None)
    assert torch.allclose(y, weight.t(), rtol=0, atol=0, equal_nan=True)


def test_every_8_bit_number_is_read_exactly(tactic):
    b = torch.arange(-128, 128, dtype=torch.int8).view(torch.float8_e4m3fn).view(1, 256, 1).mT
    y = scaled_bmm(tactic, torch.ones(1, 1, 1).to(b.dtype), b, torch.tensor(1.0), torch.tensor(1.0), torch.float32)
    assert torch.allclose(y, b.float(), rtol=0, atol=0, equal_nan=True)


def test_gaps_in_the_operands_are_not_read(tactic):
    x, weight, bias = operands(5, 9, 19)
    padded = F.pad(weight, (1, 2), value=torch.nan)[:, 1:-2]
    assert_is_linear(native.linear(tactic, x, padded, bias), [x, weight, bias])
    a, b, *scales = fp8_operands(3, 5, 9, 19)
    for layout in (b.contiguous(), strided(b), b[:1].expand(3, -1, -1), b[:, :, ::2]):
        inputs = strided(a), layout, *scales
        assert_is_bmm(scaled_bmm(tactic, *inputs, torch.float32), inputs, torch.float32)


def test_what_it_cannot_take_is_an_error_and_not_a_crash(tactic):
    for inputs in (operands(2, 3, 4, torch.float64), operands(2, 3, 4, device="meta")):
        with pytest.raises(ValueError, match="can't take"):
            native.linear(tactic, *inputs)
    x, weight, _ = operands(2, 3, 4)
    for inputs in ((x[:0], weight), (x[:, :0], weight[:, :0]), (x, torch._efficientzerotensor(3, 4))):
        with pytest.raises(RuntimeError, match="empty, or has no memory"):
            native.linear(tactic, *inputs, None)


def test_it_is_listed_for_few_rows_of_a_weight_that_it_can_read_in_place():
    def is_listed(x, weight, bias):
        return "native" in RUNNER.get_valid_tactics([x, weight, bias], None)

    x, weight, bias = operands(4, 8, 8)
    assert is_listed(x, weight, bias)
    assert is_listed(x, weight.t(), bias)
    assert not is_listed(x, strided(weight), bias)
    assert not is_listed(*operands(1024, 8, 8))
    assert not is_listed(*operands(4, 8, 8, torch.float64))


def test_up_to_eight_rows_take_the_plain_form():
    for rows in (8, 9):
        assert ("native_packed" in native.tactics(rows, torch.ones(8, 8))) == (rows == 9)
        plain, packed = (native.linear(tactic, *operands(rows, 16, 300)) for tactic in FORMS)
        assert torch.equal(plain, packed) == (rows == 8)  # their sums run in different orders


def test_a_batch_of_several_bands(tactic):
    torch.set_num_threads(3)
    inputs = fp8_operands(2, 75, 21, 2051)
    assert_is_bmm(scaled_bmm(tactic, *inputs, torch.float32), inputs, torch.float32)


def test_a_number_that_is_not_finite_stays_in_its_row_and_column(tactic):
    x, weight, bias = operands(19, 11, 21)
    x[-1, 3], weight[0, 5] = torch.nan, torch.inf
    assert torch.equal(native.linear(tactic, x, weight, bias).isfinite(), F.linear(x, weight, bias).isfinite())


def test_a_weight_is_timed_out_of_cache_where_the_cpu_allows(tuner):
    x, weight, _ = operands(1, 8, 8)
    with disttune.autotune():
        linear(x, weight)
    (entry,) = tuner.state.table.in_use()
    assert entry.evidence.timer.cold_l2 == (native.evictor(weight) is not None)
    assert native.evictor(weight[:1].expand(1 << 20, 8)) is None


@pytest.mark.parametrize("position", range(5), ids=["a", "b", "a_scale", "b_scale", "out"])
def test_an_operand_that_only_torch_can_read_is_left_to_it(tuner, monkeypatch, position):
    monkeypatch.setattr(type(fp8_op.RUNNER), "get_valid_tactics", lambda *args: ["native"])
    inputs = fp8_operands(1, 2, 8, 8)
    with disttune.autotune():
        bmm_fp8(*inputs, torch.float32)
    out = torch.zeros(1, 2, 8)
    arguments = [*inputs, out]
    wrapped = AsyncCollectiveTensor(arguments[position])  # it has no memory of its own
    for unusual in (wrapped, *([torch._neg_view(-arguments[position])] if position in (2, 3) else [])):
        arguments[position] = unusual
        bmm_fp8(*arguments[:4], torch.float32, arguments[4].zero_())
        assert_is_bmm(out, inputs, torch.float32)


def test_a_freed_fp8_operand_is_not_read(tuner, monkeypatch):
    monkeypatch.setattr(type(fp8_op.RUNNER), "get_valid_tactics", lambda *args: ["native"])
    a, b, *scales = fp8_operands(2, 2, 8, 8)
    with disttune.autotune():
        bmm_fp8(a[1:], b[1:], *scales, torch.float32)
    freed = b[1:]
    b.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="the memory of b has been freed"):
        bmm_fp8(a[1:], freed, *scales, torch.float32)


def test_autograd_notices_that_a_saved_out_is_overwritten():
    out = torch.ones(1, 2, 8)
    loss = (out * torch.ones(8, requires_grad=True)).sum()
    fp8_op.RUNNER([*fp8_operands(1, 2, 8, 8), out, "auto"], tactic="native")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_forked_child_does_not_wait_for_its_parents_threads(tactic):
    torch.set_num_threads(2)
    inputs = operands(1, 256, 256)
    expected = native.linear(tactic, *inputs).tolist()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(native.linear(tactic, *inputs).tolist() != expected)
    )
    child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-compiler", "no-such-compiler"), ("false", "exited with 1"), ("true", "product-"), ("'", "quotation")],
)
def test_without_a_compiler_a_native_pick_is_a_miss(tactic, tuner, tmp_path, monkeypatch, caplog, compiler, cause):
    inputs, fp8_inputs = operands(1, 8, 8), fp8_operands(1, 1, 8, 8)

    def run_both():
        assert_is_linear(linear(*inputs), inputs)
        assert_is_bmm(bmm_fp8(*fp8_inputs, torch.float32), fp8_inputs, torch.float32)

    with monkeypatch.context() as patch, disttune.autotune(cache_path=tmp_path / "cache.json"):
        for runner in (RUNNER, fp8_op.RUNNER):
            patch.setattr(type(runner), "get_valid_tactics", lambda *args: [tactic])
        run_both()

    monkeypatch.setattr(disttune.AutoTuner, "_instance", None)
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(native, "load_kernel", functools.cache(native.load_kernel.__wrapped__))
    with caplog.at_level(logging.WARNING, "disttune"), disttune.autotune(False, tmp_path / "cache.json"):
        run_both()
    assert [disttune.AutoTuner.get().stats[op].misses for op in (OP_NAME, fp8_op.OP_NAME)] == [1, 1]
    assert [cause in message for message in caplog.messages if "Could not build" in message] == [True]
    assert tactic not in RUNNER.get_valid_tactics(inputs, None)
