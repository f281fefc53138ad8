"""The CUDA tactics, as far as they can be checked without a GPU."""

import importlib.metadata
import importlib.util
import sys

import pytest

from disttune.ops.tiles import TILES, Gpu, tactics
from tests.launch.jobs import run

H100 = Gpu(processors=132, shared_bytes=232_448)
LLAMA_LAYERS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (768, 4096), (4096, 512)]

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")


def release(package):
    return tuple(int(part) for part in importlib.metadata.version(package).split(".")[:2])


@pytest.mark.parametrize(("n", "k"), LLAMA_LAYERS)
def test_each_bucket_of_a_real_layer_has_between_one_and_four_dozen_tiles(n, k):
    for power in range(13):
        space = tactics(2**power, n, k, 2, H100)
        assert 12 <= len(set(space)) == len(space) <= 45


def test_every_tile_is_listed_somewhere():
    assert set(TILES) <= {tile for m in (1, 2, 4, 64, 4096) for tile in tactics(m, 4096, 4096, 2, H100)}


def test_the_sum_is_split_only_where_processors_would_idle_and_the_parts_are_small():
    assert any(tile.split_k >= 8 for tile in tactics(1, 768, 4096, 2, H100))
    assert all(tile.split_k == 1 for tile in tactics(4096, 4096, 4096, 2, H100))
    assert all(tile.split_k == 1 for tile in tactics(256, 4096, 14336, 2, H100))
    assert all(tile.split_k == 1 for tile in tactics(1, 768, 64, 2, H100))


def test_less_shared_memory_leaves_fewer_tiles():
    assert set() < set(tactics(4096, 4096, 4096, 2, Gpu(132, 101_376))) < set(tactics(4096, 4096, 4096, 2, H100))


@pytest.mark.parametrize("itemsize", [2, 4])
@pytest.mark.parametrize("shape", [(1, 1, 1), (4096, 1, 1), (64, 77, 203), (1, 50257, 768)], ids=str)
def test_odd_shapes_have_tiles_too(shape, itemsize):
    assert tactics(*shape, itemsize, H100)


@needs_triton
def test_the_kernels_are_right_in_the_interpreter():
    if release("triton") < (3, 7) and release("numpy") >= (2, 4):
        pytest.skip("this Triton's interpreter can't run a loop with this NumPy")
    assert "all right" in run([sys.executable, "-m", "tests.ops.interpret_tiles"], TRITON_INTERPRET=1)


@needs_triton
def test_the_kernels_compile_for_an_h100(tmp_path):
    output = run([sys.executable, "-m", "tests.ops.compile_tiles"], TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path)
    assert "all right" in output
