"""Compiled code is built for the default tactic's outputs. Here they are described, and a pick's are made to fit."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.fake_impl import FakeImplCtx, set_ctx_getter
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from disttune.integrations.compiler.modes import autocast_as, constants_allowed, fake_mode, without_guards
from disttune.integrations.compiler.op import Op
from disttune.integrations.compiler.plan import WRITTEN, Operands, Output, Plan, Slot
from disttune.integrations.compiler.trees import map_leaves, tensors_of
from disttune.log import describe_error
from disttune.spec.memory import version_of

# By fake mode, so that a graph's numbers are the same in every process, and Inductor's cache finds it.
_serials: "weakref.WeakKeyDictionary[Any, Iterator[int]]" = weakref.WeakKeyDictionary()


def with_result(op: Op, plan: Plan, operands: Operands) -> Plan:
    """`plan`, completed by a fake run that leaves no trace in the graph."""
    returned: list[Output | Slot] = []

    def describe(leaf: Any) -> Output | Slot | None:
        if leaf is None:
            return None
        if not isinstance(leaf, Tensor):
            raise TypeError(f"to be compiled, {op.name!r} must return tensors or None, not {type(leaf).__name__}")
        index = next((index for index, tensor in enumerate(written) if tensor is leaf), None)
        returned.append(_describe(leaf) if index is None else Slot(WRITTEN, index))
        return returned[-1]

    with _outside_the_graph():
        with _RandomWatch() as watch:
            result, written = _run_fake(op, plan, operands)
        # No placeholder needs a gradient, so this one comes from a tensor that the op doesn't know of.
        if any(tensor.grad_fn for tensor in tensors_of([result, written])) and not op.reaches_grad(()):
            raise TypeError(f"{op.name!r} uses a tensor that needs a gradient: pass it as an argument")
        if watch.has_drawn or op.may_be_random():
            plan = plan._replace(serial=next(_serials.setdefault(fake_mode(), itertools.count(1))))
        return plan._replace(result=map_leaves(describe, result), returned=tuple(returned))


def fake_outputs(op: Op, plan: Plan, operands: Operands) -> list[Tensor]:
    tensors = tensors_of(_run_fake(op, plan, operands)[0])
    return [_empty(tensor, output) for tensor, output in new_tensors(op, plan, tensors)]


def fitted_outputs(op: Op, plan: Plan, result: Any, operands: Operands) -> list[Tensor]:
    """Compiled code owns an output's memory, and has its strides built in. An output is copied if it has to be."""
    taken = {_memory_of(tensor) for group in (operands.read, operands.written) for tensor in group}
    outputs = []
    for tensor, output in new_tensors(op, plan, tensors_of(result)):
        if not _has_form(tensor, output):
            raise RuntimeError(
                f"{op.name!r} returned {tensor.dtype}{list(tensor.shape)}, "
                f"but was compiled for torch.{output.dtype}{list(output.shape)}"
            )
        memory = _memory_of(tensor)
        is_dense = tensor.permute(output.order).is_contiguous() if output.order else tensor.is_contiguous()
        if memory in taken or not is_dense or tensor.storage_offset() or tensor.is_conj() or tensor.is_neg():
            tensor = _empty(tensor, output).copy_(tensor)
        taken.add(memory)
        outputs.append(tensor)
    return outputs


def new_tensors(op: Op, plan: Plan, tensors: Sequence[Tensor]) -> list[tuple[Tensor, Output]]:
    if len(tensors) != len(plan.returned):
        raise RuntimeError(f"{op.name!r} returned {len(tensors)} tensors, but was compiled for {len(plan.returned)}")
    return [(tensor, output) for tensor, output in zip(tensors, plan.returned, strict=True) if type(output) is Output]


class _RandomWatch(TorchDispatchMode):
    has_drawn = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_drawn |= torch.Tag.nondeterministic_seeded in func.tags
        return func(*args, **(kwargs or {}))


def _run_fake(op: Op, plan: Plan, operands: Operands) -> tuple[Any, list[Tensor]]:
    """The result on placeholders, and those of them that may be written."""
    read, written = ([_placeholder(tensor) for tensor in group] for group in (operands.read, operands.written))
    versions = list(map(version_of, read))
    try:
        with autocast_as(plan.autocast), constants_allowed():
            result = op.run_fake(plan.fill(Operands(read, written, operands.sizes)))
    except Exception as error:
        raise RuntimeError(
            f"the outputs of {op.name!r} can't be found without data, so describe them with register_fake: "
            f"{describe_error(error)}"
        ) from error
    if versions != list(map(version_of, read)):
        raise RuntimeError(f"{op.name!r} writes to an argument: list it in mutates, or compiled code would be wrong")
    return result, written


def _placeholder(tensor: Tensor) -> Tensor:
    placeholder = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    # Otherwise a kernel could be launched on a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(placeholder)
    return placeholder


@contextlib.contextmanager
def _outside_the_graph() -> Iterator[None]:
    """As in an op's fake implementation, which is where `torch.library.get_ctx` works."""
    mode = fake_mode()
    ignoring = contextlib.nullcontext if mode.shape_env is None else mode.shape_env.ignore_fresh_unbacked_symbols
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        mode,
        ignoring(),
        set_ctx_getter(lambda: FakeImplCtx(mode, None)),
    ):
        yield


def _describe(tensor: Tensor) -> Output:
    shape = tuple(size if type(size) is int else str(size) for size in tensor.shape)
    order: tuple[int, ...] = ()
    # Any order is right, as outputs are made to fit. The default's spares a copy, and keeps eager's strides.
    with without_guards(), contextlib.suppress(RuntimeError):  # strides that depend on data have no order
        strides = [int(stride) for stride in tensor.stride()]
        if 0 not in strides and not tensor.is_contiguous():
            order = tuple(sorted(range(tensor.dim()), key=lambda dim: -strides[dim]))
    return Output(str(tensor.dtype).removeprefix("torch."), shape, order)


def _has_form(tensor: Tensor, output: Output) -> bool:
    shape = tensor.shape
    if tensor.dtype is not getattr(torch, output.dtype) or len(shape) != len(output.shape):
        return False
    return shape == output.shape or all(a == b or type(b) is str for a, b in zip(shape, output.shape, strict=True))


def _empty(like: Tensor, output: Output) -> Tensor:
    return torch.empty_permuted(
        like.shape, output.order or tuple(range(like.dim())), dtype=like.dtype, device=like.device
    )


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
