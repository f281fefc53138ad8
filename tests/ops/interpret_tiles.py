"""Runs the kernels on CPU tensors. A program of its own, since TRITON_INTERPRET must be set before Triton loads."""

from dataclasses import replace

import torch

from disttune.ops.fp8_runner import RUNNER as FP8_RUNNER
from disttune.ops.linear_runner import RUNNER
from disttune.ops.tiles import DOT, FMA, SWAPPED, TILES, Tile
from tests.ops.reference import assert_is_bmm, assert_is_linear, fp8_operands, operands, strided


def check(tile, inputs):
    assert_is_linear(RUNNER(inputs, tactic=tile), inputs, f"{tile} on {[t.shape for t in inputs[:2]]}")


def main():
    # The interpreter has no bfloat16 arithmetic.
    for tile in dict.fromkeys(replace(tile, warps=4, stages=2) for tile in TILES):
        check(tile, operands(3, tile.n + 1, tile.k + 3, torch.float16))

    small = Tile(16, 16, 16, 4, 2)
    for split_k, method in ((1, DOT), (4, DOT), (4, SWAPPED), (1, FMA)):
        tile = replace(small, split_k=split_k, method=method)
        check(tile, operands(1, 1, 1))
        check(tile, operands(5, 19, 70, torch.float16, bias=False))  # The last of four parts is empty.
        x, weight, bias = operands(2, 17, 37)
        check(tile, [strided(x), strided(weight), strided(bias)])
        check(tile, [x.t().contiguous().t(), weight.t().contiguous().t(), None])
    check(replace(small, m=32), operands(32 * 9 + 1, 20, 5))  # A full band of rows, then a short one.
    check(Tile(16, 128, 16, 4, 2, split_k=2), operands(3, 300, 40))  # The sum takes two blocks a row.

    for tile in (Tile(16, 16, 32, 4, 2), Tile(16, 16, 32, 4, 2, split_k=2, method=SWAPPED)):
        inputs, out = fp8_operands(3, 17, 19, 70), torch.empty(3, 17, 19)
        FP8_RUNNER([*inputs, out, "auto"], tactic=tile)
        assert_is_bmm(out, inputs, torch.float32, tile)

    # Partial sums that overflow float16, and cancel.
    x = torch.full((1, 32), 200.0, dtype=torch.float16)
    weight = torch.cat([x[:, :16], -x[:, :16]], dim=1)
    assert RUNNER([x, weight, None], tactic=replace(small, split_k=2)).item() == 0
    print("all right")


if __name__ == "__main__":
    main()
