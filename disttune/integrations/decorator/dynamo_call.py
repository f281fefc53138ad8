"""A call of a tunable function, as Dynamo reads it.

One that needs the default's gradients is traced as the plain function would be, so Dynamo guards on what it reads.
"""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from disttune.integrations.compiler import LOOK_UP, call_in_graph, needs_grad
from disttune.integrations.compiler.gradients import detached, formula_applies
from disttune.integrations.compiler.modes import never_traced
from disttune.integrations.compiler.trees import tensors_of
from disttune.integrations.decorator.function_op import FunctionOp

_CONSTANTS = (int, float, str, enum.Enum, torch.dtype, torch.device, torch.layout, torch.memory_format)


@never_traced
def call_under_dynamo(op: FunctionOp, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():  # the graph has broken at this call
        return op.call(args, dict(kwargs))
    # Dynamo carries this import out as it reads it, so no eager program pays for it.
    from disttune.integrations.compiler import captures, dynamo

    reference = op.reference
    # A node gets its tensors without the attributes that the program has set on them.
    names = dynamo.attribute_names(reference).split()
    has_attribute = any(hasattr(tensor, name) for tensor in tensors_of([args, kwargs]) for name in names)
    if not has_attribute and (not torch.is_grad_enabled() or dynamo.is_exporting()):
        return call_in_graph(reference, args, kwargs)
    values = op.parameters.bind_unchecked(args, kwargs)
    has_object = has_attribute or _has_object(values, tensors_pass=True)
    not_covered = values if op.formula is None else values[op.positional :]
    if not (has_object or needs_grad(not_covered) or getattr(captures, op.guard_name)):
        return call_in_graph(reference, args, kwargs)
    # An eager call can look into an object, vote with the other ranks, and run a formula that reads a tensor which
    # isn't in the graph.
    if (has_object or op.compares_picks or formula_applies(op, values)) and dynamo.allows_graph_breaks():
        return dynamo.call_eagerly(reference, True, args, kwargs)

    def run_default() -> Any:
        dynamo.note_recording(reference)
        tactic = kwargs.get("tactic", LOOK_UP)
        if tactic is LOOK_UP:
            tactic = op.default_for(values)
            (dynamo.report_attributes if has_attribute else dynamo.report_default)(reference)
        else:
            op.check_forced(tactic)
        if not formula_applies(op, values):
            return function(*args, **{**kwargs, "tactic": tactic})
        result = op.parameters.apply(function, detached(op, values), tactic=tactic)
        return dynamo.with_formula(reference, values, result, dynamo.nonce())

    if results := dynamo.result_if_traceable(reference, run_default):
        return results[0]
    return dynamo.call_eagerly(reference, True, args, kwargs)  # raises where a graph break is forbidden


def _has_object(value: Any, *, tensors_pass: bool) -> bool:
    """Whether there is anything that a node of a graph can't take."""
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return any(_has_object(item, tensors_pass=tensors_pass) for item in items)
    if isinstance(value, Tensor):
        return not tensors_pass
    if value is None or isinstance(value, _CONSTANTS):
        return False
    if dataclasses.is_dataclass(type(value)) and type(value).__dataclass_params__.frozen:
        return _has_object([getattr(value, name) for name in type(value).__dataclass_fields__], tensors_pass=False)
    return True
