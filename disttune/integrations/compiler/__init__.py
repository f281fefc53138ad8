"""Tuned ops under autograd, torch.compile and torch.export."""

from disttune.integrations.compiler.entry import call_in_graph
from disttune.integrations.compiler.gradients import needs_grad
from disttune.integrations.compiler.library import trace
from disttune.integrations.compiler.modes import is_tracing, is_transformed
from disttune.integrations.compiler.op import LOOK_UP, Op

__all__ = ["LOOK_UP", "Op", "call_in_graph", "is_tracing", "is_transformed", "needs_grad", "trace"]
