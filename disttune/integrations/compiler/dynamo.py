"""What Dynamo calls, and doesn't read. Importing this imports the compiler."""

from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._inductor import config as inductor_config

from disttune.integrations.compiler.modes import in_cuda_graphs, is_tracing
from disttune.integrations.compiler.op import find_op


@torch.compiler.allow_in_graph
def tuned_op(reference: str, capturable: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """AOTAutograd traces through this. It doesn't cache a graph that has it, so no edit can leave a stale backward."""
    return _call(reference, capturable, args, kwargs)


# After a graph break at the op, Dynamo would go on to compile the tuner.
@torch.compiler.disable
def _call(reference: str, capturable: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    op = find_op(reference)
    with in_cuda_graphs(capturable):
        result = op.call(tuple(args), dict(kwargs))
    if is_tracing() and _has_dict(result):
        raise TypeError(f"torch.compile can't take a dict from {op.name!r}: return a tuple or a named tuple")
    return result


def _has_dict(tree: Any) -> bool:
    return isinstance(tree, dict) or (isinstance(tree, list | tuple) and any(map(_has_dict, tree)))


@torch.compiler.assume_constant_result
def uses_cuda_graphs() -> bool:
    """Whether the `torch.compile` that is tracing has asked for them."""
    backend: Any = InstructionTranslator.current_tx().output.compiler_fn
    backend = getattr(backend, "_torchdynamo_orig_backend", backend)
    options = getattr(backend, "config", None)
    default = inductor_config.triton.cudagraphs
    return bool(options.get("triton.cudagraphs", default) if isinstance(options, dict) else default)
