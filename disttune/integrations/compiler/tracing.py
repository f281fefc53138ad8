"""A call on fake tensors, which becomes one opaque node of the graph."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

from disttune.integrations.compiler.library import emit
from disttune.integrations.compiler.modes import autocast_state
from disttune.integrations.compiler.op import LOOK_UP, Op
from disttune.integrations.compiler.outputs import with_result
from disttune.integrations.compiler.plan import Plan, take_apart
from disttune.integrations.compiler.trees import tensors_of

_capturable = contextvars.ContextVar("capturable", default=True)


def trace(op: Op, values: Sequence[Any], tactic: Any = LOOK_UP) -> Any:
    if any(hasattr(tensor, "__tensor_flatten__") for tensor in tensors_of(values)):
        return op.run_default(values)  # a subclass such as DTensor has rules for torch's ops only
    arguments, operands = take_apart(op, values)
    plan = with_result(op, Plan(arguments, tactic, autocast_state()), operands)
    return emit(op, plan, operands, capturable=_capturable.get())


@contextlib.contextmanager
def in_cuda_graphs(allowed: bool) -> Iterator[None]:
    """Whether Inductor may capture the ops that are traced in the block."""
    token = _capturable.set(allowed)
    try:
        yield
    finally:
        _capturable.reset(token)
