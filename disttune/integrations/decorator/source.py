"""A function's name and version, which are the same however its file is run."""

import ast
import inspect
import textwrap
import types
from pathlib import Path
from typing import Any

from disttune.spec.identity import digest, stable_text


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
    return digest(stable_text((_code_text(function.__code__), function.__defaults__, function.__kwdefaults__)))


def _code_text(value: Any) -> str:
    if not isinstance(value, types.CodeType):
        return stable_text(value)
    return repr((value.co_code, value.co_names, value.co_varnames, list(map(_code_text, value.co_consts))))
