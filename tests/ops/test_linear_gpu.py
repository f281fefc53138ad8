"""Compiling dominates these tests, so they share binaries. A tile compiles again for another dtype, with and without
a bias, and when N or K stops being a multiple of 16."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import disttune
from disttune.cache import encode_tactic
from disttune.ops import linear
from disttune.ops.linear_op import OP_NAME
from disttune.ops.linear_runner import MAX_ROWS, RUNNER, LinearRunner
from disttune.ops.tiles import FMA, SWAPPED, Tile, tiles_for
from disttune.timing.delay import delay_kernel
from tests.ops.reference import assert_is_linear, operands, strided

pytestmark = pytest.mark.gpu

# Multiples of 16 and of no larger tile size, so that every mask has work to do.
N, K = 16 * 33, 16 * 131
SMALL = Tile(16, 32, 64, warps=2, stages=6)
DECODING = Tile(16, 64, 128, warps=4, stages=4, method=SWAPPED)
DIRECT = Tile(1, 2, 512, warps=2, stages=1, method=FMA)


@pytest.fixture(autouse=True)
def triton():
    pytest.importorskip("triton")


def on_gpu(m, n=N, k=K, dtype=torch.bfloat16, bias=False):
    return operands(m, n, k, dtype, "cuda", bias)


def check(tile, inputs):
    assert_is_linear(RUNNER(inputs, tactic=tile), inputs, f"{tile} on {inputs[0].shape}")


@pytest.mark.parametrize("bucket", [1, 2, 4, 16, 32, 64, 256, MAX_ROWS])
def test_every_listed_tactic_is_right_within_and_above_its_bucket(bucket):
    plain, *tiles = RUNNER.get_valid_tactics(on_gpu(bucket), None)
    assert plain == -1
    assert len(tiles) >= 8
    for rows in (bucket // 2 + 1, bucket, bucket + 131):
        inputs = on_gpu(rows)
        for tile in tiles:
            check(tile, inputs)


@pytest.mark.parametrize(
    ("dtype", "tile"),
    [
        (torch.bfloat16, SMALL),
        (torch.float16, SMALL),
        (torch.float16, Tile(128, 128, 64, warps=4, stages=3)),
        (torch.float32, tiles_for(4)[0]),
        (torch.float32, tiles_for(4)[-1]),
    ],
    ids=str,
)
def test_dtypes_with_a_bias(dtype, tile):
    for split_k in (1, 4):
        check(replace(tile, split_k=split_k), on_gpu(37, dtype=dtype, bias=True))


@pytest.mark.parametrize(
    ("dtype", "tile", "n", "k"),
    [
        (torch.bfloat16, Tile(64, 64, 64, warps=4, stages=6), 77, 203),
        (torch.bfloat16, Tile(16, 64, 64, warps=4, stages=8, method=SWAPPED), 77, 203),
        (torch.float16, SMALL, 1, 1),
        (torch.float32, tiles_for(4)[0], 77, 203),
    ],
    ids=str,
)
def test_odd_shapes(dtype, tile, n, k):
    for split_k in (1, 4):
        check(replace(tile, split_k=split_k), on_gpu(5, n, k, dtype, bias=True))


def test_any_strides():
    x, weight, bias = on_gpu(5, bias=True)
    for split_k in (1, 4):
        tile = replace(SMALL, split_k=split_k)
        check(tile, [strided(x), strided(weight), strided(bias)])
        check(tile, [x.t().contiguous().t(), weight.t().contiguous().t(), bias])


def test_rows_that_lie_beyond_32_bit_offsets():
    rows = 2**31 // K + 100
    if torch.cuda.mem_get_info()[0] < 8 * 2**30:
        pytest.skip("needs 8 GiB of free memory")
    last, small, _ = on_gpu(32, n=16)
    large = last.new_zeros(rows - rows % 16, K)
    large[-32:] = last
    assert_is_linear(RUNNER([large, small, None], tactic=SMALL)[-32:], [last, small, None])
    assert_is_linear(RUNNER([small, large, None], tactic=SMALL)[:, -32:].contiguous(), [small, last, None])


def test_a_split_sum_gives_the_same_bits_every_time_and_in_a_graph():
    inputs, tile = on_gpu(7), replace(DECODING, split_k=8)
    first = RUNNER(inputs, tactic=tile)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = RUNNER(inputs, tactic=tile)
    for _ in range(10):
        replayed.zero_()
        graph.replay()
        assert torch.equal(replayed, first)
        assert torch.equal(RUNNER(inputs, tactic=tile), first)


@pytest.mark.parametrize("tile", [DIRECT, DECODING, replace(DECODING, split_k=4)], ids=str)
def test_a_kernel_that_starts_early_sees_what_the_one_before_it_wrote(tile):
    size = 16 * 33
    x, weight, _ = on_gpu(size, size, size)

    def chain(settle):
        row, matrix = x[:1], weight
        for _ in range(8):
            matrix = RUNNER([matrix, weight, None], tactic=tile)
            settle()
            for _ in range(3):  # first with a new weight, then with a new row, in memory that has just been freed
                row = RUNNER([row, matrix, None], tactic=tile)
                settle()
        return row

    expected = chain(torch.cuda.synchronize)
    assert expected.isfinite().all()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(actual, expected)


def test_gradients_through_a_tile(pick):
    pick(SMALL)
    inputs = [t.requires_grad_() for t in on_gpu(6, bias=True)]
    actual, expected = (torch.autograd.grad(op(*inputs).float().square().sum(), inputs) for op in (linear, F.linear))
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).float().norm() < 0.02 * theirs.float().norm()


def test_float32_stays_with_cublas_where_tf32_is_allowed(pick, monkeypatch):
    lookups = pick(-1)
    inputs = on_gpu(4, dtype=torch.float32)
    linear(*inputs)
    assert len(lookups) == 1
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert torch.equal(linear(*inputs), F.linear(*inputs))
    assert len(lookups) == 1


def test_a_kept_tile_serves_only_its_device_and_gives_way_to_tf32(tuner, monkeypatch):
    inputs = on_gpu(1, dtype=torch.float32)
    monkeypatch.setattr(type(RUNNER), "get_valid_tactics", lambda *args: [SMALL])
    with disttune.autotune():
        linear(*inputs)
    tuner.reset_statistics()
    linear(*inputs)
    with monkeypatch.context() as patch, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        patch.setattr(type(tuner.chooser), "choose", None)
        y = linear(*inputs)
    graph.replay()
    assert_is_linear(y, inputs)

    on_cpu = [inputs[0].cpu(), inputs[1].cpu(), None]
    assert_is_linear(linear(*on_cpu), on_cpu)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert torch.equal(linear(*inputs), F.linear(*inputs))
    assert (tuner.stats[OP_NAME].hits, tuner.stats[OP_NAME].misses) == (2, 1)


def test_tuning_then_serving_from_the_file(tuner, tmp_path):
    x, weight, _ = on_gpu(4)
    with disttune.autotune(cache_path=tmp_path / "cache.json"):
        linear(x, weight)
    assert len(tuner.profiling_cache.get_specific_custom_op(OP_NAME)) == 3

    tuner.clear_cache()
    with disttune.autotune(False, tmp_path / "cache.json", strict=True):
        for rows in (x[0], x[:2], x[:3], x.view(2, 2, K)):
            actual, expected = linear(rows, weight).float(), F.linear(rows, weight).float()
            assert actual.shape == expected.shape
            assert (actual - expected).norm() < 0.01 * expected.norm()


def test_a_tile_that_loses_at_its_buckets_low_end_is_set_aside(tuner, monkeypatch):
    forward = LinearRunner.forward

    def staged(self, inputs, *, tactic=-1, **kwargs):
        delay_kernel(4000 if tactic == -1 else 8000 if len(inputs[0]) == 5 else 1000)
        return forward(self, inputs, tactic=tactic)

    monkeypatch.setattr(LinearRunner, "get_valid_tactics", lambda *args: [-1, SMALL])
    monkeypatch.setattr(LinearRunner, "forward", staged)
    with disttune.autotune():
        linear(*on_gpu(16))
    entries = {entry.key.shapes[0][0]: entry for entry in tuner.state.table.in_use()}
    tile = encode_tactic(SMALL)
    assert {rows: entry.tactic for rows, entry in entries.items()} == {1: tile, 2: tile, 4: tile, 8: -1, 16: tile}
    assert [item.tactic for item in entries[8].evidence.set_aside] == [tile]
