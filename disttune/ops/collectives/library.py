"""The collectives as torch ops, for autograd and for compiled graphs. They look their picks up when they run.

Unlike the ops of `integrations.compiler`, they have an effect. A compiler could otherwise drop one on the ranks that
don't use its result, or put two in another order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._library.effects import EffectType

from disttune.ops.collectives import all_reduce_runner, row_parallel_runner

_LIBRARY = torch.library.Library("disttune", "FRAGMENT")


def _all_reduce(x: Tensor, group: str) -> Tensor:
    return all_reduce_runner.RUNNERS.of(_named(group), x.device.type).run(x.detach())


def _all_reduce_fake(x: Tensor, group: str) -> Tensor:
    return x.new_empty(x.shape)


def _all_reduce_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return grad, None


def _row_parallel(x: Tensor, weight: Tensor, bias: Tensor | None, group: str) -> Tensor:
    runner = row_parallel_runner.RUNNERS.of(_named(group), x.device.type)
    # The operands have been cast already. Autograd forbids in-place changes to a view that is made in here.
    with torch.no_grad(), torch._C._DisableAutocast():
        return runner.run(x.detach(), weight.detach(), bias).detach()


def _row_parallel_fake(x: Tensor, weight: Tensor, bias: Tensor | None, group: str) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _row_parallel_save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, weight, bias, _ = inputs
    ctx.needs_bias = bias is not None and bias.requires_grad
    ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None)


def _row_parallel_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    for_x, for_weight = None if weight is None else grad @ weight, None if x is None else grad.t() @ x
    return for_x, for_weight, grad.sum(0) if ctx.needs_bias else None, None


def _named(group: Any) -> Any:
    return dist.distributed_c10d._resolve_process_group(group)


def _define(
    schema: str,
    real: Callable[..., Tensor],
    fake: Callable[..., Tensor],
    gradients: Callable[..., Any],
    save: Callable[..., None] | None = None,
) -> Any:
    # Inductor's CUDA graphs are recorded when each rank sees fit, so their picks could be of different ages.
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    op = getattr(torch.ops.disttune, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    torch.library.register_autograd(op, gradients, setup_context=save, lib=_LIBRARY)
    torch.library._register_effectful_op(op, EffectType.ORDERED, lib=_LIBRARY)
    return op


ALL_REDUCE = _define("all_reduce(Tensor x, str group) -> Tensor", _all_reduce, _all_reduce_fake, _all_reduce_gradients)
ROW_PARALLEL_LINEAR = _define(
    "row_parallel_linear(Tensor x, Tensor weight, Tensor? bias, str group) -> Tensor",
    _row_parallel,
    _row_parallel_fake,
    _row_parallel_gradients,
    _row_parallel_save,
)
