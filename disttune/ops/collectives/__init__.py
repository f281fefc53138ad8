"""Ready-made ops that communicate over a torch.distributed group."""

from disttune.ops.collectives.fronts import all_reduce, row_parallel_linear

__all__ = ["all_reduce", "row_parallel_linear"]
