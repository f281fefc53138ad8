"""A function's name and version, which are the same however its file is run."""

import ast
import inspect
import textwrap
import types
from pathlib import Path
from typing import Any

from disttune.integrations.decorator.variables import is_library, package_of
from disttune.spec.identity import code_text, digest, stable_text
from disttune.spec.values import NO_KEY, NoKey, Reading


def name_of(function: types.FunctionType) -> str:
    """Its module is named after the file, because `__module__` is `__main__` in a script."""
    parts = [function.__qualname__.replace("<locals>.", "")]
    file = function.__globals__.get("__file__")
    if isinstance(file, str) and not file.startswith("<"):
        path = Path(file).resolve()
        if path.stem != "__init__":
            parts.append(path.stem)
        for folder in path.parents:
            if not (folder / "__init__.py").is_file():
                break
            parts.append(folder.name)
    return ".".join(reversed(parts))


def version_of(function: types.FunctionType) -> str:
    """Changes with the function's code, but not with its position, layout, comments or decorators."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, SyntaxError, ValueError):
        definition = None
    if isinstance(definition, ast.FunctionDef) and definition.name == function.__code__.co_name:
        definition.decorator_list = []
        return digest(ast.unparse(definition))
    # Bytecode is the second choice, as it differs between versions of Python.
    return digest(stable_text((code_text(function.__code__), function.__defaults__, function.__kwdefaults__)))


def closure_of(function: Any) -> str:
    """Tells apart the functions that one factory makes, or that one of the program's decorators wraps."""
    layers: list[Any] = []
    source = inspect.unwrap(function, stop=lambda wrapper: layers.append(wrapper))
    package = package_of(source.__globals__.get("__name__"))
    wrappers = [f for f in layers if inspect.isfunction(f) and not is_library(f.__globals__.get("__name__"), package)]
    reading = Reading(once=True)
    try:
        captured = [reading.captured_by(f, getattr(f, "__wrapped__", f)) for f in (*wrappers, source)]
    except NoKey:
        return NO_KEY
    return ", ".join(part for parts in captured for part in parts)
