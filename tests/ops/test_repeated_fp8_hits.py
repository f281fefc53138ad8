"""A call of `bmm_fp8` that is like an earlier hit skips the checks and the lookup."""

import itertools
import weakref

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import disttune
from disttune.ops import bmm_fp8, fp8_op, linear
from disttune.ops.fp8_op import OP_NAME
from disttune.ops.fp8_runner import RUNNER
from disttune.ops.shortcut import Shortcut
from tests.ops.reference import assert_is_bmm, assert_is_linear, fp8_operands, on_each_device, operands, strided

with_the_default_and_a_kernel = pytest.mark.parametrize("position", [0, 1], ids=["default", "kernel"])


@pytest.fixture
def keep(tuner, monkeypatch):
    """Tunes with only the tactic at `position` in the list, and makes the first hit."""
    listed = type(RUNNER).get_valid_tactics

    def keep(position, *call):
        with monkeypatch.context() as patch, disttune.autotune():
            patch.setattr(type(RUNNER), "get_valid_tactics", lambda *args: listed(*args)[position:][:1])
            bmm_fp8(*call)
        result = bmm_fp8(*call)
        tuner.reset_statistics()
        bmm_fp8(*call)
        return result

    return keep


@pytest.fixture
def without_checks(monkeypatch):
    def call(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(fp8_op, "_result_shape", None)
            return bmm_fp8(*arguments)

    return call


@on_each_device
@with_the_default_and_a_kernel
def test_each_form_of_call_repeats_with_its_own_values(keep, without_checks, device, position):
    forms_of_scale = [lambda s: s, lambda s: s.view(1), lambda s: s.cpu().double(), torch.Tensor.item]
    a, b, *scales = fp8_operands(2, 2, 32, 64, device)
    others = a.view(torch.uint8).flip(1).view(a.dtype), b, -2 * scales[0], scales[1] / 2
    for form, dtype, has_out in itertools.product(forms_of_scale, [torch.float32, torch.bfloat16], [False, True]):
        first_out, out = torch.empty(2, 2, 2, 32, dtype=dtype, device=device) if has_out else (None, None)
        first = keep(position, a, b, *map(form, scales), dtype, first_out).clone()
        result = without_checks(*others[:2], *map(form, others[2:]), dtype, out)
        assert_is_bmm(result, others, dtype)
        assert result is out or not has_out
        assert result.is_contiguous()
        assert torch.equal(without_checks(a, b, *map(form, scales), dtype, out), first)


@with_the_default_and_a_kernel
@pytest.mark.parametrize("form", [lambda s: s, lambda s: s.view(1)], ids=["scalars", "adapted scales"])
def test_a_bad_call_doesnt_make_dynamo_trace_the_picks(keep, position, form):
    a, b, *scales = fp8_operands(2, 2, 32, 64)
    scales = [form(scale) for scale in scales]
    expected = 2 * keep(position, a, b, *scales, torch.float32)
    torch.compiler.reset()
    torch._dynamo.utils.clear_compilation_metrics()
    compiled = torch.compile(lambda a, b: 2 * bmm_fp8(a, b, *scales, torch.float32), backend="eager")
    try:
        with pytest.raises(ValueError, match="a must be"):
            compiled(a, b.mT)
        assert torch.equal(compiled(a, b), expected)
        assert compiled(a[:1], b[:1]).shape == (1, 2, 32)  # a miss
        frames = {record.co_name for record in torch._dynamo.utils.get_compilation_metrics()}
    finally:
        torch.compiler.reset()
    assert frames - {"is_dual"} == {"<lambda>", "bmm_fp8"}


def test_repeats_are_counted_for_their_own_op_and_end_with_the_entry(tuner, keep, without_checks):
    inputs, dense = fp8_operands(1, 2, 8, 8), operands(2, 8, 8)
    with disttune.autotune():
        linear(*dense)
    keep(0, *inputs, torch.float32)
    for _ in range(3):
        result = weakref.ref(without_checks(*inputs, torch.float32, None, "".join(["au", "to"])))
        assert_is_linear(linear(*dense), dense)
    assert result() is None
    assert (tuner.stats[OP_NAME].hits, tuner.stats["disttune::linear"].hits) == (4, 3)
    tuner.clear_cache()
    with pytest.raises(LookupError, match="no tuned tactic"), disttune.autotune(False, strict=True):
        bmm_fp8(*inputs, torch.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"backend": "cublas"}, "needs an NVIDIA GPU"),
        ({"backend": None}, "backend must be"),
        ({"dtype": torch.float64}, "dtype must be"),
        ({"a_scale": "1"}, "a_scale must be"),
        ({"a_scale": torch.tensor(1)}, "a_scale must be"),
        ({"out": torch.empty(1, 2, 8).half()}, "out must be"),
        ({"out": torch.empty(1, 2, 8, requires_grad=True)}, "out requires a gradient"),
    ],
)
@pytest.mark.parametrize("with_grad", [False, True])
def test_a_mistake_is_named_after_a_right_call(keep, change, message, with_grad):
    arguments = dict(zip(("a", "b", "a_scale", "b_scale"), fp8_operands(1, 2, 8, 8), strict=True))
    arguments |= {"dtype": torch.float32, "out": torch.empty(1, 2, 8)}
    with torch.set_grad_enabled(with_grad):
        keep(0, *arguments.values())
        with pytest.raises((TypeError, ValueError), match=message):
            bmm_fp8(**arguments | change)


@with_the_default_and_a_kernel
def test_calls_that_are_unlike_the_kept_one_stay_right(keep, position):
    a, b, a_scale, b_scale = inputs = fp8_operands(1, 4, 8, 16)
    keep(position, *inputs, torch.float32)
    learned = a_scale.clone().requires_grad_()
    with torch.no_grad():
        keep(position, a, b, learned, b_scale, torch.float32)

    def product(scale=a_scale, out=None):
        return bmm_fp8(a, b, scale, b_scale, torch.float32, out)

    for _ in range(3):
        results = [product(learned), product(np.float32(a_scale)), product(torch._neg_view(-a_scale))]
        results += [product(out=strided(torch.empty(1, 4, 8))), make_fx(lambda s: product(s))(2 * a_scale)(a_scale)]
        with torch.autocast("cpu"):
            results.append(product())
        with FlopCounterMode(display=False) as counter:
            results.append(product())
        assert counter.get_total_flops() == 2 * 4 * 8 * 16
        for index, result in enumerate(results):
            assert_is_bmm(result, inputs, torch.float32, index)
            assert not result.requires_grad


def test_forward_mode_gets_torchs_own_ops(tuner, keep):
    inputs = fp8_operands(1, 4, 8, 16)
    keep(1, *inputs, torch.float32)
    with forward_ad.dual_level():
        assert_is_bmm(bmm_fp8(*inputs, torch.float32), inputs, torch.float32)
    assert tuner.stats[OP_NAME].hits == 1


@on_each_device
def test_autograd_and_cuda_graphs_see_a_repeat_write_its_result(keep, without_checks, device):
    inputs, out = fp8_operands(1, 4, 32, 64, device), torch.empty(1, 4, 32, device=device)
    keep(1, *inputs, torch.float32, out)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    without_checks(*inputs, torch.float32, out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            without_checks(*inputs, torch.float32, out)
        inputs[2].neg_()
        graph.replay()
    assert_is_bmm(out, inputs, torch.float32)


def test_without_a_compiler_every_hit_is_looked_up(tuner, keep, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setattr(fp8_op, "_SHORTCUT", Shortcut(OP_NAME, fp8_op._check_and_run))
    inputs = fp8_operands(1, 4, 8, 16)
    assert_is_bmm(keep(0, *inputs, torch.float32), inputs, torch.float32)
    assert tuner.stats[OP_NAME].hits == 1
    assert ["shortcut of disttune::bmm_fp8" in text for text in caplog.messages] == [True]
