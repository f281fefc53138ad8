"""A call on fake tensors, which becomes one opaque node of the graph."""

from collections.abc import Sequence
from typing import Any

from disttune.integrations.compiler.library import emit
from disttune.integrations.compiler.modes import autocast_state, is_capturable
from disttune.integrations.compiler.op import LOOK_UP, Op, keep
from disttune.integrations.compiler.outputs import with_result
from disttune.integrations.compiler.plan import Plan, specialized, take_apart
from disttune.integrations.compiler.trees import tensors_of


def trace(op: Op, values: Sequence[Any], tactic: Any = LOOK_UP) -> Any:
    if any(hasattr(tensor, "__tensor_flatten__") for tensor in tensors_of(values)):
        return op.run_default(values)  # a subclass such as DTensor has rules for torch's ops only
    arguments, operands = take_apart(op, values)
    plan = with_result(op, Plan(arguments, specialized(tactic), autocast_state()), operands)
    keep(op)
    return emit(op, plan, operands, capturable=is_capturable())
