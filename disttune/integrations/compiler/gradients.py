"""Gradients of a tuned op. They never depend on the pick, which autograd may not be able to see into."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from disttune.integrations.compiler.modes import (
    autocast_as,
    autocast_state,
    constants_allowed,
    in_cuda_graphs,
    is_capturable,
)
from disttune.integrations.compiler.op import Formula, Op
from disttune.integrations.compiler.outputs import is_plain_torch
from disttune.integrations.compiler.trees import map_tensors, position_in, tensors_of, with_tensors
from disttune.spec.memory import version_of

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


def with_gradients(op: Op, values: Sequence[Any], run: Run) -> Any:
    """`run(values)`, with the gradients of the op's formula, or else of its default tactic."""
    if op.mutates and tensors_of([values[index] for index in op.mutates]):
        return _beside_default(op, values, run)
    call = _Call(op, values, run)
    outputs = (_Derived if op.formula is None else _Registered).apply(call, *tensors_of(values))
    return with_tensors(call.result, outputs)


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


def _emptied(values: Any) -> Any:
    """The structure alone, which can outlive the forward pass without keeping its tensors."""
    return map_tensors(lambda _: _HOLE, values)


class _Derived(torch.autograd.Function):
    """Runs the default tactic again in the backward pass. A compiler drops what the gradients don't need of that."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        op = ctx.op = call.op
        ctx.values, ctx.autocast, ctx.capturable = _emptied(call.values), autocast_state(), is_capturable()
        # A workspace is written again before the backward pass, which autograd would refuse in a saved tensor.
        ctx.scratch = {index: call.values[index] for index in op.scratch}
        saved = tensors_of([value for index, value in enumerate(call.values) if index not in ctx.scratch])
        versions = list(map(version_of, saved))
        outputs = call.forward()
        if versions != list(map(version_of, saved)):
            raise RuntimeError(f"{op.name!r} wrote to an argument: list it in mutates, or gradients would be wrong")
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        op = ctx.op
        with _explained(f"{op.name!r} keeps all its arguments for its gradients. register_autograd can keep fewer."):
            saved = iter(ctx.saved_tensors)
        # The views keep a tensor that was passed twice apart, and stay in the graph for second derivatives.
        with torch.enable_grad():
            values = [
                map_tensors(Tensor.clone, ctx.scratch[index])
                if index in ctx.scratch
                else map_tensors(lambda _: (tensor := next(saved)).view_as(tensor), value)
                for index, value in enumerate(ctx.values)
            ]
            with autocast_as(ctx.autocast), in_cuda_graphs(ctx.capturable):
                outputs = tensors_of(_run_default(op, values))
        # A mask has no gradient, whereas a kernel hides one.
        if not (any(output.requires_grad for output in outputs) or is_plain_torch(op, values)):
            raise RuntimeError(f"autograd can't see into the default tactic of {op.name!r}: use register_autograd")
        inputs, needed = tensors_of(values), ctx.needs_input_grad[1:]
        wanted = [tensor for tensor, needs in zip(inputs, needed, strict=True) if needs]
        _check_no_other_leaves(op, outputs, wanted)
        pairs = [
            (out, grad) for out, grad in zip(outputs, grads, strict=True) if grad is not None and out.requires_grad
        ]
        if not pairs:
            return (None,) * len(ctx.needs_input_grad)
        roots, seeds = zip(*pairs, strict=True)
        with constants_allowed():
            results = torch.autograd.grad(roots, wanted, seeds, create_graph=torch.is_grad_enabled(), allow_unused=True)
        remaining = iter(results)
        return None, *(next(remaining) if needs else None for needs in needed)


def _run_default(op: Op, values: Sequence[Any]) -> Any:
    note = f"The default tactic of {op.name!r} was run for its gradients. register_autograd replaces that."
    with _explained(note), constants_allowed():
        return op.run_default(values)


@contextlib.contextmanager
def _explained(note: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


def _check_no_other_leaves(op: Op, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    seen, nodes = {None, *(tensor.grad_fn for tensor in inputs)}, [output.grad_fn for output in outputs]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            if hasattr(node, "variable"):
                raise RuntimeError(f"{op.name!r} uses a tensor that needs a gradient: pass it as an argument")
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]


class _Noted(NamedTuple):
    op: Op
    formula: Formula
    positional: tuple[Any, ...]
    result: Any
    needs_input_grad: tuple[Any, ...]
    capturable: bool


class _Registered(torch.autograd.Function):
    """Calls a formula as torch.library does: it sees one input for each positional parameter."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        op, values = call.op, call.values
        assert op.formula is not None
        positional = tuple(values[: op.positional])
        keywords = dict(zip(op.parameter_names[op.positional :], values[op.positional :], strict=True))
        if any(tensor.requires_grad for tensor in tensors_of(keywords)):
            raise TypeError(
                f"the backward of {op.name!r} has no gradient for a keyword-only tensor: make it positional"
            )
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
        return None, *flat, *(None,) * (len(ctx.needs_input_grad) - 1 - len(flat))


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


def _beside_default(op: Op, values: Sequence[Any], run: Run) -> Any:
    """Only the default tactic can tell which writes carry a gradient. So both run now, each on copies."""

    def with_copies(given: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
        copied = [map_tensors(Tensor.clone, v) if i in (*op.mutates, *op.scratch) else v for i, v in enumerate(given)]
        return copied, tensors_of([copied[index] for index in op.mutates])

    for_default, expected_writes = with_copies(values)
    histories = [tensor.grad_fn for tensor in expected_writes]
    expected = _run_default(op, for_default)
    for_pick, writes = with_copies(map_tensors(Tensor.detach, values))
    result = run(for_pick)
    targets = tensors_of([values[index] for index in op.mutates])
    for target, written, source, history in zip(targets, writes, expected_writes, histories, strict=True):
        # A write that the default keeps from autograd, as an optimiser's step does, may be to a leaf.
        with torch.set_grad_enabled(source.grad_fn is not history):
            target.copy_(_graft(written, source))
    outputs = [
        _graft(output, source) if (index := position_in(expected_writes, source)) is None else targets[index]
        for output, source in zip(tensors_of(result), tensors_of(expected), strict=True)
    ]
    return with_tensors(result, outputs)


def _graft(value: Tensor, source: Tensor) -> Tensor:
    return _Graft.apply(value.detach(), source) if source.requires_grad else value


class _Graft(torch.autograd.Function):
    """One tensor's values, with the other's history."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad
