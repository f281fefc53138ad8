"""Runs the kernels on CPU tensors. A program of its own, since TRITON_INTERPRET must be set before Triton loads."""

from dataclasses import replace

import torch

from disttune.ops.linear_tiles import TILES, Tile
from disttune.ops.linear_triton import run
from tests.ops.reference import assert_is_linear, operands, strided


def check(tile, inputs):
    assert_is_linear(run(tile, *inputs), inputs, f"{tile} on {[t.shape for t in inputs[:2]]}")


def main():
    # The interpreter has no bfloat16 arithmetic.
    for m, n, k in dict.fromkeys((tile.m, tile.n, tile.k) for tile in TILES):
        check(Tile(m, n, k, 4, 2), operands(3, n + 1, k + 3, torch.float16))

    small = Tile(16, 16, 16, 4, 2)
    for split_k in (1, 4):
        tile = replace(small, split_k=split_k)
        check(tile, operands(1, 1, 1))
        check(tile, operands(5, 19, 70, torch.float16, bias=False))  # The last of four parts is empty.
        x, weight, bias = operands(2, 17, 37)
        check(tile, [strided(x), strided(weight), strided(bias)])
        check(tile, [x.t().contiguous().t(), weight.t().contiguous().t(), None])
    check(small, operands(16 * 9 + 1, 20, 5))  # A full band of rows, then a short one.
    check(Tile(16, 128, 16, 4, 2, split_k=2), operands(3, 300, 40))  # The sum takes two blocks a row.

    # Partial sums that overflow float16, and cancel.
    x = torch.full((1, 32), 200.0, dtype=torch.float16)
    weight = torch.cat([x[:, :16], -x[:, :16]], dim=1)
    assert run(replace(small, split_k=2), x, weight, None).item() == 0
    print("all right")


if __name__ == "__main__":
    main()
