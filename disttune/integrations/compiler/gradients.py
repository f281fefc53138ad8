"""Gradients of a tuned op. Autograd may not see into a pick, so it takes a formula that covers the call."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from disttune.integrations.compiler.modes import in_cuda_graphs, is_capturable
from disttune.integrations.compiler.op import Formula, Op
from disttune.integrations.compiler.trees import map_tensors, tensors_of, with_tensors
from disttune.tuner import AutoTuner

Run = Callable[[Sequence[Any]], Any]

_CONTAINERS = (list, tuple, dict)
_HOLE = torch.empty(0, device="meta")


def needs_grad(values: Iterable[Any]) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, Tensor):
                if value.requires_grad:
                    return True
            elif isinstance(value, _CONTAINERS) and needs_grad(value.values() if isinstance(value, dict) else value):
                return True
    return False


def needs_default(op: Op, values: Sequence[Any]) -> bool:
    """Whether the call needs a gradient that no formula gives."""
    return torch.is_grad_enabled() and op.reaches_grad(values if op.formula is None else uncovered(op, values))


def uncovered(op: Op, values: Sequence[Any]) -> Sequence[Any]:
    """A formula covers the tensors among the positional arguments, and in their lists, tuples and dicts."""
    if op.positional == len(values):
        return _other_leaves(values)
    return [*_other_leaves(values[: op.positional]), *values[op.positional :]]


def _other_leaves(values: Iterable[Any]) -> list[Any]:
    others = []
    for value in values:
        if isinstance(value, Tensor):
            continue
        if isinstance(value, _CONTAINERS):
            others += _other_leaves(value.values() if isinstance(value, dict) else value)
        else:
            others.append(value)
    return others


def formula_applies(op: Op, values: Sequence[Any]) -> bool:
    return op.formula is not None and needs_grad(values[: op.positional])


def report_default(op: Op) -> None:
    cause = (
        "it has no formula: give it one with register_autograd"
        if op.formula is None
        else "its formula covers only positional tensors, and it can reach others that need a gradient"
    )
    message = "%r runs its default tactic in calls that need gradients, as %s. Under torch.no_grad() it runs its pick"
    AutoTuner.get().state.notices.warn(("gradients", op.name), message, op.name, cause)


def run_with_formula(op: Op, values: Sequence[Any], run: Run) -> Any:
    """`run(values)`, unseen by autograd, and with the formula's gradients."""
    return _apply(_Call(op, values, run), ())


def run_with_autograd(op: Op, values: Sequence[Any], run: Run) -> Any:
    """`run(values)` as plain code. A formula still gives the gradients that it covers: `run` may launch a kernel."""
    if op.formula is None:
        return run(values)
    return add_formula(op, values, run(detached(op, values)))


def detached(op: Op, values: Sequence[Any]) -> list[Any]:
    """Without the history of the tensors that the formula covers."""
    return [*map_tensors(Tensor.detach, list(values[: op.positional])), *values[op.positional :]]


def add_formula(op: Op, values: Sequence[Any], result: Any) -> Any:
    """`result` is that of the `detached` values. It keeps its own history, and gains the formula's gradients."""
    if needs_grad(values[op.positional :]) and not needs_grad([result]):
        raise TypeError(f"the backward of {op.name!r} has no gradient for a keyword-only tensor: make it positional")
    if not formula_applies(op, values):
        return result
    return _apply(_Call(op, values, lambda _: result), tensors_of(result))


@dataclass
class _Call:
    op: Op
    values: Sequence[Any]
    run: Run
    result: Any = None

    def forward(self) -> tuple[Tensor, ...]:
        # Autograd forbids in-place changes to a view that is made in a Function, and some tactics return one.
        self.result = map_tensors(Tensor.detach, self.run(self.values))
        return tuple(tensors_of(self.result))


def _apply(call: _Call, sources: Sequence[Tensor]) -> Any:
    outputs = _Registered.apply(call, *tensors_of(call.values[: call.op.positional]), *sources)
    return with_tensors(call.result, outputs)


def _emptied(values: Any) -> Any:
    """The structure alone, which can outlive the forward pass without keeping its tensors."""
    return map_tensors(lambda _: _HOLE, values)


class _Noted(NamedTuple):
    op: Op
    formula: Formula
    positional: tuple[Any, ...]
    result: Any
    needs_input_grad: tuple[Any, ...]
    capturable: bool


class _Registered(torch.autograd.Function):
    """Calls a formula as torch.library does: it sees one input for each positional parameter.

    Any tensors after the positional ones are the sources of the outputs, and get their gradients unchanged.
    """

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        op, values = call.op, call.values
        assert op.formula is not None
        positional = tuple(values[: op.positional])
        keywords = dict(zip(op.parameter_names[op.positional :], values[op.positional :], strict=True))
        outputs, needs = call.forward(), tuple(map(_wants_grad, positional))
        # The formula may set any other attribute.
        ctx._disttune = _Noted(op, op.formula, _emptied(positional), _emptied(call.result), needs, is_capturable())
        if op.formula.setup_context is not None:
            with _needs_by_parameter(ctx):
                extra = {"keyword_only_inputs": keywords} if keywords else {}
                op.formula.setup_context(ctx=ctx, inputs=positional, output=call.result, **extra)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        op, formula, positional, result, _, capturable = ctx._disttune
        shaped = with_tensors(result, grads)
        with _needs_by_parameter(ctx), in_cuda_graphs(capturable):
            results = formula.backward(ctx, *(shaped if isinstance(shaped, tuple) else (shaped,)))
        results = results if isinstance(results, tuple) else (results,)
        if len(results) != len(positional):
            raise RuntimeError(
                f"the backward of {op.name!r} gave {len(results)} gradients for {len(positional)} positional inputs"
            )
        flat = [grad for value, result in zip(positional, results, strict=True) for grad in _spread(value, result)]
        for_sources = ctx.needs_input_grad[1 + len(flat) :]
        if any(for_sources) and torch.is_grad_enabled():  # the sources were computed from detached arguments
            raise RuntimeError(
                f"{op.name!r} has no second derivative, as it uses a tensor that its formula doesn't cover: "
                "pass that as a positional argument"
            )
        return None, *flat, *(grad if needed else None for grad, needed in zip(grads, for_sources, strict=False))


def _wants_grad(value: Any) -> Any:
    if isinstance(value, list | tuple) and tensors_of(value):
        return [_wants_grad(item) for item in value]
    return any(tensor.requires_grad for tensor in tensors_of(value))


@contextlib.contextmanager
def _needs_by_parameter(ctx: Any) -> Iterator[None]:
    by_tensor, ctx.needs_input_grad = ctx.needs_input_grad, ctx._disttune.needs_input_grad
    try:
        yield
    finally:
        ctx.needs_input_grad = by_tensor


def _spread(value: Any, grad: Any) -> list[Tensor | None]:
    """One gradient for each tensor in `value`."""
    count = len(tensors_of(value))
    if grad is None or not count:
        return [None] * count
    if isinstance(value, Tensor):
        return [grad]
    pairs = [(value[key], grad[key]) for key in value] if isinstance(value, dict) else zip(value, grad, strict=True)
    return [item for pair in pairs for item in _spread(*pair)]
