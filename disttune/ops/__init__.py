"""Ready-made tuned ops."""

from disttune.ops.collectives import all_reduce, row_parallel_linear
from disttune.ops.fp8_op import bmm_fp8
from disttune.ops.linear_op import linear

__all__ = ["all_reduce", "bmm_fp8", "linear", "row_parallel_linear"]
