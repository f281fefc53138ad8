"""Arguments and results as trees of lists, tuples and dicts."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The subclasses of list and dict that torch.fx passes come back as plain ones."""
    if isinstance(tree, list):
        return [map_leaves(function, item) for item in tree]
    if isinstance(tree, tuple):
        items = [map_leaves(function, item) for item in tree]
        if hasattr(tree, "_make"):
            return tree._make(items)
        return type(tree)(items) if hasattr(tree, "n_fields") else tuple(items)  # such as torch.max's result
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    return function(tree)


def tensors_of(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if not isinstance(tree, list | tuple | dict):
        return []
    return [tensor for item in (tree.values() if isinstance(tree, dict) else tree) for tensor in tensors_of(item)]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def with_tensors(tree: Any, tensors: Iterable[Any]) -> Any:
    """`tree` with other tensors, in the order of `tensors_of`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)
