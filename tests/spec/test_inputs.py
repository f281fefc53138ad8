"""A bucket's inputs are made of the caller's values, without repeating them in order."""

import numpy as np
import pytest
import torch

from disttune import TuningConfig
from disttune.spec.inputs import build_inputs, stride_order


def grown(*inputs, rows=64):
    return build_inputs(TuningConfig(), inputs, tuple((rows, *x.shape[1:]) for x in inputs))


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.complex128, torch.int64, torch.uint32, torch.bool],
    ids=str,
)
@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.permute(2, 0, 1), lambda x: x[1:2, ::2], lambda x: x.mT])
@pytest.mark.parametrize("shape", [(40, 2, 2), (2, 40, 2), (9, 1, 11), (1, 1, 1), (0, 9, 9)])
def test_values_dtype_and_stride_order_are_the_callers(dtype, layout, shape):
    x = layout(torch.arange(1.0, 61.0).view(3, 4, 5).to(dtype))
    (built,) = build_inputs(TuningConfig(), [x], (shape,))
    assert (built.shape, built.dtype) == (shape, dtype)
    assert set(built.flatten().tolist()) <= set(x.flatten().tolist())
    assert min(*shape, *x.shape) < 2 or stride_order(built) == stride_order(x)
    corner = tuple(slice(min(sizes)) for sizes in zip(shape, x.shape, strict=True))
    assert built[corner].tolist() == x[corner].tolist()


def test_rows_stay_whole_and_beside_the_rows_of_other_inputs():
    experts = torch.arange(20).view(5, 4)
    built, weights, firsts = grown(experts, experts.float(), experts[:, 0])
    assert all(row in experts.tolist() for row in built.tolist())
    assert torch.equal(weights, built.float()) and torch.equal(firsts, built[:, 0])
    assert not any(torch.equal(built, built[torch.arange(64) % period]) for period in range(1, 33))


def test_a_single_row_is_rotated_unless_it_holds_integers_or_a_square_matrix():
    floats, ints, square = grown(torch.arange(8.0)[None], torch.arange(8)[None], torch.rand(1, 4, 4).tril())
    assert (floats[1:] != floats[0]).all() and (floats.sort(1).values == floats[0]).all()
    assert (ints == ints[0]).all() and (square == square[0]).all()


def test_growing_is_repeatable_and_draws_from_no_global_generator():
    x = torch.randn(3, 8)
    state, numpy_state = torch.get_rng_state(), np.random.get_state()
    assert torch.equal(*grown(x), *grown(x))
    assert torch.equal(state, torch.get_rng_state())
    np.testing.assert_equal(np.random.get_state(), numpy_state)
