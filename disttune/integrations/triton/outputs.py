"""Which arguments a kernel only stores to. Any other integer tensor may be a lock or an index."""

import ast
import functools
from collections.abc import Iterator

_NEVER_LOAD = {"tl.store", "tl.make_block_ptr", "tl.advance"}


@functools.cache
def only_stored(source: str) -> frozenset[str]:
    """The parameters from which nothing that is passed to another function is computed."""
    definition = ast.parse(source).body[0]
    assert isinstance(definition, ast.FunctionDef)
    read: set[str] = set()
    flows: list[tuple[set[str], set[str]]] = []
    for node in ast.walk(definition):
        match node:
            case ast.Call(func=function) if ast.unparse(function) not in _NEVER_LOAD:
                read.update(_names(node))
            case ast.Assign() | ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                flows.append(({name for target in targets for name in _names(target)}, set(_names(node.value))))
            case ast.For(iter=items) | ast.comprehension(iter=items):
                read.update(_names(items))
    while more := {name for targets, sources in flows if targets & read for name in sources} - read:
        read |= more
    return frozenset(parameter.arg for parameter in definition.args.args) - read


def _names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.Attribute) and node.attr in ("dtype", "type")):
        for child in ast.iter_child_nodes(node):
            yield from _names(child)
