"""The state of torch around a call: tracing, transforms and autocast."""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._guards import TracingContext
from torch.autograd import forward_ad

Autocast = tuple[tuple[str, str], ...]  # the device types where it is on, with their dtypes
Function = TypeVar("Function", bound=Callable[..., Any])

_FAKE, _PROXY = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY
_AUTOCAST_DEVICES = ("cpu", "cuda")

_capturable = contextvars.ContextVar("capturable", default=True)


def fake_mode() -> Any:
    return torch._C._get_dispatch_mode(_FAKE)


def is_tracing() -> bool:
    """Whether this thread's tensors are fake. `torch.compiler.is_compiling` would speak for other threads too."""
    return torch._C._len_torch_dispatch_stack() > 0 and fake_mode() is not None


def is_exporting() -> bool:
    """An exported program decides about gradients when it runs, not when it is traced."""
    return torch.compiler.is_exporting() and is_tracing()


def is_dual() -> bool:
    """Whether forward-mode AD is on. Unlike the other transforms, it shows in no dispatch key."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """`torch.func`, forward-mode AD and the tracers of real tensors need torch's own ops."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or (_has_proxy_mode() and fake_mode() is None)
    )


def _has_proxy_mode() -> bool:
    if torch._C._len_torch_dispatch_stack() and torch._C._get_dispatch_mode(_PROXY) is not None:
        return True
    # The pre-dispatch stack is slow to ask, and its tracer always comes with a function mode.
    return torch._C._is_torch_function_mode_enabled() and torch._ops._get_dispatch_mode_pre_dispatch(_PROXY) is not None


def may_be_recomputed() -> bool:
    """A checkpoint runs a call twice, and takes the tensors saved by one run for the other's. The pick may change."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_inside_compiler() -> bool:
    """A compiler runs an op on real tensors when it folds constants."""
    return TracingContext.try_get() is not None


def never_traced(function: Function) -> Function:
    """Dynamo runs a frame eagerly once it has raised, and would then trace what it calls.

    Unlike `torch.compiler.disable`, this neither imports the compiler nor costs anything in a call.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    return torch._C._AutoDispatchBelowAutograd()


@contextlib.contextmanager
def constants_allowed() -> Iterator[None]:
    """While tracing, lets a tactic read a real tensor that isn't an argument, such as a global table."""
    mode = fake_mode()
    if mode is None:
        yield
        return
    before, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        yield
    finally:
        mode.allow_non_fake_inputs = before


def without_guards() -> contextlib.AbstractContextManager[Any]:
    """What is decided from sizes in here doesn't tie the compiled code to them."""
    shapes = getattr(fake_mode(), "shape_env", None)
    return contextlib.nullcontext() if shapes is None else shapes.suppress_guards()


def is_capturable() -> bool:
    """Whether Inductor may put the ops that are being traced into a CUDA graph."""
    return _capturable.get()


@contextlib.contextmanager
def in_cuda_graphs(allowed: bool) -> Iterator[None]:
    token = _capturable.set(allowed)
    try:
        yield
    finally:
        _capturable.reset(token)


def autocast_state() -> Autocast:
    if not torch._C._is_any_autocast_enabled():
        return ()
    enabled = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
    return tuple((device, str(torch.get_autocast_dtype(device)).removeprefix("torch.")) for device in enabled)


@contextlib.contextmanager
def autocast_as(state: Autocast) -> Iterator[None]:
    """Compiled graphs and backward passes run outside the caller's autocast region."""
    wanted, present = dict(state), dict(autocast_state())
    with contextlib.ExitStack() as stack:
        for device in _AUTOCAST_DEVICES:
            if (name := wanted.get(device)) != present.get(device):
                dtype = None if name is None else getattr(torch, name)
                stack.enter_context(torch.autocast(device, dtype, enabled=name is not None, cache_enabled=False))
        yield


def can_repeat_draws() -> bool:
    """Inductor's C++ wrapper can't compile the steps that save and restore the random state."""
    from torch._inductor import config

    return not config.cpp_wrapper


@contextlib.contextmanager
def never_recomputed() -> Iterator[None]:
    """A compiled checkpoint keeps the results of what is traced in here."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.utils.checkpoint import CheckpointPolicy

    nodes: Any = () if (mode := get_proxy_mode()) is None else mode.tracer.graph.nodes
    before = len(nodes)
    yield
    for node in itertools.islice(reversed(nodes), len(nodes) - before):
        if "recompute" in node.meta:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
