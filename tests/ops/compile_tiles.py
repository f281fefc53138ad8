"""Builds the kernels for an H100 without one. A program of its own, since it replaces Triton's driver."""

from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from disttune.ops import linear_triton
from disttune.ops.linear_tiles import TILES, tiles_for
from tests.ops.reference import operands


class AbsentH100:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


class CompileOnly:
    """Specialises and compiles a kernel just as a launch would, and stops there."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.built = []

    def __getitem__(self, grid):
        return lambda *args, **options: self.built.append(self.kernel.warmup(*args, grid=grid, **options))


def install():
    triton.runtime.driver.set_active(AbsentH100())
    linear_triton.product_kernel = CompileOnly(linear_triton.product_kernel)
    linear_triton.sum_kernel = CompileOnly(linear_triton.sum_kernel)
    return linear_triton.product_kernel.built, linear_triton.sum_kernel.built


def main():
    products, sums = install()

    for rows, split_k in ((1, 1), (7, 1), (16, 4), (32, 4)):
        linear_triton.run(replace(TILES[0], split_k=split_k), *operands(rows, 64, 1024, torch.bfloat16))
    assert len({kernel.hash for kernel in products}) == 1, "a tile must compile once for all rows and splits"
    assert len({kernel.hash for kernel in sums}) == 1
    assert "cp.async.cg" in products[0].asm["ptx"], "loads must be 16 bytes wide, and pipelined"
    assert not any("atomic" in kernel.asm["ttir"] for kernel in products + sums)

    linear_triton.run(tiles_for(4)[0], *operands(1, 1, 1, torch.float32, bias=False))
    assert "tf32" not in products[-1].asm["ptx"]
    print("all right")


if __name__ == "__main__":
    main()
