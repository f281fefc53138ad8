"""The products' CUDA search space: which Triton tiles are worth timing for a shape. Triton isn't imported here."""

import functools
import importlib.util
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from disttune.log import logger

MAX_TACTICS = 44

DOT = "dot"
SWAPPED = "swapped"  # the weight is the left operand, so it fills the 64 rows that Hopper's fastest instructions need
FMA = "fma"  # no tensor cores and no shared memory, so a few columns are enough for a program


@dataclass(frozen=True)
class Tile:
    """A program computes `m` by `n` results, `k` terms at a time, over one of `split_k` parts of the inner sum."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    split_k: int = 1
    method: str = DOT


class Gpu(NamedTuple):
    processors: int
    shared_bytes: int  # the most that one program may use


def _tiles(method: str, *sizes: tuple[int, int, int, int, int]) -> list[Tile]:
    return [Tile(*fields, method=method) for fields in sizes]


# For 16-bit dtypes. Each is one compilation, shared by all buckets and all values of `split_k`.
# Decoding only streams the weight, so what counts is bytes in flight on every processor: narrow tiles make enough
# programs without a second pass, and long steps and deep pipelines keep each one's loads queued.
# fmt: off
TILES = (
    *_tiles(
        FMA,
        (1, 1, 2048, 4, 1), (1, 2, 512, 2, 1), (1, 2, 1024, 4, 1), (1, 2, 4096, 8, 1), (1, 4, 512, 2, 1),
        (1, 4, 1024, 4, 1), (2, 2, 1024, 4, 1), (2, 4, 512, 2, 1), (2, 4, 1024, 4, 1), (4, 2, 1024, 4, 1),
    ),
    *_tiles(
        SWAPPED,
        (8, 16, 256, 1, 6), (8, 32, 256, 2, 5), (8, 64, 128, 4, 6), (16, 16, 256, 1, 6), (16, 64, 64, 4, 8),
        (16, 64, 128, 4, 4), (16, 64, 128, 4, 6), (16, 64, 256, 4, 4), (16, 128, 128, 4, 3), (32, 64, 64, 4, 8),
        (32, 64, 128, 4, 4), (32, 64, 128, 4, 6), (32, 64, 256, 4, 4), (32, 128, 128, 4, 4),
    ),
    *_tiles(
        DOT,
        (16, 16, 256, 2, 6), (16, 32, 64, 2, 6), (16, 32, 256, 4, 6), (16, 64, 64, 4, 6), (16, 64, 256, 4, 3),
        (32, 32, 128, 4, 6), (32, 32, 256, 4, 5),
        # From here on arithmetic counts too.
        (64, 32, 128, 4, 6), (64, 32, 256, 4, 4), (64, 64, 64, 4, 6), (64, 64, 128, 4, 4), (64, 64, 128, 4, 6),
        (64, 128, 64, 4, 4), (64, 128, 128, 4, 3), (64, 128, 128, 8, 4), (64, 256, 64, 4, 4), (64, 256, 64, 8, 5),
        (64, 64, 256, 4, 3), (64, 128, 64, 4, 8),
        (128, 32, 128, 4, 5), (128, 64, 64, 4, 4), (128, 64, 128, 4, 4), (128, 64, 128, 8, 4), (128, 128, 32, 4, 4),
        (128, 128, 64, 4, 3), (128, 128, 64, 8, 3), (128, 128, 64, 8, 5), (128, 128, 128, 8, 3), (128, 256, 64, 8, 3),
        (128, 256, 64, 8, 4), (256, 64, 64, 8, 4), (256, 128, 64, 8, 4),
    ),
)
# fmt: on
_SPLITS = (2, 4, 8, 16)
_CACHED_ELEMENTS = 1 << 24  # of a weight that a second band of rows still finds in L2
MAX_BATCH = 65_535  # CUDA's limit on a grid's last dimension


@functools.cache
def describe_gpu(device: torch.device) -> Gpu | None:
    """What the tiles must fit on `device`, or None where they can't run."""
    properties = torch.cuda.get_device_properties(device)
    if importlib.util.find_spec("triton") is None:
        logger.warning("Triton isn't installed, so disttune.ops has only torch's own tactics on %s", device)
        return None
    if torch.version.hip is not None or properties.major < 8:
        logger.warning("The tiles of disttune.ops need NVIDIA Ampere or later, so %s has only torch's tactics", device)
        return None
    shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]  # torch's stubs lack it
    return Gpu(properties.multi_processor_count, shared_bytes)


def tactics(m: int, n: int, k: int, itemsize: int, gpu: Gpu, batch: int = 1, *, transposed: bool = False) -> list[Tile]:
    """The tiles worth timing for `batch` products of `[m, k]` and `[k, n]`."""
    if batch > MAX_BATCH:
        return []
    whole = [
        tile
        for tile in tiles_for(itemsize)
        if _suits(tile, m, n, k) and (tile.m + tile.n) * tile.k * itemsize * tile.stages <= gpu.shared_bytes
    ]
    if transposed:  # the weight is stored as [k, n], so a few columns would use a few bytes of each line that they load
        whole = [tile for tile in whole if tile.method != FMA]

    def waves(tile: Tile) -> float:
        return batch * math.ceil(m / tile.m) * math.ceil(n / tile.n) * tile.split_k / gpu.processors

    # A split costs a second kernel. It can pay only where the plain grid leaves processors short of work, and each
    # part still has a few steps to pipeline.
    split = [replace(tile, split_k=parts) for tile in whole for parts in _SPLITS if k >= 2 * parts * tile.k]
    split = [tile for tile in split if waves(tile) <= 4 and tile.method != FMA]
    # The parts stay in L2, so the next kernel would pay for writing them to memory, and no sample would show it.
    split = [tile for tile in split if 4 * batch * m * n * tile.split_k <= max(1 << 20, batch * n * k * itemsize / 50)]
    split.sort(key=lambda tile: abs(math.log(waves(tile) / 1.1)))
    return [*whole, *split][:MAX_TACTICS]


def tiles_for(itemsize: int) -> list[Tile]:
    if itemsize == 2:
        return list(TILES)
    if itemsize == 1:
        # These need a second set of sums in registers. A step has twice the terms, except for short inner sums.
        fitting = [tile for tile in TILES if tile.m >= 16 and tile.m * tile.n <= 128 * 128]
        short = [tile for tile in fitting if tile.k <= 64 and tile.m * tile.n <= 64 * 64]
        return list(dict.fromkeys([*(replace(tile, k=2 * tile.k) for tile in fitting), *short]))
    # Full-precision products don't use tensor cores. They are unrolled in registers, which large tiles overflow.
    direct = (replace(tile, k=tile.k // 2) for tile in TILES if tile.method == FMA)
    small = (tile for tile in TILES if tile.method == DOT and tile.m * tile.n <= 128 * 64)
    return list(dict.fromkeys([*direct, *(replace(tile, k=max(tile.k // 8, 16)) for tile in small)]))


def _suits(tile: Tile, m: int, n: int, k: int) -> bool:
    # Triton vectorises loads only where it knows that rows are aligned, and large tiles spill without that.
    if k % 16 and ((tile.m + tile.n) * tile.k > 128 * 64 or tile.m * tile.n > 64 * 64):
        return False
    if tile.n >= max(2 * n, 65) or tile.k >= max(2 * k, 65):
        return False
    if tile.method == FMA:
        return m <= tile.m < 2 * m
    # A short tile reads the weight again for each band of rows, and a tall one computes padding.
    shortest = 8 if m <= 8 else 16 if m <= 32 else 32 if m <= 128 and n * k <= _CACHED_ELEMENTS else 64
    tallest = 16 if m <= 16 else max(m, 64)
    return shortest <= tile.m <= tallest
