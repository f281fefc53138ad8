"""What needs Dynamo's own modules. Importing this imports the compiler."""

import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import exc
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._inductor import config as inductor_config

from disttune.integrations.compiler import gradients
from disttune.integrations.compiler.modes import in_cuda_graphs, is_tracing
from disttune.integrations.compiler.op import find_op
from disttune.tuner import AutoTuner

_untraceable: dict[str, object] = {}  # for an op's reference, the log of the compilation that couldn't trace it


@torch.compiler.assume_constant_result
def nonce() -> str:
    """New for each graph, so that AOTAutograd's cache can't return what it traced before the op was edited.

    That cache passes over a graph that calls an unknown function, but doesn't look inside a checkpoint.
    """
    return str(vars(InstructionTranslator.current_tx().output).setdefault("disttune_nonce", uuid.uuid4()))


@torch.compiler.allow_in_graph
def tuned_op(reference: str, capturable: bool, args: tuple[Any, ...], kwargs: dict[str, Any], _nonce: str) -> Any:
    """AOTAutograd traces through this."""
    return call_eagerly(reference, capturable, args, kwargs)


# After a graph break at the op, Dynamo would go on to compile the tuner.
@torch.compiler.disable(
    reason="Dynamo can't trace this tunable function's default tactic, which a call needs for its gradients or to read "
    "a tensor's attributes. Allow graph breaks, or give it a formula with register_autograd, or use torch.no_grad()"
)
def call_eagerly(reference: str, capturable: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    return bool(InstructionTranslator.current_tx().export)


@torch.compiler.assume_constant_result
def allows_graph_breaks() -> bool:
    translator = InstructionTranslator.current_tx()
    return not (translator.one_graph or translator.error_on_graph_break)


@torch.compiler.allow_in_graph
def with_formula(reference: str, values: list[Any], result: Any, _nonce: str) -> Any:
    return gradients.add_formula(find_op(reference), values, result)


@torch.compiler.assume_constant_result
def report_default(reference: str) -> bool:
    gradients.report_default(find_op(reference))
    return True


@torch.compiler.assume_constant_result
def report_attributes(reference: str) -> bool:
    message = (
        "%r runs its default tactic in this graph, as it may read an attribute that was set on one of its tensors. "
        "Pass the attribute's value as an argument"
    )
    AutoTuner.get().state.notices.warn(("attributes", reference), message, find_op(reference).name)
    return True


@torch.compiler.assume_constant_result
def attribute_names(reference: str) -> str:
    return " ".join(find_op(reference).attribute_names())


@torch.compiler.assume_constant_result
def note_recording(reference: str) -> bool:
    find_op(reference).note_recording()
    return True


def result_if_traceable(reference: str, function: Callable[[], Any]) -> list[Any]:
    """Dynamo reads this. It gives `[function()]`, or `[]` if that would break the graph."""
    results: list[Any] = []

    def attempt() -> None:
        results.append(function())

    comptime(_try_attempt)
    return results


def _try_attempt(context: ComptimeContext) -> None:
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    reference, log = context.get_local("reference").as_python_constant(), translator.speculation_log
    if _untraceable.get(reference) is log:
        return
    attempt = context.get_local("attempt")._i_will_not_complain_if_bc_breaks_VariableTracker()
    try:
        attempt.call_function(translator, [], {})
    except (exc.Unsupported, exc.UserError):
        # Dynamo can't take back half a call, so it starts the frame again. Its log lasts across such restarts.
        _untraceable[reference] = log
        log.clear()
        raise exc.RestartAnalysis(restart_reason=f"the default tactic of {reference} can't be traced") from None
