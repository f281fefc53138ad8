"""The tolerance is the default's own noise, as measured."""

import functools

import pytest
import torch

from tests.tuner.scripted import evidence
from tests.verify import rivals
from tests.verify.duels import is_accepted, is_rejected

pytestmark = pytest.mark.usefixtures("scripted")

HALVES = [torch.bfloat16, torch.float16]
CANCELLING = [(16, 40), (1, 8)]


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize(("rows", "gain"), CANCELLING)
def test_rows_that_cancel_raise_no_alarm(rows, gain, dtype):
    inputs = [x.to(dtype) for x in rivals.cancelling_operands(rows, gain)]
    assert is_accepted(rivals.product, rivals.blocked_product, inputs)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize(("rows", "gain"), [*CANCELLING, (0, 1)])
@pytest.mark.parametrize(
    "broken",
    [
        lambda x, w: (rivals.product(x, w).float() * 1.02).to(x.dtype),
        functools.partial(rivals.blocked_product, lost=32),
    ],
    ids=["2% scale", "lost block"],
)
def test_they_excuse_no_fault(broken, rows, gain, dtype):
    assert is_rejected(rivals.product, broken, [x.to(dtype) for x in rivals.cancelling_operands(rows, gain)])


@pytest.mark.parametrize("seed", range(10))
def test_one_sum_that_cancels_to_almost_nothing_is_accepted(seed):
    x = torch.randn(4096, generator=torch.Generator().manual_seed(seed))
    x = (x - x.mean()).bfloat16()[None]
    assert is_accepted(rivals.row_sum, rivals.blocked_sum, [x])


def test_float32_on_the_cpu_may_not_be_computed_in_16_bits():
    assert is_rejected(torch.mm, lambda x, w: (x.half() @ w.half()).float(), rivals.operands(inner=256))


@pytest.mark.parametrize("dtype", rivals.FP8, ids=str)
def test_fp8_operands_do_not_hide_an_error_of_a_few_percent(dtype):
    def product(x, w):
        return (x.float() @ w.float()).bfloat16()

    assert is_rejected(product, lambda x, w: product(x, w) * 1.04, [x.to(dtype) for x in rivals.operands(inner=512)])


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_an_added_mask_excuses_nothing(fill):
    inputs = [torch.randn(64, 64), torch.full((64, 64), fill).triu(1)]
    assert is_rejected(torch.add, lambda x, mask: x + 0.01 + mask, inputs)


def test_what_an_op_leaves_unwritten_excuses_nothing():
    def op(factor):
        return lambda x, out: out.__setitem__((..., slice(None, None, 2)), x * factor)

    assert is_rejected(op(1), op(1.01), [torch.randn(64, 32), torch.randn(64, 64) * 5000])


def test_positions_are_not_nudged():
    inputs = [torch.randn(4096).bfloat16(), torch.arange(4096.0)]
    assert is_rejected(lambda x, at: x * at.sin(), lambda x, at: x * (at + 0.5).sin(), inputs)


def dropout(x, scale=2):
    return x * (torch.rand_like(x) < 0.5) * scale


@pytest.mark.parametrize(
    ("rival", "check"),
    [
        (dropout, is_accepted),
        (functools.partial(dropout, scale=1), is_rejected),
        (lambda x: (dropout(x), torch.rand(1))[0], is_rejected),
    ],
    ids=["the same", "not rescaled", "draws more"],
)
def test_a_random_default_is_compared_under_the_same_seed(rival, check):
    x = torch.randn(64, 64)
    before = torch.get_rng_state()
    assert check(dropout, rival, [x]) and torch.equal(torch.get_rng_state(), before)


def test_so_is_one_that_draws_from_an_argument():
    def noisy(x, generator):
        return x + torch.rand(x.shape, generator=generator)

    generator = torch.Generator().manual_seed(1)
    assert is_accepted(noisy, noisy, [torch.randn(8), generator]) and not evidence().failures
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(1).get_state())
