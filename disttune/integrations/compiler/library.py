"""The torch ops that stand for all tuned ops in a graph.

Their schemas are fixed, and the rest is in their arguments: which op, and its plan. So redefining an op registers
nothing, and whatever could make compiled code stale is in the key of Inductor's cache. A pick never is in a graph.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from disttune.integrations.compiler.gradients import formula_applies, needs_default, run_with_formula
from disttune.integrations.compiler.modes import (
    autocast_as,
    autocast_state,
    below_autograd,
    can_repeat_draws,
    constants_allowed,
    is_capturable,
    is_exporting,
    is_inside_compiler,
    is_tracing,
    never_recomputed,
)
from disttune.integrations.compiler.op import LOOK_UP, Op, find_op, keep
from disttune.integrations.compiler.outputs import fake_outputs, fitted_outputs, new_tensors, with_result
from disttune.integrations.compiler.plan import Operands, Output, Plan, read_plan, specialized, take_apart, write_plan
from disttune.integrations.compiler.trees import tensors_of

MAX_OUTPUTS_BESIDE_WRITES = 8  # torch can't functionalize an op that writes and returns a list

_LIBRARY = torch.library.Library("disttune", "FRAGMENT")
_UNCAPTURED, _RANDOM = "_uncaptured", "_random"
_BACKENDS = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)


def trace(op: Op, values: Sequence[Any], tactic: Any = LOOK_UP) -> Any:
    """A call on fake tensors, which becomes one opaque node of the graph."""
    if any(hasattr(tensor, "__tensor_flatten__") for tensor in tensors_of(values)):
        return op.run_default(values)  # a subclass such as DTensor has rules for torch's ops only
    arguments, operands = take_apart(op, values)
    plan = with_result(op, Plan(arguments, specialized(tactic), autocast_state()), operands)
    keep(op)
    return _emit(op, plan, operands)


def _emit(op: Op, plan: Plan, operands: Operands) -> Any:
    """Call the torch op that fits `plan`, and give its outputs the form of the op's own result."""
    count = sum(type(item) is Output for item in plan.returned)
    if not operands.written and not count:
        raise TypeError(f"{op.name!r} returns no tensor, and would be compiled away: list what it writes in mutates")
    if operands.written and count > MAX_OUTPUTS_BESIDE_WRITES:
        raise TypeError(f"{op.name!r} writes arguments, so it can return at most {MAX_OUTPUTS_BESIDE_WRITES} tensors")
    tensors = [*operands.read, *operands.written]
    if tensors and all(type(size := tensor.numel()) is int and size <= 1 for tensor in tensors):
        # Tracers really run an op whose tensors are all constants of one element. This one is no constant.
        operands = operands._replace(read=[*operands.read, torch.empty(0, device=tensors[0].device)])
    name = f"write_{count}" if operands.written else "call" if count == 1 else "call_many"
    if plan.serial and operands.read and not operands.written:
        name += _RANDOM
    outputs = _dispatch(name if is_capturable() else name + _UNCAPTURED, op.reference, write_plan(plan), operands)
    return plan.result_from(outputs, operands.written)


def _dispatch(name: str, reference: str, text: str, operands: Operands) -> Sequence[Tensor]:
    # Torch saves the random state of the device of an op's tensor arguments, and doesn't look into lists.
    anchor = [max(operands.read, key=lambda tensor: tensor.is_cuda)] if _RANDOM in name else []
    must_keep = is_tracing() and read_plan(text).serial and not (anchor and can_repeat_draws())
    with never_recomputed() if must_keep else contextlib.nullcontext():
        outputs = getattr(torch.ops.disttune, name).default(reference, text, *operands, *anchor)
    return (outputs,) if isinstance(outputs, Tensor) else outputs or ()


def _real(reference: str, text: str, operands: Operands) -> Sequence[Tensor]:
    op, plan = find_op(reference), read_plan(text)
    values = plan.fill(operands)
    if plan.autocast == autocast_state():
        return fitted_outputs(op, plan, _run(op, values, plan.tactic), operands)
    with autocast_as(plan.autocast):
        return fitted_outputs(op, plan, _run(op, values, plan.tactic), operands)


def _run(op: Op, values: Sequence[Any], tactic: Any) -> Any:
    return op.run_default(values) if is_inside_compiler() else op.run(values, tactic)


def _fake(reference: str, text: str, operands: Operands) -> Sequence[Tensor]:
    return fake_outputs(find_op(reference), read_plan(text), operands)


def _autograd(name: str, keys: Any, reference: str, text: str, operands: Operands) -> Sequence[Tensor]:
    def run(values: Sequence[Any]) -> Any:
        read, written, _ = take_apart(op, values)[1]
        read = [*read, *operands.read[len(read) :]]
        with below_autograd():
            return plan.result_from(_dispatch(name, reference, text, Operands(read, written, operands.sizes)), written)

    if torch.is_grad_enabled():
        op, plan = find_op(reference), read_plan(text)
        values = plan.fill(operands)
        if not is_exporting() and needs_default(op, values):
            if is_tracing() and op.reaches_grad(()):
                raise TypeError(f"{op.name!r} can reach a tensor that needs a gradient: pass it as an argument")
            with autocast_as(plan.autocast), constants_allowed():
                return _new_tensors_in(op, plan, op.run_plain(values, plan.tactic))
        if formula_applies(op, values):
            with autocast_as(plan.autocast):
                return _new_tensors_in(op, plan, run_with_formula(op, values, run))
    with below_autograd():
        # Where only the real kernel is left, a second trip through the dispatcher is only a cost.
        if (keys & torch._C._after_autograd_keyset).highestPriorityTypeId() in _BACKENDS:
            return _real(reference, text, operands)
        return _dispatch(name, reference, text, operands)


def _new_tensors_in(op: Op, plan: Plan, result: Any) -> list[Tensor]:
    return [tensor for tensor, _ in new_tensors(op, plan, tensors_of(result))]


def _define(name: str, written: str, returns: str, pack: Callable[[Sequence[Tensor]], Any], *tags: torch.Tag) -> None:
    anchor = ", Tensor anchor" if _RANDOM in name else ""

    def adapted(kernel: Callable[..., Sequence[Tensor]]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            # An AOTInductor package passes None for an empty list.
            *others, read, written, sizes = arguments[:-1] if anchor else arguments
            return pack(kernel(*others, Operands(read or [], written or [], sizes or [])))

        return call

    # Strides are part of the key, so Inductor must pass the ones that eager mode would.
    all_tags = torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag, *tags
    schema = f"{name}(str op, str plan, Tensor[] read, {written} written, SymInt[] sizes{anchor}) -> {returns}"
    _LIBRARY.define(schema, tags=all_tags)
    _LIBRARY.impl(name, adapted(_real), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, adapted(functools.partial(_autograd, name)), "Autograd", with_keyset=True)
    torch.library.register_fake(f"disttune::{name}", adapted(_fake), lib=_LIBRARY)


def _as_returned(outputs: Sequence[Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def _define_all(suffix: str, *tags: torch.Tag) -> None:
    _define(f"call{suffix}", "Tensor[]", "Tensor", _as_returned, *tags)
    _define(f"call_many{suffix}", "Tensor[]", "Tensor[]", list, *tags)
    # A checkpoint then recomputes the op with the same random numbers, and no constant is folded through it.
    seeded = torch.Tag.nondeterministic_seeded
    _define(f"call{_RANDOM}{suffix}", "Tensor[]", "Tensor", _as_returned, seeded, *tags)
    _define(f"call_many{_RANDOM}{suffix}", "Tensor[]", "Tensor[]", list, seeded, *tags)
    for count in range(MAX_OUTPUTS_BESIDE_WRITES + 1):
        _define(f"write_{count}{suffix}", "Tensor(a!)[]", f"({', '.join(['Tensor'] * count)})", _as_returned, *tags)


_define_all("")
_define_all(_UNCAPTURED, torch.Tag.cudagraph_unsafe)
