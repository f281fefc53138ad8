"""The CUDA search space of `linear`: which Triton tiles are worth timing for a shape. Triton isn't imported here."""

import functools
import importlib.util
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from disttune.log import logger

MAX_TACTICS = 44


@dataclass(frozen=True)
class Tile:
    """A program computes `m` by `n` results, `k` terms at a time, over one of `split_k` parts of the inner sum."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    split_k: int = 1


class Gpu(NamedTuple):
    processors: int
    shared_bytes: int  # the most that one program may use


# For 16-bit dtypes. Each is one compilation, shared by all buckets and all values of `split_k`.
# fmt: off
TILES = tuple(Tile(*fields) for fields in (
    # Decoding only streams the weight, so what counts is bytes in flight on every processor: narrow tiles make
    # enough programs without a second pass, and long steps and deep pipelines keep each one's loads queued.
    (16, 16, 128, 2, 8), (16, 16, 256, 2, 4), (16, 16, 256, 2, 6), (16, 16, 512, 2, 4),
    (16, 32, 64, 2, 6), (16, 32, 128, 4, 4), (16, 32, 128, 4, 8), (16, 32, 256, 4, 4), (16, 32, 256, 4, 6),
    (16, 32, 512, 4, 4), (16, 64, 64, 4, 6), (16, 64, 128, 4, 4), (16, 64, 128, 4, 6), (16, 64, 256, 4, 3),
    (16, 64, 256, 4, 5), (16, 128, 64, 4, 6), (16, 128, 128, 4, 4), (16, 128, 128, 8, 6),
    (32, 32, 128, 4, 6), (32, 32, 256, 4, 5), (32, 64, 128, 4, 5), (32, 64, 256, 4, 4), (32, 128, 128, 4, 4),
    # From here on arithmetic counts too, and Hopper's fastest instructions need 64 rows.
    (64, 32, 128, 4, 6), (64, 32, 256, 4, 4), (64, 64, 64, 4, 6), (64, 64, 128, 4, 4), (64, 64, 128, 4, 6),
    (64, 128, 64, 4, 4), (64, 128, 128, 4, 3), (64, 128, 128, 8, 4), (64, 256, 64, 4, 4), (64, 256, 64, 8, 5),
    (128, 32, 128, 4, 5), (128, 64, 64, 4, 4), (128, 64, 128, 4, 4), (128, 64, 128, 8, 4), (128, 128, 32, 4, 4),
    (128, 128, 64, 4, 3), (128, 128, 64, 8, 3), (128, 128, 64, 8, 5), (128, 128, 128, 8, 3), (128, 256, 64, 8, 3),
    (128, 256, 64, 8, 4), (256, 64, 64, 8, 4), (256, 128, 64, 8, 4),
))
# fmt: on
_SPLITS = (2, 4, 8, 16)


@functools.cache
def describe_gpu(device: torch.device) -> Gpu | None:
    """What the tiles must fit on `device`, or None where they can't run."""
    properties = torch.cuda.get_device_properties(device)
    if importlib.util.find_spec("triton") is None:
        logger.warning("Triton isn't installed, so linear has only torch's own tactic on %s", device)
        return None
    if torch.version.hip is not None or properties.major < 8:
        logger.warning("The tiles of linear need NVIDIA Ampere or later, so it has only torch's tactic on %s", device)
        return None
    shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]  # torch's stubs lack it
    return Gpu(properties.multi_processor_count, shared_bytes)


def tactics(m: int, n: int, k: int, itemsize: int, gpu: Gpu) -> list[Tile]:
    """The tiles worth timing for `[m, k]` times `[k, n]`."""
    whole = [
        tile
        for tile in tiles_for(itemsize)
        if _suits(tile, m, n, k) and (tile.m + tile.n) * tile.k * itemsize * tile.stages <= gpu.shared_bytes
    ]

    def waves(tile: Tile) -> float:
        return math.ceil(m / tile.m) * math.ceil(n / tile.n) * tile.split_k / gpu.processors

    # A split costs a second kernel. It can pay only where the plain grid leaves processors short of work, and each
    # part still has a few steps to pipeline.
    split = [replace(tile, split_k=parts) for tile in whole for parts in _SPLITS if k >= 2 * parts * tile.k]
    split = [tile for tile in split if waves(tile) <= 4]
    split.sort(key=lambda tile: abs(math.log(waves(tile) / 1.5)))
    return [*whole, *split][:MAX_TACTICS]


def tiles_for(itemsize: int) -> list[Tile]:
    if itemsize == 2:
        return list(TILES)
    # Full-precision products don't use tensor cores. They are unrolled in registers, which large tiles overflow.
    shortened = (replace(tile, k=max(tile.k // 8, 16)) for tile in TILES if tile.m * tile.n <= 128 * 64)
    return list(dict.fromkeys(shortened))


def _suits(tile: Tile, m: int, n: int, k: int) -> bool:
    # Triton vectorises loads only where it knows that rows are aligned, and large tiles spill without that.
    if k % 16 and ((tile.m + tile.n) * tile.k > 128 * 64 or tile.m * tile.n > 64 * 64):
        return False
    # A short tile reads the weight again for each band of rows, and a tall one computes padding. For narrow
    # tiles of 64 rows, the faster instructions make up for that.
    shortest = 16 if m <= 32 else 32 if m <= 128 else 64
    tallest = 32 if m <= 16 and tile.n > 32 else max(m, 64)
    return shortest <= tile.m <= tallest and tile.n < max(2 * n, 65) and tile.k < max(2 * k, 65)
