import re

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import disttune
from disttune.ops import linear, linear_cpu, native
from disttune.ops.linear_cpu import Batched, Blocked
from disttune.ops.linear_op import OP_NAME
from disttune.ops.linear_runner import CONFIG, MAX_ROWS, RUNNER, bucket_of, buckets_up_to
from tests.ops.reference import assert_is_linear, operands, strided
from tests.tuner.scripted import Clock

TACTICS = [-1, "transposed", "matvec", Blocked("columns", 4), Blocked("rows", 2), Batched(8)]
ONEDNN = ["onednn", "onednn_transposed"] if torch.backends.mkldnn.is_available() else []
every_tactic = pytest.mark.parametrize("tactic", TACTICS, ids=str)
every_float32_tactic = pytest.mark.parametrize("tactic", [*TACTICS, *ONEDNN, *native.TACTICS], ids=str)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("bucket", "n"), [(1, 2112), (4, 136), (1024, 9)])
def test_a_listed_tactic_is_right_within_and_above_its_bucket(bucket, n, bias, dtype):
    tactics = RUNNER.get_valid_tactics(operands(bucket, n, 33, dtype, bias=bias), None)
    assert tactics[0] == -1
    assert any(isinstance(tactic, Blocked) for tactic in tactics)
    for rows in (bucket // 2 + 1, bucket, bucket + 3):
        inputs = operands(rows, n, 33, dtype, bias=bias)
        for tactic in tactics:
            assert_is_linear(RUNNER(inputs, tactic=tactic), inputs, tactic)


def test_the_matrix_vector_path_is_listed_for_few_rows_only():
    assert {"transposed", "matvec"} <= set(RUNNER.get_valid_tactics(operands(1, 8, 8), None))
    assert "matvec" not in RUNNER.get_valid_tactics(operands(64, 8, 8), None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_onednn_is_listed_for_float32_only(dtype):
    listed = RUNNER.get_valid_tactics(operands(4, 8, 8, dtype), None)
    assert [tactic for tactic in listed if tactic in ONEDNN] == (ONEDNN if dtype == torch.float32 else [])


@every_float32_tactic
def test_float32_gradients_match_those_of_torch(pick, tactic):
    pick(tactic)
    inputs = [t.requires_grad_() for t in operands(3, 5, 4)]
    actual, expected = (torch.autograd.grad(op(*inputs).sigmoid_().sum(), inputs) for op in (linear, F.linear))
    assert all(torch.allclose(a, b, atol=1e-5) for a, b in zip(actual, expected, strict=True))


def test_an_unknown_tactic_is_named():
    with pytest.raises(ValueError, match="no tactic 'fastest'"):
        RUNNER(operands(1, 8, 8), tactic="fastest")


def test_rows_round_up_to_a_power_of_two_below_the_cap():
    assert [bucket_of(rows) for rows in (1, 3, 8, 9, MAX_ROWS + 1)] == [1, 4, 8, 16, MAX_ROWS]
    assert buckets_up_to(5) == (1, 2, 4, 8)
    assert buckets_up_to(10**9)[-1] == MAX_ROWS


@every_float32_tactic
@pytest.mark.parametrize("leading", [(), (1,), (6,), (2, 3), (1, 3, 1, 2)], ids=str)
def test_any_leading_dimensions(pick, tactic, leading):
    lookups = pick(tactic)
    x, weight, bias = operands(torch.Size(leading).numel(), 9, 7)
    inputs = [x.view(*leading, 7), weight, bias]
    assert_is_linear(linear(*inputs), inputs)
    assert lookups[0][0].shape == x.shape


@every_float32_tactic
def test_any_strides(pick, tactic):
    lookups = pick(tactic)
    x, weight, bias = operands(6, 9, 7)
    layouts = [
        [x[:, :1].t(), weight[:, :6], bias],
        [x[:1].t().contiguous().t(), weight[:1].t().contiguous().t(), bias[:1]],
        [x[:, 2:3], weight[:, 2:3], bias],
        [strided(x), strided(weight), strided(bias)],
        [x.t().contiguous().t(), weight.t().contiguous().t(), None],
        [x.view(2, 3, 7).transpose(0, 1), weight, bias],
        [x[:1].expand(6, 7), weight[:1].expand(9, 7), bias[:1].expand(9)],
    ]
    for inputs in layouts:
        assert_is_linear(linear(*inputs), inputs)
    assert len(lookups) == len(layouts)


class Subclass(torch.Tensor):
    pass


X, W, B = operands(3, 5, 4)
LEFT_TO_TORCH = {
    "no rows": (X[:0], W, B),
    "no terms": (X[:, :0], W[:, :0], B),
    "no columns": (X, W[:0], B[:0]),
    "vector weight": (X, W[0], None),
    "broadcast bias": (X, W, B[:1]),
    "matrix bias": (X, W, B.expand(3, 5)),
    "integers": (X.long(), W.long(), None),
    "complex": (X.cfloat(), W.cfloat(), None),
    "sparse": (X, W.to_sparse(), None),
    "subclass": (X.as_subclass(Subclass), W, B),
}
BAD = {
    "widths": (X, W[:, :3], None),
    "scalar": (X[0, 0], W, None),
    "dtypes": (X.double(), W, None),
    "bias dtype": (X, W, B.double()),
    "bias length": (X, W, B[:2]),
    "3-d weight": (X, W[None], None),
    "list": (X.tolist(), W, None),
    "no weight": (X, None, None),
    "number as bias": (X, W, 1.0),
}


@pytest.mark.parametrize("case", LEFT_TO_TORCH)
def test_what_no_tactic_covers_goes_to_torch(pick, case):
    lookups = pick("transposed")
    actual, expected = linear(*LEFT_TO_TORCH[case]), F.linear(*LEFT_TO_TORCH[case])
    assert type(actual) is type(expected)
    assert torch.equal(actual, expected)
    assert not lookups


@pytest.mark.parametrize("case", BAD)
def test_bad_input_gets_the_error_that_torch_gives(pick, case):
    pick("transposed")
    with pytest.raises((RuntimeError, TypeError)) as expected:
        F.linear(*BAD[case])
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        linear(*BAD[case])


@every_tactic
@pytest.mark.parametrize("wanted", [(1, 1, 1), (1, 0, 0), (0, 1, 0), (0, 0, 1)], ids=str)
def test_gradients(pick, tactic, wanted):
    lookups = pick(tactic)
    x, weight, bias = operands(3, 5, 2, torch.float64)
    inputs = [t.requires_grad_(bool(flag)) for t, flag in zip((x[None], weight, bias), wanted, strict=True)]
    assert torch.autograd.gradcheck(linear, inputs, fast_mode=True)
    assert not any(t.requires_grad for t in lookups[0])


@every_tactic
def test_second_derivatives_and_changing_the_result_in_place(pick, tactic):
    pick(tactic)
    inputs = [t.requires_grad_() for t in operands(1, 5, 2, torch.float64)]
    assert torch.autograd.gradgradcheck(lambda *args: linear(*args).sigmoid_(), inputs, fast_mode=True)


@pytest.mark.parametrize("picks", [(-1, "transposed"), ("transposed", -1)], ids=str)
@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_checkpoint_has_the_right_gradients_when_the_pick_changes(pick, picks, is_frozen):
    x, weight, bias = operands(4, 4, 4)  # square, so that torch can't tell the saved tensors apart
    leaves = [t.requires_grad_() for t in ([x] if is_frozen else [x, weight, bias])]
    pick(picks[0])
    y = checkpoint(lambda x: linear(x, weight, bias).sin(), x, use_reentrant=False)
    pick(picks[1])
    actual, expected = (torch.autograd.grad(result.sum(), leaves) for result in (y, F.linear(x, weight, bias).sin()))
    torch.testing.assert_close(actual, expected)


def test_function_transforms_and_forward_mode(pick):
    pick(Blocked("columns", 2))
    assert torch.allclose(torch.vmap(lambda row: linear(row, W, B))(X), F.linear(X, W, B), atol=1e-6)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(linear(forward_ad.make_dual(X, 2 * X), W, B)).tangent
    assert torch.allclose(tangent, F.linear(2 * X, W), atol=1e-6)


@every_tactic
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(pick, tactic, weight_dtype):
    lookups = pick(tactic)
    x = X.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        y = linear(x, W.to(weight_dtype), B)
    assert_is_linear(y, [t.bfloat16() for t in (X, W, B)])
    assert bool(lookups) == (weight_dtype == torch.bfloat16)
    y.sum().backward()
    assert torch.allclose(x.grad, W.sum(0).expand(3, 4), atol=0.03)


def test_untuned_it_gives_the_same_bits_as_torch(tuner):
    assert torch.equal(linear(X, W, B), F.linear(X, W, B))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_one_call_tunes_all_smaller_buckets_and_they_survive_in_the_file(tuner, tmp_path, mode):
    x, weight, bias = operands(3, 130, 16)
    weight = torch.nn.Parameter(weight)
    with mode(), disttune.autotune(cache_path=tmp_path / "cache.json"):
        assert_is_linear(linear(x, weight, bias), [x, weight, bias])
    assert len(tuner.profiling_cache.get_specific_custom_op(OP_NAME)) == 3

    tuner.clear_cache()
    with mode(), disttune.autotune(False, tmp_path / "cache.json", strict=True):
        for rows in (x[0], x[:1], x[:2], x[None]):
            assert_is_linear(linear(rows, weight, bias), [rows, weight, bias])


def test_many_rows_need_a_larger_lead_on_the_cpu(tuner, monkeypatch):
    def staged(self, inputs, tactic):
        return lambda: Clock.spend(1000 if tactic == -1 else 880) or F.linear(*inputs)

    monkeypatch.setattr(type(RUNNER), "get_valid_tactics", lambda *args: [-1, "transposed"])
    monkeypatch.setattr(type(RUNNER), "as_served", staged)
    Clock.install(monkeypatch.setattr)
    with disttune.autotune():
        linear(*operands(128, 8, 8))
    picks = {entry.key.shapes[0][0]: entry.tactic for entry in tuner.state.table.in_use()}
    assert (picks[64], picks[128]) == ("transposed", -1)


@pytest.mark.parametrize("tactic", ["transposed", *ONEDNN[1:]])
def test_a_transposed_pick_leaves_a_ragged_count_of_rows_to_torch(tuner, monkeypatch, tactic):
    x, weight, bias = operands(64, 8, 8)
    monkeypatch.setattr(type(RUNNER), "get_valid_tactics", lambda *args: [tactic])
    with disttune.autotune():
        linear(x, weight, bias)
    run, transposed = linear_cpu.run, []
    monkeypatch.setattr(linear_cpu, "run", lambda *call: transposed.append(len(call[1])) or run(*call))
    with disttune.autotune(False, strict=True):
        for rows in (3, 4, 9, 33, 48, 63, 64):
            inputs = [x[None, :rows], weight, bias]
            for _ in ("a first hit", "a repeated one"):
                assert_is_linear(linear(*inputs), inputs)
    assert transposed == [4, 4, 48, 48, 64, 64]


def test_the_context_chooses_the_strategy():
    assert CONFIG.distributed_tuning_strategy is None
