"""Ready-made tuned ops."""

from disttune.ops.collectives import all_reduce, row_parallel_linear
from disttune.ops.linear_op import linear

__all__ = ["all_reduce", "linear", "row_parallel_linear"]
