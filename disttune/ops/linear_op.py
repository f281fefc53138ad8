"""`linear`: decides which calls a tactic can take, and keeps autocast and autograd working around it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_dynamo_compiling

from disttune.integrations.compiler import Op, call_in_graph, is_tracing, is_transformed, trace
from disttune.integrations.compiler.modes import is_dual, may_be_recomputed
from disttune.integrations.compiler.op import Formula
from disttune.ops.linear_runner import CONFIG, RUNNER, Tactic, flattened, prepare_pick, run_pick, unflattened
from disttune.ops.served import REAL, can_repeat, repeated_hit, signature_of, suits_kernels
from disttune.ops.shortcut import Shortcut
from disttune.serving.lookup import Lookup
from disttune.spec import FALLBACK
from disttune.tuner import CallSite

OP_NAME = "disttune::linear"

_DTYPES = {
    "cpu": (torch.float32, torch.bfloat16, torch.float16, torch.float64),
    "cuda": (torch.float32, torch.bfloat16, torch.float16),
}
PLAIN = (*REAL, FakeTensor, FunctionalTensor)  # the last two stand for the others in a trace


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, run with the fastest tactic known for these shapes.

    It tunes inside `autotune()`. A miss, and any call that the tactics don't cover, goes to torch unchanged.

    Args:
        x: The input, `[..., k]`. Its leading dimensions count as rows, whose number rounds up to a power of two.
        weight: The weight, `[n, k]`.
        bias: The bias, `[n]`, or None.

    Returns:
        `x @ weight.T + bias`, of shape `[..., n]`.

    >>> disttune.ops.linear(torch.ones(1, 8), torch.ones(2, 8), torch.ones(2))
    tensor([[9., 9.]])
    """
    if is_dynamo_compiling():
        return call_in_graph(_REFERENCE, (x, weight, bias), {})
    serve = _SHORTCUT.serve  # a method call's lookup costs a microsecond with cold caches
    return serve(x, weight, bias)


def _look_up_and_run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _SHORTCUT.has_failed and (hit := repeated_hit(SITE, signature_of(x, weight, bias))):
        is_torchs = hit.tactic == FALLBACK or not suits_kernels(x, weight, bias)
        return F.linear(x, weight, bias) if is_torchs else run_pick(hit.tactic, x, weight, bias)
    operands = _operands(x, weight, bias)
    if operands is None:
        return F.linear(x, weight, bias)
    if is_tracing():
        return unflattened(trace(_IN_GRAPH, operands), x)
    if not suits_kernels(x, weight, bias):
        return F.linear(x, weight, bias)

    needs_grad = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)
    # Trial runs must not grow the caller's graph.
    inputs = [t if t is None else t.detach() for t in operands] if needs_grad else operands
    lookup = SITE.choose(RUNNER, CONFIG, inputs)
    tactic = lookup.tactic
    if can_repeat(lookup):
        _keep(lookup, x, weight, bias)
    else:
        _SHORTCUT.prepare_in_warm_up(x)
    if tactic == FALLBACK or (needs_grad and (tactic == RUNNER.default_equivalent or may_be_recomputed())):
        return F.linear(x, weight, bias)

    y = _Differentiable.apply(*operands, tactic) if needs_grad else RUNNER.forward(operands, tactic=tactic)
    return unflattened(y, x)


def _keep(hit: Lookup, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    signature = signature_of(x, weight, bias)
    if not _SHORTCUT.prepare(x):
        if not _could_use_tf32(weight):
            SITE.keep(signature, hit)
    elif hit.tactic == FALLBACK or (hit.tactic == RUNNER.default_equivalent and signature is None):
        # Torch's call is right for autograd and autocast too.
        if F.linear is torch._C._nn.linear:  # a patch would outlive its removal
            _SHORTCUT.keep((x, weight, bias), hit, F.linear)
    elif signature is not None:
        veto = _is_dual_or_tf32 if _could_use_tf32(weight) else is_dual
        _SHORTCUT.keep((x, weight, bias), hit, prepare_pick(hit.tactic, x, weight, bias), veto)


def _is_dual_or_tf32() -> bool:
    return is_dual() or _allows_tf32()


def _operands(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Any] | None:
    """The runner's inputs, with `x` flattened to rows; None leaves the call, and any error in it, to torch."""
    if is_transformed() or not _is_dense(x) or not _is_dense(weight):
        return None
    device, dtype = weight.device, weight.dtype
    if x.device != device or dtype not in _DTYPES.get(device.type, ()):
        return None
    if weight.dim() != 2 or x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        return None
    if bias is not None and not (_is_dense(bias) and bias.device == device and bias.shape == weight.shape[:1]):
        return None

    if torch.is_autocast_enabled(device.type):
        # Torch keeps its cast of a weight for the whole region. Casting it here on every call would cost more
        # than any tactic gains.
        if dtype != torch.get_autocast_dtype(device.type):
            return None
        x = autocast_to(x, dtype)
        bias = None if bias is None else autocast_to(bias, dtype)
    if x.dtype != dtype or (bias is not None and bias.dtype != dtype):
        return None
    # The tiles compute in full precision, so a pick that beat cuBLAS there would lose to it on TF32.
    if _could_use_tf32(weight) and _allows_tf32():
        return None
    return [flattened(x), weight, bias]


def _could_use_tf32(weight: Tensor) -> bool:
    return weight.is_cuda and weight.dtype == torch.float32


def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _is_dense(t: Tensor) -> bool:
    """Whether `t` has elements, and its memory holds them as they are. Subclasses bring their own `linear`."""
    return (
        type(t) in PLAIN
        and t.layout == torch.strided
        and not t.is_nested
        and not t.is_neg()
        and (type(count := t.numel()) is not int or count > 0)  # a symbolic size is checked when the graph runs
    )


def autocast_to(t: Tensor, dtype: torch.dtype) -> Tensor:
    return t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t


def _save(ctx: Any, inputs: Sequence[Any], output: Any = None) -> None:
    # Each operand serves only the other's gradient, and a frozen weight shouldn't keep activations alive.
    x, weight, _ = inputs
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
    return grad @ weight if for_x else None, grad.t() @ x if for_weight else None, grad.sum(0) if for_bias else None


class _Differentiable(torch.autograd.Function):
    """A tactic's forward pass with torch's own products as its backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, tactic: Tactic) -> Tensor:
        _save(ctx, (x, weight, bias))
        # Autograd forbids in-place changes to a view made in here, and some tactics return one.
        return RUNNER.forward([x, weight, bias], tactic=tactic).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grad), None


class _InGraph(Op):
    """`linear` as a node of a compiled graph. Its shapes and gradients are those of torch's own call."""

    formula = Formula(_gradients, _save)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        return linear(*args)

    def run(self, values: Sequence[Any], tactic: Any) -> Tensor:
        with torch.no_grad():
            return linear(*values)

    def run_default(self, values: Sequence[Any]) -> Tensor:
        return F.linear(*values)


_SHORTCUT = Shortcut(OP_NAME, _look_up_and_run)
SITE = CallSite(OP_NAME)  # it keeps the hits where the shortcut can't be built
_IN_GRAPH = _InGraph(OP_NAME, str(RUNNER.version), ("x", "weight", "bias"), positional=3)
_REFERENCE = _IN_GRAPH.reference
