"""A tactic as people type it, to its encoded form. The text is only parsed: nothing is evaluated or imported."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from disttune.cache import encode_tactic
from disttune.cache.tactics import is_encoded_tactic, short_name
from disttune.cli.cache_input import known_choices
from disttune.cli.terminal import UsageError

_CLASS_TAGS = ("dataclass", "namedtuple", "enum", "flag")
_OPTION = re.compile(r"(?:^|\s+)([^\W\d]\w*)=(?![^(\[{]*[)\]}])")  # outside brackets, in `BM=64 num_warps=4`


def parse_tactic(text: str, examples: Iterable[Any]) -> Any:
    """`examples` are encoded tactics of the same op. They supply the classes' modules and fields."""
    examples = list(examples)
    start, *options = _OPTION.split(text)
    if options and not start and any(isinstance(example, dict) and "dict" in example for example in examples):
        pairs = zip(options[::2], options[1::2], strict=True)
        text = "{" + ", ".join(f"{name!r}: {value.removesuffix(',')}" for name, value in pairs) + "}"
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes
            tree = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        tree = None
    reader = _Reader(examples)
    # The shell takes the quotes off a string, so any text without brackets or quotes can be one.
    is_bare = not set(text) & set("()[]{}'\",")
    try:
        if tree is None:
            raise UsageError('write it as show prints it, such as "\'fast\'", 64, "(64, 32)" or "Tile(m=64, n=32)"')
        tactic = reader.read(tree)
        if not is_encoded_tactic(tactic):
            raise RecursionError
    except (UsageError, RecursionError) as error:
        if is_bare and text and text.partition(".")[0] not in reader.classes:
            return text
        cause = error if isinstance(error, UsageError) else "it is nested too deeply"
        raise UsageError(f"can't read the tactic {text!r}: {cause}") from None
    return tactic


def _classes_in(encoded: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(encoded, list):
        for item in encoded:
            yield from _classes_in(item)
    elif isinstance(encoded, dict):
        for tag in _CLASS_TAGS:
            if tag in encoded:
                yield short_name(encoded[tag]), encoded
        for part in ("tuple", "dict", "fields"):
            items = encoded.get(part, [])
            yield from _classes_in(list(items.values()) if isinstance(items, dict) else items)


class _Reader:
    def __init__(self, examples: Iterable[Any]) -> None:
        self.classes: dict[str, dict[str, Any]] = {}
        for example in examples:
            for name, form in _classes_in(example):
                self.classes.setdefault(name, form)

    def read(self, node: ast.expr | None) -> Any:
        match node:
            case ast.Constant(value=None | bool() | int() | float() | str() as value):
                return encode_tactic(value)
            case ast.Name(id="inf" | "nan" as word):
                return encode_tactic(float(word))
            case ast.Name(id=word):
                return word
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
                return encode_tactic(-value)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Name(id="inf")):
                return encode_tactic(-float("inf"))
            case ast.List(elts=items):
                return [self.read(item) for item in items]
            case ast.Tuple(elts=items):
                return {"tuple": [self.read(item) for item in items]}
            case ast.Dict(keys=keys, values=values):
                pairs = [[self.read(key), self.read(value)] for key, value in zip(keys, values, strict=True)]
                return {"dict": dict(pairs) if all(type(key) is str for key, _ in pairs) else pairs}
            case ast.Attribute(value=ast.Name(id=name), attr=member):
                return {"enum": self._enum(name), "member": member}
            case ast.BinOp(op=ast.BitOr()):
                return self._flags(node)
            case ast.Call(func=ast.Name(id=name)):
                return self._instance(name, node)
        raise UsageError(f"{'**' if node is None else ast.unparse(node)} is not a plain value")

    def _class(self, name: str) -> dict[str, Any]:
        if name not in self.classes:
            raise UsageError(f"none of the op's tactics in the file has a class {name}{known_choices(self.classes)}")
        return self.classes[name]

    def _enum(self, name: str) -> str:
        form = self._class(name)
        if "fields" in form:
            raise UsageError(f"{name} is not an enum")
        return str(form.get("enum", form.get("flag")))

    def _flags(self, node: ast.expr) -> Any:
        members, bits = [], 0
        while isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
            match node.right:
                case ast.Name(id=member) | ast.Attribute(attr=member):
                    members.append(member)
                case ast.Constant(value=int(value)) if value < 2**53:
                    bits |= value
                case other:
                    raise UsageError(f"{ast.unparse(other)} is not a flag")
            node = node.left
        if not (isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)):
            raise UsageError("write flags as Class.A|B")
        return {"flag": self._enum(node.value.id), "members": [node.attr, *members[::-1]], "unnamed_bits": bits}

    def _instance(self, name: str, call: ast.Call) -> Any:
        form = self._class(name)
        if "fields" not in form:
            raise UsageError(f"{name} is an enum: write {name}.MEMBER")
        if "extras" in form:
            raise UsageError(f"a {name} holds more than its fields, so only one that the file names can be pinned")
        names, given = list(form["fields"]), {word.arg: word.value for word in call.keywords}
        # Not by position: a tool that sorts the file's keys would change what that means.
        if call.args or len(call.keywords) != len(names) or given.keys() != set(names):
            raise UsageError(f"a {name} needs exactly the fields {', '.join(names)}, each by its name")
        return form | {"fields": {field: self.read(given[field]) for field in names}}
