"""Ready-made tuned ops."""

from disttune.ops.linear_op import linear

__all__ = ["linear"]
