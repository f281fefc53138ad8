"""A call of `linear` that is like an earlier hit skips the lookup, in compiled code or else in Python."""

import gc
import logging
import random
import re
import sys
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import disttune
from disttune.integrations.compiler.modes import is_dual
from disttune.ops import extensions, linear, linear_op
from disttune.ops.linear_op import OP_NAME
from disttune.ops.linear_runner import RUNNER
from disttune.ops.shortcut import Shortcut
from tests.ops.reference import assert_is_linear, operands, strided


class Subclass(torch.Tensor):
    pass


@pytest.fixture(autouse=True, params=["compiled", "without a compiler"])
def shortcut(request, monkeypatch):
    if request.param != "compiled":
        monkeypatch.setenv("CXX", "false")
        monkeypatch.setattr(linear_op, "_SHORTCUT", Shortcut(OP_NAME, linear_op._look_up_and_run))
    yield request.param
    assert linear_op._SHORTCUT.has_failed == (request.param != "compiled")


@pytest.fixture
def tune(tuner, monkeypatch):
    def tune(tactic, *inputs):
        with monkeypatch.context() as patch, disttune.autotune(retune=True):
            patch.setattr(type(RUNNER), "get_valid_tactics", lambda *args: [tactic])
            linear(*inputs)

    return tune


@pytest.fixture
def without_lookup(tuner, monkeypatch):
    def call(*inputs):
        with monkeypatch.context() as patch:
            patch.setattr(type(tuner.chooser), "choose", None)
            return linear(*inputs)

    return call


@pytest.mark.parametrize("tactic", [-1, "native", "native_packed", "blas", "transposed"])
def test_calls_of_equal_size_each_get_their_own_result(tune, without_lookup, on_any_rows, tactic):
    draw, calls = random.Random(0), []
    for n, k in ((6, 4), (4, 6)):
        for leading in ((), (1,), (6,), (2, 3), (3, 2), (1, 6, 1), (2, 1, 1, 1, 1, 1, 3)):
            dtype = draw.choice([torch.float32, torch.bfloat16, torch.float16])
            x, weight, bias = operands(torch.Size(leading).numel(), n, k, dtype)
            x = x.view(*leading, k)
            calls += [[x, weight, None], [x, torch.nn.Parameter(weight, requires_grad=False), bias]]
            calls.append([draw.choice([x, strided(x)]), draw.choice([weight, strided(weight)]), strided(bias)])
    for inputs in calls:
        tune(tactic, *inputs)
    for inputs in calls:
        linear(*inputs)
    for inputs in draw.sample(calls, len(calls)):
        y = without_lookup(*inputs)
        assert_is_linear(y, inputs)
        assert y.is_contiguous()


def test_a_repeated_default_has_gradients_and_autocast(shortcut, tune, without_lookup):
    x, weight, _ = operands(4, 8, 8)
    weight = weight.bfloat16().requires_grad_()
    with torch.autocast("cpu"):
        tune(-1, x, weight)
        linear(x, weight)
        y = (without_lookup if shortcut == "compiled" else linear)(x, weight)
        expected = F.linear(x, weight)
    assert torch.equal(y, expected)
    assert torch.equal(*(torch.autograd.grad(result.sum(), weight)[0] for result in (y, expected)))


@pytest.mark.parametrize("offset", [0, 16])
@pytest.mark.parametrize("position", range(3), ids=["x", "weight", "bias"])
def test_a_freed_tensor_gets_the_error_that_torch_gives(tune, position, offset):
    inputs = list(operands(4, 8, 8))
    tune("native", *inputs)
    linear(*inputs)
    freed = inputs[position] = torch.ones(offset + inputs[position].numel())[offset:].view_as(inputs[position])
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError) as expected:
        F.linear(*inputs)
    with pytest.raises(RuntimeError, match=re.escape(str(expected.value))):
        linear(*inputs)


def test_a_dispatch_mode_sees_the_product(tune):
    inputs = operands(4, 8, 8)
    tune("native", *inputs)
    linear(*inputs)
    with FlopCounterMode(display=False) as counter:
        linear(*inputs)
    assert counter.get_total_flops() == 2 * 4 * 8 * 8


def test_a_patch_of_torchs_call_ends_when_it_is_undone(tune, monkeypatch):
    inputs = operands(4, 8, 8)
    tune(-1, *inputs)
    with monkeypatch.context() as patch:
        patch.setattr(F, "linear", lambda *args: "patched")
        assert [linear(*inputs) for _ in range(2)] == ["patched"] * 2
    assert_is_linear(linear(*inputs), inputs)


def test_a_new_tuner_has_no_hits(tune, monkeypatch):
    inputs = operands(4, 8, 8)
    tune(-1, *inputs)
    linear(*inputs)
    monkeypatch.setattr(disttune.AutoTuner, "_instance", None)
    with pytest.raises(LookupError, match="no tuned tactic"), disttune.autotune(False, strict=True):
        linear(*inputs)


def test_an_interrupted_build_is_tried_again(tune, without_lookup, monkeypatch):
    inputs = operands(4, 8, 8)
    tune(-1, *inputs)
    monkeypatch.setattr(linear_op, "_SHORTCUT", Shortcut(OP_NAME, linear_op._look_up_and_run))
    with mock.patch.object(extensions, "load", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        linear(*inputs)
    linear(*inputs)
    assert_is_linear(without_lookup(*inputs), inputs)


def test_a_tensor_of_very_many_dimensions(tune):
    x, weight, bias = operands(2, 8, 8)
    inputs = [x.view(2, *[1] * 20, 8), weight, bias]
    tune("native", *inputs)
    for _ in range(3):
        assert_is_linear(linear(*inputs), inputs)


def test_a_tensor_that_changes_in_place_is_read_as_it_is_now(tune):
    x, weight, _ = operands(4, 8, 8)
    tune("native", x, weight)
    for change in (lambda: None, weight.t_, lambda: x.resize_(2, 8), lambda: setattr(weight, "data", torch.ones(3, 8))):
        change()
        for _ in range(2):
            assert_is_linear(linear(x, weight), [x, weight, None])


def test_hits_hold_no_tensor_and_leak_no_reference(tuner, tune):
    x, weight, _ = operands(4, 8, 8)
    tune("native", x, weight)
    linear(x, weight)
    watched = x, weight, tuner.stats[OP_NAME], is_dual
    before = list(map(sys.getrefcount, watched))
    for _ in range(50):
        tuner.state.table.invalidate()
        results = [weakref.ref(linear(x, weight)) for _ in range(3)]
    assert list(map(sys.getrefcount, watched)) == before
    results.append(weakref.ref(weight))
    del weight, watched
    gc.collect()
    assert [result() for result in results] == [None] * 4


def test_statistics_that_are_held_or_reset_stay_exact(tuner, tune):
    x, weight, _ = operands(4, 8, 8)
    tune(-1, x, weight)
    old = tuner.stats[OP_NAME]
    old.hits = 0
    for _ in range(300):
        linear(x, weight)
    tuner.reset_statistics()
    for _ in range(2):
        linear(x, weight)
    assert (old.hits, tuner.stats[OP_NAME].hits) == (300, 2)


def test_threads_serve_while_their_hits_are_dropped(tuner, tune):
    inputs = operands(4, 8, 8)
    tune("native", *inputs)
    expected, right = linear(*inputs), []
    threads = [
        threading.Thread(target=lambda: right.extend(torch.equal(linear(*inputs), expected) for _ in range(300)))
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        tuner.state.table.invalidate()
        linear(*inputs)
    assert right == [True] * 900


def test_a_failed_build_warns_once_and_in_the_warm_up(shortcut, tune, caplog):
    inputs = operands(4, 8, 8)
    with caplog.at_level(logging.WARNING, "disttune"):
        tune(-1, *inputs)
        warnings = list(caplog.messages)
        linear(*inputs)
    assert caplog.messages == warnings
    assert ["false exited with 1" in text and "CXX" in text for text in warnings] == [True] * (shortcut != "compiled")


def test_a_repeated_default_is_counted_and_gives_way_to_a_new_pick(tuner, monkeypatch):
    x, weight, _ = operands(4, 8, 8)

    def tune(only):
        with monkeypatch.context() as patch, disttune.autotune(retune=True):
            patch.setattr(type(RUNNER), "get_valid_tactics", lambda *args: [only])
            patch.setattr(type(RUNNER), "forward", lambda self, inputs, tactic=-1: F.linear(*inputs))
            linear(x, weight)
        tuner.reset_statistics()

    tune(-1)
    assert all(torch.equal(linear(x, weight), F.linear(x, weight)) for _ in range(4))
    linear(x.t().contiguous().t(), weight)
    assert (tuner.stats[OP_NAME].hits, tuner.stats[OP_NAME].misses) == (4, 1)
    tune("no such tactic")
    with pytest.raises(ValueError, match="no such tactic"):
        linear(x, weight)


def with_dual(x, weight):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(linear(forward_ad.make_dual(x, x), weight)).tangent


def with_fakes(x, weight):
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert isinstance(linear(x, weight), FakeTensor)
    return F.linear(x, weight)


UNLIKE_THE_KEPT_CALL = {
    "forward mode": with_dual,
    "fake mode": with_fakes,
    "vmap": lambda x, w: torch.vmap(lambda one: linear(x, w) * one)(torch.ones(1))[0],
    "make_fx": lambda x, w: make_fx(lambda x, w: linear(x, w))(x, w)(2 * x, w) / 2,
    "pre-dispatch": lambda x, w: make_fx(lambda x, w: linear(x, w), pre_dispatch=True)(x, w)(2 * x, w) / 2,
    "jit": lambda x, w: torch.jit.trace(lambda x, w: linear(x, w), (x, w), check_trace=False)(2 * x, w) / 2,
    "negated": lambda x, w: linear(torch._neg_view(-x), w),
    "sparse": lambda x, w: linear(x, w.to_sparse()),
    "subclass": lambda x, w: linear(x.as_subclass(Subclass), w).as_subclass(torch.Tensor),
    "nested": lambda x, w: linear(torch.nested.as_nested_tensor([x]), w).unbind()[0],
    "strides": lambda x, w: linear(x, w.t().contiguous().t()),
    "dtype": lambda x, w: linear(x.double(), w.double()).float(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*nested tensors")
@pytest.mark.parametrize("case", UNLIKE_THE_KEPT_CALL)
def test_a_kept_hit_serves_no_call_that_differs_in_more_than_shapes(tuner, monkeypatch, case):
    monkeypatch.setattr(type(RUNNER), "get_valid_tactics", lambda *args: ["native"])
    x, weight, _ = operands(4, 8, 8)
    with disttune.autotune():
        linear(x, weight)
    linear(x, weight)
    with monkeypatch.context() as patch:
        patch.setattr(type(tuner.chooser), "choose", None)
        linear(x, weight)  # kept, so it isn't looked up
    tuner.reset_statistics()
    assert torch.allclose(UNLIKE_THE_KEPT_CALL[case](x, weight), F.linear(x, weight), atol=1e-5)
    assert tuner.stats.of(OP_NAME).hits == 0


def test_a_hit_that_was_kept_without_gradients_gives_them_later(tuner, monkeypatch):
    monkeypatch.setattr(type(RUNNER), "get_valid_tactics", lambda *args: ["native"])
    x, weight, _ = operands(4, 8, 8)
    weight.requires_grad_()
    with torch.no_grad():
        with disttune.autotune():
            linear(x, weight)
        assert not any(linear(x, weight).requires_grad for _ in range(2))
    linear(x, weight).sum().backward()
    assert torch.allclose(weight.grad, x.sum(0).expand(8, 8))


def test_a_repeated_hit_follows_the_mode_and_the_cache(tuner, monkeypatch):
    monkeypatch.setattr(type(RUNNER), "get_valid_tactics", lambda *args: ["onednn"])
    x, weight, bias = operands(4, 8, 8)
    with disttune.autotune():
        linear(x, weight, bias)

    def counts(call, expected):
        tuner.reset_statistics()
        for _ in range(3):
            torch.testing.assert_close(call(), expected)
        return tuner.stats.of(OP_NAME).hits, tuner.stats.of(OP_NAME).misses

    y = F.linear(x, weight, bias)
    assert counts(lambda: linear(x, weight, bias), y) == (3, 0)
    assert counts(lambda: linear(x.view(2, 2, 8), weight, bias), y.view(2, 2, 8)) == (3, 0)
    assert counts(lambda: linear(torch._neg_view(x), weight, bias), F.linear(-x, weight, bias)) == (0, 0)
    with torch.autocast("cpu"):
        assert counts(lambda: linear(x, weight, bias), F.linear(x, weight, bias)) == (0, 0)
    linear(x, weight, bias.requires_grad_()).sum().backward()
    assert torch.equal(bias.grad, torch.full((8,), 4.0))

    with torch.no_grad():
        with tuner.capture() as combinations:
            linear(x, weight, bias)
        assert [item[0][1] for item in combinations] == ["onednn"]
        assert counts(lambda: linear(x, weight, bias), y) == (3, 0)
        tuner.clear_cache()
        assert counts(lambda: linear(x, weight, bias), y) == (0, 3)
