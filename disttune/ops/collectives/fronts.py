"""The public functions: they check a call, and send it to a runner or, for autograd and compilers, to a torch op."""

import math
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from disttune.integrations.compiler import is_tracing, is_transformed, needs_grad
from disttune.ops.collectives import all_reduce_runner, library, reductions, row_parallel_runner
from disttune.ops.collectives.groups import group_to_reduce_over
from disttune.ops.linear_op import autocast_to, linear
from disttune.ops.served import signature_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def all_reduce(x: Tensor, group: "ProcessGroup | None" = None) -> Tensor:
    """The sum of `x` over the ranks of `group`, as a new tensor with the same bits on all of them.

    It tunes inside `autotune()`. Its backward pass is the identity, as tensor parallelism needs.
    """
    group = group_to_reduce_over(group, "all_reduce")
    signature = _signature(group, x)
    if signature is not None and (hit := all_reduce_runner.HITS.find(signature)):
        return reductions.reduced(hit[1], x, group, hit[0].backend, in_place=False)
    _check_dense(x, "all_reduce", "x")
    if group is None:
        return x.clone(memory_format=torch.contiguous_format)
    if _needs_torch_op(x):
        return library.ALL_REDUCE(x, group.group_name)
    return all_reduce_runner.RUNNERS.of(group, x.device.type).run(x, signature)


def row_parallel_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, group: "ProcessGroup | None" = None
) -> Tensor:
    """`linear` for a layer whose inner dimension is split over the ranks of `group`. All get the same bits.

    `x` and `weight` are this rank's shards. `bias` is the whole one, and is added once. It tunes inside `autotune()`.
    """
    group = group_to_reduce_over(group, "row_parallel_linear")
    if group is None:
        return linear(x, weight, bias)
    signature = _signature(group, x, weight, bias)
    if not (hit := signature is not None and row_parallel_runner.HITS.find(signature)):
        x, weight, bias = _operands(x, weight, bias)
    rows = x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if hit:
        y = hit[0].forward((rows.contiguous(), weight), tactic=hit[1], bias=bias)
    elif _needs_torch_op(rows, weight, bias):
        y = library.ROW_PARALLEL_LINEAR(rows, weight, bias, group.group_name)
    else:
        y = row_parallel_runner.RUNNERS.of(group, x.device.type).run(rows, weight, bias, signature)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], weight.shape[0])


def _signature(group: Any, *operands: Tensor | None) -> Hashable:
    if group is None or torch.compiler.is_dynamo_compiling() or (signature := signature_of(*operands)) is None:
        return None
    return weakref.ref(group), signature


def _needs_torch_op(*operands: Any) -> bool:
    if torch.compiler.is_dynamo_compiling():
        return True
    if not is_transformed():
        return operands[0].is_meta or needs_grad(operands) or is_tracing()
    # The torch op would drop the tangent without a word.
    if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in operands):
        raise NotImplementedError("disttune's collective ops don't support forward-mode differentiation")
    return True


def _operands(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Checked, and cast as autocast would. Only one rank adds the bias, but a bad one must raise on all."""
    op = "row_parallel_linear"
    _check_dense(x, op, "x")
    _check_dense(weight, op, "weight")
    if weight.dim() != 2 or x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"{op} needs shards of the shapes [..., k] and [n, k], not {list(x.shape)} and {list(weight.shape)}"
        )
    if bias is not None:
        _check_dense(bias, op, "bias")
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"{op} needs the whole bias, of shape [{weight.shape[0]}], not {list(bias.shape)}")
    device = x.device
    if not x.is_meta and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        x, weight = autocast_to(x, dtype), autocast_to(weight, dtype)
        bias = None if bias is None else autocast_to(bias, dtype)
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and (other.dtype != x.dtype or other.device != device):
            raise ValueError(f"{op} got x as {x.dtype} on {device}, but {name} as {other.dtype} on {other.device}")
    return x, weight, bias


def _check_dense(value: Any, op: str, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op} needs a tensor for {name}, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{op} needs a dense tensor for {name}, not a sparse or nested one")
