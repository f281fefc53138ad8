"""How Dynamo reads a call that becomes one node of its graph."""

from typing import Any


def call_in_graph(reference: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Dynamo carries this import out as it reads it. At the top, it would cost every eager program seconds.
    from disttune.integrations.compiler import dynamo, picks

    # Reading `picks.state` makes Dynamo guard on it.
    capturable = not dynamo.uses_cuda_graphs() or picks.state != picks.TUNING
    return dynamo.tuned_op(reference, capturable, args, kwargs, dynamo.nonce())
