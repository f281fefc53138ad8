"""The public functions: they check a call, and send it to a runner or, for autograd and compilers, to a torch op."""

import functools
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from disttune.integrations.compiler import is_tracing, is_transformed, needs_grad
from disttune.integrations.compiler.modes import is_dual, never_traced
from disttune.ops.collectives import all_reduce_runner, library, reductions, row_parallel_runner
from disttune.ops.collectives.groups import group_to_reduce_over
from disttune.ops.linear_op import autocast_to, linear
from disttune.ops.linear_runner import flattened, unflattened
from disttune.ops.served import repeated_hit, signature_of, suits_kernels
from disttune.ops.shortcut import Shortcut
from disttune.spec import FALLBACK

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

WeakGroup = weakref.ref[Any]  # a remembered hit must not keep a group's sockets open


def all_reduce(x: Tensor, group: "ProcessGroup | None" = None) -> Tensor:
    """Sum a tensor over the ranks of a group. All of them must call it.

    It tunes inside `autotune()`. Its backward pass is the identity, as tensor parallelism needs.

    Args:
        x: This rank's part, which isn't changed.
        group: A torch.distributed group, by default that of all ranks. A job of one process needs none.

    Returns:
        The sum, as a new contiguous tensor with the same bits on every rank.

    >>> disttune.ops.all_reduce(torch.ones(2))  # with one rank, a copy
    tensor([1., 1.])
    """
    group = group_to_reduce_over(group, "all_reduce")
    if group is None or is_dynamo_compiling():
        return _check_and_reduce(x, group)
    return _ALL_REDUCE.serve(x, weakref.ref(group))


def row_parallel_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, group: "ProcessGroup | None" = None
) -> Tensor:
    """`linear` for a layer whose inner dimension is split over the ranks of a group. All of them must call it.

    It tunes inside `autotune()`. With one rank it is `linear`.

    Args:
        x: This rank's shard of the input, `[..., k]`. `k` may differ by rank.
        weight: This rank's shard of the weight, `[n, k]`.
        bias: The whole bias, `[n]`, which is added once, or None.
        group: A torch.distributed group, by default that of all ranks. A job of one process needs none.

    Returns:
        The sum of the ranks' products and the bias, `[..., n]`, with the same bits on every rank.

    >>> disttune.ops.row_parallel_linear(torch.ones(1, 8), torch.ones(2, 8), torch.ones(2))
    tensor([[9., 9.]])
    """
    group = group_to_reduce_over(group, "row_parallel_linear")
    if group is None:
        return linear(x, weight, bias)
    if is_dynamo_compiling():
        return _check_and_multiply(x, weight, bias, group)
    return _ROW_PARALLEL.serve(x, weight, bias, weakref.ref(group))


@never_traced
def _look_up_and_reduce(x: Tensor, group: WeakGroup) -> Tensor:
    signature = _signature(group, x)
    if (hit := repeated_hit(all_reduce_runner.SITE, signature)) is None:
        return _check_and_reduce(x, group(), signature)
    run = functools.partial(_reduce_by, hit.tactic, hit.prepared.backend)
    if _ALL_REDUCE.prepare(x) and suits_kernels(x):
        _ALL_REDUCE.keep((x, group), hit, run, is_dual)
    return run(x, group)


def _check_and_reduce(x: Tensor, group: Any, signature: Hashable = None) -> Tensor:
    _check_dense(x, "all_reduce", "x")
    if group is None:
        return x.clone(memory_format=torch.contiguous_format)
    if _needs_torch_op(x):
        return library.ALL_REDUCE(x, group.group_name)
    y = all_reduce_runner.RUNNERS.of(group, x.device.type).run(x, signature)
    _ALL_REDUCE.prepare_in_warm_up(x)
    return y


@never_traced
def _reduce_by(tactic: Any, backend: str, x: Tensor, group: WeakGroup) -> Tensor:
    return reductions.reduced(tactic, x, group(), backend, in_place=False)


@never_traced
def _look_up_and_multiply(x: Tensor, weight: Tensor, bias: Tensor | None, group: WeakGroup) -> Tensor:
    signature = _signature(group, x, weight, bias)
    if (hit := repeated_hit(row_parallel_runner.SITE, signature)) is None:
        return _check_and_multiply(x, weight, bias, group(), signature)
    run = functools.partial(_multiply_by, hit.tactic, hit.prepared)
    if _ROW_PARALLEL.prepare(x) and suits_kernels(x, weight, bias):
        if hit.tactic == FALLBACK and _runs_as_rows(x, bias):
            run = functools.partial(_multiply_by_torch, hit.prepared.backend, hit.prepared.rank == 0)
        _ROW_PARALLEL.keep((x, weight, bias, group), hit, run, is_dual)
    return run(x, weight, bias, group)


def _check_and_multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, group: Any, signature: Hashable = None
) -> Tensor:
    x, weight, bias = _operands(x, weight, bias)
    if _needs_torch_op(rows := flattened(x), weight, bias):
        return unflattened(library.ROW_PARALLEL_LINEAR(rows, weight, bias, group.group_name), x)
    y = row_parallel_runner.RUNNERS.of(group, x.device.type).run(rows, weight, bias, signature)
    _ROW_PARALLEL.prepare_in_warm_up(x)
    return unflattened(y, x)


@never_traced
def _multiply_by(tactic: Any, runner: Any, x: Tensor, weight: Tensor, bias: Tensor | None, _: WeakGroup) -> Tensor:
    return unflattened(runner.forward((flattened(x).contiguous(), weight), tactic=tactic, bias=bias), x)


@never_traced
def _multiply_by_torch(
    backend: str, adds_bias: bool, x: Tensor, weight: Tensor, bias: Tensor | None, group: WeakGroup
) -> Tensor:
    """The runner's default, in fewer steps: here no gain would pay for them."""
    y = F.linear(x, weight, bias if adds_bias else None)
    return reductions.reduced(FALLBACK, y, group(), backend, in_place=True)


def _runs_as_rows(x: Tensor, bias: Tensor | None) -> bool:
    """Whether torch runs the product that it would for a flattened `x`.

    It looks at the strides of dimensions of size 1 too, and its batched product can be 500 times slower. It adds a
    strided bias in a step of its own, which rounds once more.
    """
    return x.stride() == torch.empty(x.shape, device="meta").stride() and (bias is None or bias.is_contiguous())


def _signature(group: WeakGroup, *operands: Tensor | None) -> Hashable:
    return None if (signature := signature_of(*operands)) is None else (group, signature)


def _needs_torch_op(*operands: Any) -> bool:
    if is_dynamo_compiling():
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


_ALL_REDUCE = Shortcut(all_reduce_runner.OP_NAME, _look_up_and_reduce)
_ROW_PARALLEL = Shortcut(row_parallel_runner.OP_NAME, _look_up_and_multiply)
