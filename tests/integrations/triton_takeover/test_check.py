"""Which configuration of a Triton kernel may win, although none of them is a default."""

import pytest
import torch
import triton
import triton.language as tl

from disttune import autotune
from disttune.integrations.triton.outputs import only_stored
from disttune.verify import launching
from tests.integrations.triton_takeover.kernels import DEVICE, FAST, SLOW, config, grid, tuned
from tests.tuner.scripted import evidence, stats

pytestmark = [pytest.mark.usefixtures("taken_over"), *([pytest.mark.gpu] if DEVICE == "cuda" else [])]

WIDTH = 64


def random(*shape):
    return torch.randn(shape, device=DEVICE)


def racing(sizes, fastest, **meta):
    return [config(FAST if size == fastest else SLOW * (1 + size // 128), BLOCK=size, **meta) for size in sizes]


def winner(kernel, launch_grid, *arguments):
    with autotune():
        kernel[launch_grid](*arguments)
    return kernel.best_config.kwargs["BLOCK"]


def evidence_of(function):
    return evidence(f"triton::{__name__}.{function.fn.__name__}")


@triton.jit
def row_op(X, Y, n, BLOCK: tl.constexpr, OP: tl.constexpr):
    """Has no loop, so a block that is narrower than a row is wrong."""
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(X + row * n + at, mask=at < n, other=0.0)
    if OP == "sum":
        tl.store(Y + row * n, tl.sum(x, 0))
    elif OP == "softmax":
        powers = tl.where(at < n, tl.exp(x), 0.0)
        tl.store(Y + row * n + at, powers / tl.sum(powers, 0), mask=at < n)
    elif OP == "centre":
        tl.store(Y + row * n + at, x - tl.sum(x, 0) / tl.minimum(n, BLOCK), mask=at < n)
    else:
        tl.store(Y + row * n + at, 2 * x, mask=at < n)


@pytest.mark.parametrize("op", ["double", "sum", "softmax", "centre"])
@pytest.mark.parametrize("make_output", [torch.zeros_like, torch.rand_like])
@pytest.mark.parametrize(
    ("sizes", "fastest"),
    [((64, 32), 32), ((64, 16, 32), 16), ((32, 64, 128), 128), ((32, 128, 64), 32), ((16, 32, 64, 128), 32)],
)
def test_a_configuration_that_covers_part_of_a_row_neither_wins_nor_decides(op, make_output, sizes, fastest):
    x = random(4, WIDTH)
    block = winner(tuned(row_op, racing(sizes, fastest, OP=op)), (4,), x, make_output(x), WIDTH)
    assert block == max(fastest, WIDTH) and evidence_of(row_op).verified


def test_a_first_configuration_that_leaves_a_gap_loses_although_it_is_the_fastest():
    assert winner(tuned(row_op, racing((32, 64), 32, OP="")), (4,), random(4, WIDTH), random(4, WIDTH), WIDTH) == 64


def test_configurations_that_leave_the_same_gap_do_not_outvote_the_first():
    configs = [config(SLOW, BLOCK=64, OP=""), *(config(FAST, warps, BLOCK=32, OP="") for warps in (1, 2, 4))]
    assert winner(tuned(row_op, configs), (4,), random(4, WIDTH), random(4, WIDTH), WIDTH) == 64


@triton.jit
def block_folds(X, Out, n, BLOCK: tl.constexpr, OP: tl.constexpr, LOSES: tl.constexpr):
    """Folds each block of X's rows into one row of Out."""
    at, columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 8)
    x = tl.load(X + at[:, None] * 8 + columns, mask=at[:, None] < n - LOSES, other=0.0)
    tl.store(Out + tl.program_id(0) * 8 + columns, tl.sum(x, 0) if OP == "sum" else tl.max(x, 0))


@pytest.mark.parametrize(("op", "loses"), [("sum", 0), ("max", 0), ("sum", 4)])
@pytest.mark.parametrize("sizes", [(16, 64), (64, 16)])
@pytest.mark.parametrize("zeroed", ["by the caller", "by a hook", "never"])
def test_partial_results_pass_only_if_they_fold_to_the_same(op, loses, sizes, zeroed):
    configs = [config(SLOW, BLOCK=sizes[0], OP=op, LOSES=0), config(FAST, BLOCK=sizes[1], OP=op, LOSES=loses)]
    kernel = tuned(block_folds, configs, reset_to_zero=["Out"] if zeroed == "by a hook" else None)
    out = random(8, 8) * (zeroed != "by the caller")
    assert winner(kernel, grid, random(128, 8), out, 128) == sizes[0 if loses else 1]
    assert evidence_of(block_folds).verified


@triton.jit
def add_through(Table, n, BLOCK: tl.constexpr):
    target, at = tl.load(Table + tl.program_id(0)).to(tl.pointer_type(tl.float32)), tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(target + at, mask=at < n) + 1, mask=at < n)


def test_tensors_behind_a_table_of_addresses_are_restored_and_compared():
    weights = [torch.zeros(32, device=DEVICE) for _ in range(2)]
    table = torch.tensor([weight.data_ptr() for weight in weights], device=DEVICE)
    configs = [config(2 * SLOW, BLOCK=32), config(SLOW, BLOCK=64), config(FAST, BLOCK=16)]
    assert winner(tuned(add_through, configs), (2,), table, 32) == 64
    assert all(weight.tolist() == [1] * 32 for weight in weights)


@triton.jit
def add_at_distance(X, distance, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(X + distance + at, tl.load(X + distance + at, at < n) + tl.load(X + at, at < n), at < n)


def test_a_tensor_at_a_distance_from_an_argument_is_restored_and_compared():
    target, x = sorted((random(WIDTH), random(WIDTH)), key=torch.Tensor.data_ptr)
    distance, expected = (target.data_ptr() - x.data_ptr()) // 4, target + x
    assert winner(tuned(add_at_distance, racing((16, 32), 32)), grid, x, distance, WIDTH) == 32
    assert torch.equal(target, expected)


@triton.jit
def add_by_table(X, table, n, BLOCK: tl.constexpr):
    add_at_distance(X, tl.load(table), n, BLOCK)


def test_so_is_one_whose_distance_is_in_a_table():
    target, x = sorted((random(WIDTH), random(WIDTH)), key=torch.Tensor.data_ptr)
    table, expected = torch.tensor([(target.data_ptr() - x.data_ptr()) // 4], device=DEVICE), target + x
    assert winner(tuned(add_by_table, racing((16, 32), 32)), grid, x, table, WIDTH) == 32
    assert torch.equal(target, expected)


@triton.jit
def double_twice(X, Y, distance, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    doubled = 2 * tl.load(X + at, at < n)
    tl.store(Y + at, doubled, at < n)
    tl.store(X + distance + at, doubled, at < n)


def test_a_distance_that_looks_like_a_size_leads_from_a_copy_to_no_memory_of_the_program(monkeypatch):
    both, y, allocations, allocate = torch.ones(2, 4096, device=DEVICE), random(4096), [], launching.copy_storages
    x, target = (torch.empty(0, device=DEVICE).set_(both.untyped_storage()[n << 14 : n + 1 << 14]) for n in (0, 1))

    def copying(storages, device, room_behind):
        allocations.append(room_behind)
        return allocate(storages, device, room_behind)

    monkeypatch.setattr(launching, "copy_storages", copying)
    assert winner(tuned(double_twice, racing((1024, 2048), 2048)), grid, x, y, 4096, 4096) == 2048
    assert allocations and min(allocations) >= target.nbytes
    assert (x == 1).all() and (y == 2).all() and (target == 2).all()


@triton.jit
def idle(X, n, BLOCK: tl.constexpr):
    pass


def test_where_nothing_can_be_compared_the_first_configuration_runs():
    assert winner(tuned(idle, racing((16, 32), 32)), (1,), random(4), 4) == 16
    assert stats(f"triton::{__name__}.idle").unverified == 1


def test_a_warm_up_on_zeros_does_not_decide():
    x = torch.zeros(4, WIDTH, device=DEVICE)
    assert winner(tuned(row_op, racing((64, 32), 32, OP="sum")), (4,), x, torch.zeros_like(x), WIDTH) == 64


@triton.jit
def with_workspace(X, Y, n, BLOCK: tl.constexpr, OVERWRITES: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, mask=at < n)
    tl.store(Y + at, 2 * x, mask=at < n)
    if OVERWRITES:
        tl.store(X + at, x + 1, mask=at < n)


@pytest.mark.parametrize(
    ("overwrites", "restore_value", "wins"),
    [((0, 0, 1), ["X"], True), ((1, 0, 0), ["X"], True), ((1, 1, 0), ["X"], False), ((0, 0, 1), [], False)],
)
def test_a_declared_input_may_serve_some_configurations_as_a_workspace(overwrites, restore_value, wins):
    costs = {16: SLOW, 32: 2 * SLOW, 64: FAST}
    configs = [config(costs[size], BLOCK=size, OVERWRITES=flag) for size, flag in zip(costs, overwrites, strict=True)]
    configs.append(config(SLOW * 3, 2, BLOCK=64, OVERWRITES=overwrites[-1]))
    kernel = tuned(with_workspace, configs, restore_value=restore_value)
    assert winner(kernel, grid, random(128), random(128), 128) == (64 if wins else 16)


@triton.jit
def mark_positive(X, Marks, Copy, n, BLOCK: tl.constexpr):
    """Has no loop, so a block that is narrower than X is wrong."""
    at = tl.arange(0, BLOCK)
    marks = Marks + at
    tl.store(marks, (tl.load(X + at, mask=at < n) > 0).to(Marks.dtype.element_ty), mask=at < n)
    tl.store(Copy, tl.load(X))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint8, torch.bool])
@pytest.mark.parametrize("positives", [0, 8])
def test_a_skipped_write_shows_in_an_integer_output_that_holds_the_answer(dtype, positives):
    x, marks = -random(WIDTH).abs(), torch.zeros(WIDTH, dtype=dtype, device=DEVICE)
    x[:positives] *= -1
    assert winner(tuned(mark_positive, racing((64, 16, 128), 16)), (1,), x, marks, random(1), WIDTH) == 64
    assert torch.equal(marks, (x > 0).to(dtype)) and evidence_of(mark_positive).verified


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("tl.store(A + i, tl.load(B + i).to(A.dtype.element_ty))", "A"),
        ("p = A + i; q = p; p += 1; tl.store(B, tl.load(q))", "B"),
        ("p = tl.make_block_ptr(A, shape); p = tl.advance(p, step); tl.store(p, 0); helper(B)", "A"),
        ("p, q = A, B; tl.atomic_cas(q, 0, 1)", ""),
        ("p = A if flag else B; p.load(at)", ""),
        ("tl.store(A, 0); [tl.load(p) for p in (B, B)]", "A"),
    ],
)
def test_an_argument_that_may_be_read_is_no_output(body, outputs):
    assert only_stored(f"def kernel(A, B):\n    {body}") == set(outputs)
