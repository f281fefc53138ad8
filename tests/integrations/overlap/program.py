"""Kernels that Triton really compiles. For the stand-in GPU, whose launches do nothing, Python does their work."""

import ctypes
import os
from pathlib import Path

import torch
import triton
import triton.language as tl
from triton.backends.nvidia import driver as nvidia

from tests import stand_in_gpu
from tests.tuner.scripted import FAST, SLOW, Clock

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The first two are far slower than the best: by script on the CPU, and by their many programs on a GPU.
BLOCKS = (4, 8, 256, 512, 1024)
SIZE = 1 << (22 if DEVICE == "cuda" else 12)


def accumulate(x, out, n, BLOCK: tl.constexpr, SCALE: tl.constexpr = 2, BY_ADDRESS: tl.constexpr = False):
    tl.static_assert(SCALE != 0)
    if BY_ADDRESS:
        out = tl.load(out).to(tl.pointer_type(tl.float32))
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(out + at, mask=at < n) + SCALE * tl.load(x + at, mask=at < n), mask=at < n)


def accumulate_on_cpu(programs, x, out, n, block, scale, by_address):
    assert programs == triton.cdiv(n, block)
    if by_address:
        out = torch.frombuffer((ctypes.c_float * n).from_address(out.item()), dtype=torch.float32)
    out.data[:n] += scale * x.data[:n]
    Clock.spend(FAST if block == 256 else SLOW)


def make_kernel(scales=(), heuristics=None, **options):
    """`scales` are those of the first configurations, where they aren't 2."""
    scales = dict(zip(BLOCKS, scales, strict=False))
    configs = [triton.Config({"BLOCK": b} | ({"SCALE": scales.get(b, 2)} if scales else {})) for b in BLOCKS]
    kernel = triton.jit(accumulate)
    return triton.autotune(configs, key=["n"], **options)(
        triton.heuristics(heuristics)(kernel) if heuristics else kernel
    )


def tensors(size=SIZE):
    return (torch.arange(size, device=DEVICE) % 97).float(), torch.ones(size, device=DEVICE)


def launch(kernel, x, out, **kwargs):
    """Returns the block that ran."""
    return block_of(kernel[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](x, out, len(x), **kwargs).src)


def block_of(source):
    return source.constants[(3,)]


def set_up(assign=setattr):
    """Every compilation is logged beside Triton's cache."""

    def log(src, cache_hit, **_):
        if not cache_hit:
            with Path(f"{triton.knobs.cache.dir}.log").open("a") as file:
                print(block_of(src), os.getpid(), file=file)

    assign(triton.knobs.compilation, "listener", log)
    if DEVICE == "cpu":
        stand_in_gpu.activate()
        Clock.install(assign)
        assign(nvidia.CudaLauncher, "__call__", lambda _, programs, *rest: accumulate_on_cpu(programs, *rest[8:]))


def compilations(cache):
    """As pairs of the block and the process."""
    return sorted(tuple(map(int, line.split())) for line in Path(f"{cache}.log").read_text().splitlines())
