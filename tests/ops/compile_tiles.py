"""Builds the kernels for an H100 without one. A program of its own, since it replaces Triton's driver."""

from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from disttune.ops import tile_kernels, tile_launch
from disttune.ops.fp8_runner import RUNNER as FP8_RUNNER
from disttune.ops.linear_runner import RUNNER
from disttune.ops.tiles import DOT, FMA, SWAPPED, Tile, tiles_for
from tests.ops.reference import fp8_operands, operands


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
    tile_launch.can_overlap = lambda device: True
    tile_kernels.product_kernel = CompileOnly(tile_kernels.product_kernel)
    tile_kernels.sum_kernel = CompileOnly(tile_kernels.sum_kernel)
    return tile_kernels.product_kernel.built, tile_kernels.sum_kernel.built


def main():
    products, sums = install()

    swapped = Tile(16, 64, 128, 4, 4, method=SWAPPED)
    for rows, split_k in ((1, 1), (7, 1), (16, 4), (32, 4)):
        RUNNER(operands(rows, 64, 1024, torch.bfloat16), tactic=replace(swapped, split_k=split_k))
    assert len({kernel.hash for kernel in products}) == 1, "a tile must compile once for all rows and splits"
    assert len({kernel.hash for kernel in sums}) == 1
    assert "cp.async.cg" in products[0].asm["ptx"], "loads must be 16 bytes wide, and pipelined"
    assert "wgmma" in products[0].asm["ptx"]

    a, b, *scales = fp8_operands(2, 3, 64, 256)
    FP8_RUNNER([a, b, *scales, torch.empty(2, 3, 64), "auto"], tactic=swapped)
    assert "f32.e4m3.e4m3" in products[-1].asm["ptx"]

    RUNNER(operands(1, 64, 1024, torch.bfloat16), tactic=Tile(1, 2, 512, 2, 1, method=FMA))
    assert "ld.global.v4" in products[-1].asm["ptx"]

    RUNNER(operands(1, 1, 1, torch.float32, bias=False), tactic=next(t for t in tiles_for(4) if t.method == DOT))
    assert "tf32" not in products[-1].asm["ptx"]

    for kernel in products + sums:
        assert "atomic" not in kernel.asm["ttir"]
        early, wait, _ = kernel.asm["ptx"].partition("griddepcontrol.wait")
        assert wait
        assert not any(access in early for access in ("ld.global", "st.global", "cp.async"))
        assert "ld.global.nc" not in kernel.asm["ptx"], "the assembler may move such a load ahead of the wait"
    print("all right")


if __name__ == "__main__":
    main()
