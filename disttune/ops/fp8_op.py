"""`bmm_fp8`: checks a call, and gives it the one form that the tactics take."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from disttune.integrations.compiler import Op, call_in_graph, is_tracing, is_transformed, needs_grad, trace
from disttune.integrations.compiler.modes import is_dual, never_traced
from disttune.ops.fp8_runner import AUTO, CUBLAS, DEQUANTIZE, RUNNER, TRITON, default_tactic, prepare_pick
from disttune.ops.linear_runner import bucket_of, buckets_up_to
from disttune.ops.served import REAL, can_repeat, signature_of, suits_kernels
from disttune.ops.shortcut import Call, Shortcut
from disttune.serving.lookup import Lookup
from disttune.spec import FALLBACK, DynamicTensorSpec, TuningConfig
from disttune.tuner import CallSite

OP_NAME = "disttune::bmm_fp8"

_CONFIG = TuningConfig(
    dynamic_tensor_specs=(DynamicTensorSpec((0, 4), (1, 1), buckets_up_to, bucket_of),),
    mutates=(4,),
    use_cold_l2_cache=True,
)
_NAMES = ("a", "b", "a_scale", "b_scale", "out", "backend")
_BACKENDS = (AUTO, CUBLAS, TRITON, DEQUANTIZE)
_RESULT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_OUT_REQUIRES_GRAD = "out requires a gradient, but bmm_fp8 has none"


def bmm_fp8(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | float,
    b_scale: Tensor | float,
    dtype: torch.dtype,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """A batched product of float8 matrices. It tunes inside `autotune()`, and has no gradient.

    Args:
        a: `[batch, m, k]`, of `torch.float8_e4m3fn`.
        b: `[batch, k, n]`, of the same dtype. It is fastest column-major, as `weight.mT` is.
        a_scale: One number that multiplies `a`, as a float or a tensor.
        b_scale: The same for `b`.
        dtype: The result's dtype: bfloat16, float16 or float32.
        out: A tensor to write the result to, of its shape, dtype and device.
        backend: "auto", or "cublas", "triton" or "dequantize" to use only those tactics. The CPU's are "dequantize".

    Returns:
        `(a * a_scale) @ (b * b_scale)`, of shape `[batch, m, n]`. It is `out`, if that is given.

    >>> a = torch.ones(1, 1, 16).to(torch.float8_e4m3fn)
    >>> weight = torch.ones(1, 2, 16).to(torch.float8_e4m3fn)
    >>> disttune.ops.bmm_fp8(a, weight.mT, 0.5, 1.0, torch.float32)
    tensor([[[8., 8.]]])
    """
    if is_dynamo_compiling():
        return _check_and_run(a, b, a_scale, b_scale, dtype, out, backend)
    return _SHORTCUT.serve(a, b, a_scale, b_scale, dtype, out, backend)


@never_traced
def _look_up_and_run(*call: Any) -> Tensor:
    return _check_and_run(*call)


def _check_and_run(*call: Any) -> Tensor:
    a, b, a_scale, b_scale, dtype, out, backend = call
    shape = _result_shape(a, b)
    if dtype not in _RESULT_DTYPES:
        raise TypeError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}")
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, _BACKENDS))}, not {backend!r}")
    scales = _scale(a_scale, "a_scale", a), _scale(b_scale, "b_scale", a)
    if out is None:
        out = a.new_empty(shape, dtype=dtype)
    elif not isinstance(out, Tensor) or (out.shape, out.dtype, out.device) != (shape, dtype, a.device):
        raise ValueError(f"out must be {list(shape)} of {dtype} on {a.device}, not {_described(out)}")
    elif out.requires_grad:
        raise ValueError(_OUT_REQUIRES_GRAD)
    if needs_grad((a, b, *scales)):
        _report_no_gradient()

    if a.numel() == 0 or b.numel() == 0:
        return out.zero_()
    # Torch's `out=` refuses a tensor with a tangent, and a copy resets it.
    result = out if out.is_contiguous() and not is_dual() else a.new_empty(shape, dtype=dtype)
    _multiply([*(t.detach() if t.requires_grad else t for t in (a, b, *scales)), result, backend], call)
    return cast(Tensor, out if result is out else out.copy_(result))


def _report_no_gradient() -> bool:
    message = "%r has no gradient, but an operand requires one: detach it, or call it under torch.no_grad()"
    _SITE.warn("gradients", message)
    return True


# What `torch.compiler.assume_constant_result` does, without importing the compiler.
vars(_report_no_gradient)["_dynamo_marked_constant"] = True


def _result_shape(a: Tensor, b: Tensor) -> tuple[int, int, int]:
    for name, operand in (("a", a), ("b", b)):
        if not isinstance(operand, Tensor) or operand.dtype != torch.float8_e4m3fn:
            raise TypeError(f"{name} must be a tensor of torch.float8_e4m3fn, not {_described(operand)}")
    if a.dim() != 3 or b.dim() != 3 or (a.shape[0], a.shape[2]) != b.shape[:2]:
        raise ValueError(f"a must be [batch, m, k] and b [batch, k, n], not {list(a.shape)} and {list(b.shape)}")
    if a.device != b.device:
        raise ValueError(f"a is on {a.device}, but b is on {b.device}")
    return a.shape[0], a.shape[1], b.shape[2]


def _scale(value: Any, name: str, like: Tensor) -> Tensor:
    if isinstance(value, np.floating):
        value = float(value)
    if isinstance(value, int | float):
        return like.new_full((), value, dtype=torch.float32)
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
        raise ValueError(f"{name} must be one floating-point number, not {_described(value)}")
    return (value.reshape(()) if value.dim() else value).to(like.device, torch.float32)


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{list(value.shape)} of {value.dtype} on {value.device}"
    return type(value).__name__


def _multiply(inputs: list[Any], call: tuple[Any, ...] | None = None) -> None:
    """`call` has the arguments as the user gave them, unless a compiled graph is running."""
    if is_dynamo_compiling():
        call_in_graph(_REFERENCE, tuple(inputs), {})
    elif is_tracing():
        trace(_IN_GRAPH, inputs)
    else:
        *tensors, backend = inputs
        default_tactic(backend, tensors[1].device, tensors[1].shape)  # an error now, not a failed tuning
        if transformed := is_transformed():  # a tangent doesn't show as `requires_grad`
            inputs = [*(t.detach() for t in inputs[:4]), *inputs[4:]]
        tactic: Any
        if torch._C._are_functorch_transforms_active():  # its tensors hide the addresses that cuBLAS's path checks
            tactic = DEQUANTIZE
        elif not transformed and suits_kernels(*tensors):
            hit = _SITE.choose(RUNNER, _CONFIG, inputs)
            tactic = hit.tactic
            if call is not None:
                _keep(hit, call, inputs)
        else:  # our kernels read memory as it is, so only torch's ops can take these
            _check_not_freed(tensors)
            tactic = DEQUANTIZE if backend == TRITON else FALLBACK
        RUNNER.forward(inputs, tactic=tactic)


def _keep(hit: Lookup, call: tuple[Any, ...], inputs: list[Any]) -> None:
    a, _, a_scale, b_scale, _, out, _ = call
    if not can_repeat(hit):
        _SHORTCUT.prepare_in_warm_up(a)
    elif (
        _SHORTCUT.prepare(a)
        and (out is None or out.is_contiguous())
        and signature_of(*(value for value in call if isinstance(value, Tensor))) is not None
    ):
        run = prepare_pick(hit.tactic, inputs, allocates=out is None)
        if out is not None or a_scale is not inputs[2] or b_scale is not inputs[3]:
            run = functools.partial(_adapted, run)
        _SHORTCUT.keep(call, hit, run, is_dual)


@never_traced
def _adapted(run: Call, *call: Any) -> Tensor:
    """What a repeated call may still need. Without gradients, the shortcut doesn't see which tensors require one."""
    a, b, a_scale, b_scale, dtype, out, backend = call
    if out is not None and out.requires_grad:
        raise ValueError(_OUT_REQUIRES_GRAD)
    return run(a, b, _scale(a_scale, "a_scale", a), _scale(b_scale, "b_scale", a), dtype, out, backend)


def _check_not_freed(tensors: Sequence[Tensor]) -> None:
    """Torch's conversions would crash."""
    for name, t in zip(_NAMES, tensors, strict=False):
        if type(t) in REAL and not t.untyped_storage().nbytes():
            raise ValueError(f"the memory of {name} has been freed")


class _InGraph(Op):
    """`bmm_fp8` as a node of a compiled graph."""

    mutates = _CONFIG.mutates

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        _multiply(list(args))

    def run(self, values: Sequence[Any], tactic: Any) -> None:
        _multiply(list(values))

    def run_default(self, values: Sequence[Any]) -> None:
        RUNNER.forward(values)

    def run_fake(self, values: Sequence[Any]) -> None:
        pass


_SITE = CallSite(OP_NAME)
_SHORTCUT = Shortcut(OP_NAME, _look_up_and_run)
_IN_GRAPH = _InGraph(OP_NAME, str(RUNNER.version), _NAMES, positional=6)
_REFERENCE = _IN_GRAPH.reference
