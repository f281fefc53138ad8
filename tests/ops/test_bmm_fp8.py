import itertools

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import disttune
from disttune.ops import bmm_fp8
from disttune.ops.fp8_op import OP_NAME, RUNNER
from tests.ops.reference import assert_is_bmm, fp8_operands, on_each_device

FP8 = torch.float8_e4m3fn


@pytest.fixture
def medium_precision():
    """A CPU with bfloat16 units then sends float32 products to oneDNN."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision(before)


def every_tactic(inputs, dtype, stale=7):
    a, b, *_ = inputs
    out = a.new_empty((*a.shape[:2], b.shape[2]), dtype=dtype)
    for tactic in RUNNER.get_valid_tactics([*inputs, out, "auto"], None):
        RUNNER([*inputs, out.fill_(stale), "auto"], tactic=tactic)
        yield tactic, out


@on_each_device
@pytest.mark.parametrize(("m", "n", "k"), [(128, 64, 256), (2048, 256, 512), (48, 80, 64), (200, 2048, 200)])
def test_it_misses_untuned_and_hits_when_tuned_in_this_call_or_earlier(tuner, tmp_path, device, m, n, k):
    if device == "cpu" and m * n * k > 1 << 24:  # the same buckets, in a fraction of the time
        n, k = n // 8, k // 4
    inputs = fp8_operands(1, m, n, k, device)

    def hits_and_misses(rows=m, out=None):
        tuner.reset_statistics()
        some = inputs[0][:, :rows], *inputs[1:]
        result = bmm_fp8(*some, torch.bfloat16, out)
        assert out is None or result is out
        assert_is_bmm(result, some, torch.bfloat16)
        return tuner.stats[OP_NAME].hits, tuner.stats[OP_NAME].misses

    assert hits_and_misses() == (0, 1)
    with disttune.autotune(cache_path=tmp_path / "cache.json"):
        assert hits_and_misses() == (1, 0)
    stats = tuner.stats[OP_NAME]
    assert (stats.tuned, stats.unverified, stats.failures) == ((m - 1).bit_length() + 1, 0, 0)
    assert hits_and_misses() == (1, 0)

    tuner.clear_cache()
    with disttune.autotune(False, tmp_path / "cache.json"):
        for rows in (1, 13, m):
            assert hits_and_misses(rows, torch.empty(1, rows, n, dtype=torch.bfloat16, device=device)) == (1, 0)


@on_each_device
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3, 5, 272, 1040), torch.bfloat16), ((9, 131, 272, 1040), torch.bfloat16), ((2, 3, 7, 33), torch.float32)],
    ids=str,
)
def test_every_tactic_is_right(device, shape, dtype):
    inputs = fp8_operands(*shape, device)
    results = [assert_is_bmm(out, inputs, dtype, tactic) for tactic, out in every_tactic(inputs, dtype)]
    assert len(results) >= 3


@pytest.mark.parametrize("shape", [(2, 131, 40, 72), (3, 1, 300, 1040), (2, 300, 1, 64), (2, 3, 5, 7)], ids=str)
def test_every_tactic_overwrites_a_float32_result_and_its_nans(shape):
    inputs, tactics = fp8_operands(*shape, "cpu"), []
    for tactic, out in every_tactic(inputs, torch.float32, stale=torch.nan):
        assert_is_bmm(out, inputs, torch.float32, tactic)
        tactics.append(tactic)
    assert "native" in tactics


@pytest.mark.usefixtures("medium_precision")
def test_a_dimension_of_one_may_have_any_stride_in_the_result():
    cases = itertools.product(("dequantize", "shift", "shift_transposed"), (1, 2), (False, True), (False, True))
    # Each has its own size, or oneDNN would reuse what it prepared for an earlier layout.
    for size, (tactic, batch, is_row, is_transposed) in enumerate(cases, 64):
        m, n = (1, size) if is_row else (size, 1)
        inputs = fp8_operands(batch, m, n, 512)
        out = torch.full((batch, n, m), 7.0).mT if is_transposed else torch.full((batch, m, n), 7.0)
        RUNNER([*inputs, out, "auto"], tactic=tactic)
        assert_is_bmm(out, inputs, torch.float32, tactic)


@pytest.mark.parametrize("tactic", ["dequantize", "shift"])
def test_a_float32_result_takes_no_second_buffer(tactic):
    inputs, out = fp8_operands(1, 256, 256, 16, "cpu"), torch.empty(1, 256, 256)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        RUNNER([*inputs, out, "auto"], tactic=tactic)
    assert 0 < max(event.cpu_memory_usage for event in profiler.events()) < out.nbytes


@pytest.mark.parametrize("scale", [0.0, -0.5, 1e-30, 1e30, torch.inf, torch.nan])
def test_every_tactic_takes_any_scale_and_keeps_nans(scale):
    a, b = torch.full((1, 32, 64), 2.0), torch.ones(1, 48, 64).mT
    a[0, 0, 0] = torch.nan
    inputs = [a.to(FP8), b.to(FP8), torch.tensor(scale), torch.tensor(1.0)]
    for tactic, out in every_tactic(inputs, torch.float32):
        torch.testing.assert_close(out, a @ b * scale, rtol=1e-6, atol=0, equal_nan=True, msg=str(tactic))


def test_every_number_is_converted_exactly():
    every = torch.arange(256, dtype=torch.uint8).view(FP8)
    one, identity = torch.tensor(1.0), torch.ones(1, 1, 1).to(FP8)
    for numbers in (every, every[:127], every[:128], every[128:255], every[128:]):  # the last of each half is NaN
        for inputs in ((numbers.view(1, -1, 1), identity), (identity, numbers.view(1, 1, -1))):
            for _, out in every_tactic([*inputs, one, one], torch.float32):
                torch.testing.assert_close(out.flatten(), numbers.float(), rtol=0, atol=0, equal_nan=True)


@on_each_device
def test_sums_beyond_float16_are_scaled_first_also_under_autocast(device):
    a = torch.full((1, 16, 64), 448.0, device=device).to(FP8)
    scale = torch.tensor(1 / 448, device=device)
    with torch.autocast(device, torch.float16):
        for tactic, out in every_tactic([a, a.mT, scale, scale], torch.float16):
            assert (out == 64).all(), tactic


@on_each_device
def test_any_layout_and_form_of_scale(tuner, device):
    a, b, a_scale, b_scale = inputs = fp8_operands(2, 4, 32, 64, device)
    shifted = torch.cat([a.view(torch.uint8)[..., :1], a.view(torch.uint8)], -1).view(FP8)[..., 1:]
    both = torch.stack([a_scale, b_scale]).requires_grad_()
    out = torch.empty(4, 2, 32, device=device).transpose(0, 1)
    unaligned = torch.empty(1 + 2 * 4 * 32, device=device)[1:].view(2, 4, 32)
    for backend in ("auto", "dequantize", *(("cublas", "triton") if device == "cuda" else ())):
        for arguments, into in (
            ((a.transpose(0, 1).contiguous().transpose(0, 1), b.contiguous(), a_scale.item(), b_scale.cpu()), out),
            ((a, b, a_scale.cpu().numpy()[()], b_scale), out),
            ((shifted, b, both[:1], both[1]), unaligned),
        ):
            assert bmm_fp8(*arguments, torch.float32, into.zero_(), backend) is into
            assert not into.requires_grad
            assert_is_bmm(into, inputs, torch.float32, backend)


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (1, 0, 3, 4), (1, 2, 0, 4), (1, 2, 3, 0)], ids=str)
def test_empty_operands(shape):
    assert torch.equal(bmm_fp8(*fp8_operands(*shape), torch.float32), torch.zeros(shape[:3]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.zeros(1, 2, 4)}, "a must be a tensor of torch.float8_e4m3fn"),
        ({"b": None}, "b must be a tensor of torch.float8_e4m3fn, not NoneType"),
        ({"b": torch.zeros(1, 5, 3).to(FP8)}, r"not \[1, 2, 4\] and \[1, 5, 3\]"),
        ({"b": torch.zeros(1, 4, 3, device="meta").to(FP8)}, "b is on meta"),
        ({"b_scale": torch.ones(3)}, "b_scale must be one floating-point number"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"out": torch.zeros(1, 2, 4)}, r"out must be \[1, 2, 3\]"),
        ({"out": torch.zeros(1, 2, 3, requires_grad=True)}, "out requires a gradient"),
        ({"backend": "cudnn"}, "backend must be one of 'auto'"),
        ({"backend": "cublas"}, "backend='cublas' needs an NVIDIA GPU"),
        ({"backend": "triton"}, "backend='triton' needs an NVIDIA GPU"),
    ],
)
def test_a_mistake_is_named(tuner, change, message):
    arguments = dict(zip(("a", "b", "a_scale", "b_scale"), fp8_operands(1, 2, 3, 4), strict=True), dtype=torch.float32)
    with disttune.autotune(), pytest.raises((TypeError, ValueError), match=message):
        bmm_fp8(**arguments | change)


@on_each_device
def test_a_compiled_call_runs_the_eager_pick(tuner, device):
    inputs = fp8_operands(2, 4, 32, 64, device)
    with disttune.autotune():
        expected = bmm_fp8(*inputs, torch.bfloat16)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(bmm_fp8, fullgraph=True, dynamic=True, backend=backend)
    tuner.reset_statistics()
    assert torch.equal(compiled(*inputs, torch.bfloat16), expected)
    out = torch.zeros_like(expected)
    compiled(*inputs, torch.bfloat16, out)
    assert torch.equal(out, expected)
    assert (tuner.stats[OP_NAME].hits, tuner.stats[OP_NAME].misses) == (2, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_dual_out_loses_its_tangent_with_its_values(dtype):
    inputs = fp8_operands(2, 4, 16, 32)
    with forward_ad.dual_level():
        out = forward_ad.make_dual(*(torch.ones(2, 4, 16, dtype=dtype) for _ in range(2)))
        assert bmm_fp8(*inputs, dtype, out=out) is out
        result, tangent = forward_ad.unpack_dual(out)
    assert_is_bmm(result, inputs, dtype)
    assert not tangent.any()


@on_each_device
@pytest.mark.parametrize("is_tuned", [False, True])
def test_transforms_tracers_and_modes_get_torchs_own_ops(tuner, monkeypatch, device, is_tuned):
    a, b, *scales = inputs = fp8_operands(1, 4, 32, 64, device)
    other = a.view(torch.uint8).flip(1).view(FP8)
    one = torch.ones(1, 4, 32, device=device)

    def product(a):
        return bmm_fp8(a, b, *scales, torch.float32)

    if is_tuned:
        listed = type(RUNNER).get_valid_tactics
        monkeypatch.setattr(type(RUNNER), "get_valid_tactics", lambda *args: listed(*args)[1:2])  # a kernel of ours
        with disttune.autotune():
            product(a)
    assert_is_bmm(torch.func.grad(lambda s: (product(a) * s).sum())(one), inputs, torch.float32)
    assert_is_bmm(torch.func.jvp(lambda s: product(a) * s, (one,), (one,))[1], inputs, torch.float32)
    result, tangent = torch.func.jvp(lambda x: product(x.to(FP8)), (a.float(),), (a.float(),))
    assert_is_bmm(result, inputs, torch.float32)
    assert not tangent.any()
    with forward_ad.dual_level():
        result = bmm_fp8(a, b, forward_ad.make_dual(*scales), scales[1], torch.float32)
    assert_is_bmm(result, inputs, torch.float32)
    assert_is_bmm(make_fx(product)(a)(other), [other, b, *scales], torch.float32)
    with FlopCounterMode(display=False) as counter:
        product(a)
    assert counter.get_total_flops() == 2 * 4 * 32 * 64


@pytest.mark.parametrize("compiled", [False, True])
def test_an_operand_that_gets_no_gradient_is_named_once(tuner, caplog, compiled):
    a, scale = torch.ones(1, 2, 2).to(torch.float8_e4m3fn), torch.ones((), requires_grad=True)
    product = torch.compile(bmm_fp8, fullgraph=True, backend="aot_eager", disable=not compiled)
    with torch.no_grad():
        product(a, a.mT, scale, 1.0, torch.float32)
    assert "has no gradient" not in caplog.text
    for _ in range(2):
        assert not product(a, a.mT, scale, 1.0, torch.float32).requires_grad
    assert caplog.text.count("has no gradient") == 1
