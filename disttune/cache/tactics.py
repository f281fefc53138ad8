"""Tactics as JSON data. None, bools, ints, strings and lists stand for themselves; an object is a tagged form."""

import dataclasses
import enum
import functools
import inspect
import json
import re
import sys
from typing import Any

from disttune.cache.classes import find_class, remember
from disttune.cache.limits import MAX_TACTIC_NESTING

_EXACT_INT = 2**53  # tools that hold numbers as doubles round anything larger
_PLAIN = frozenset({type(None), bool, int, str})
_to_text = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode
_MODULE = re.compile(r'("(?:dataclass|namedtuple|enum|flag)":")[^":]*:')


def encode_tactic(tactic: Any) -> Any:
    """`tactic` as strict JSON data. Raises TypeError for one that couldn't come back equal and with its types."""
    return _encode(tactic, 0)


def _encode(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind is int and abs(value) > _EXACT_INT:
        return {"int": hex(value)}
    if kind in _PLAIN:
        return value
    if kind is float:
        return {"float": repr(value)}  # as text, since JSON has no inf or nan, and some tools rewrite 1.0 as 1
    if depth >= MAX_TACTIC_NESTING:
        raise TypeError(f"a tactic can't contain itself, or nest deeper than {MAX_TACTIC_NESTING} levels")
    depth += 1
    if kind is list:
        return [_encode(item, depth) for item in value]
    if kind is tuple:
        return {"tuple": [_encode(item, depth) for item in value]}
    if kind is dict:
        pairs = [[_encode(key, depth), _encode(item, depth)] for key, item in value.items()]
        return {"dict": dict(pairs) if all(type(key) is str for key, _ in pairs) else pairs}
    if isinstance(value, enum.Enum):
        return _encode_member(value)
    if _is_namedtuple(kind):
        fields = {name: _encode(item, depth) for name, item in zip(kind._fields, value, strict=True)}
        return {"namedtuple": remember(kind), "fields": fields}
    if _is_frozen_dataclass(kind):
        return _encode_dataclass(value, depth)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.generic) and value.dtype.kind in "biufU":
        return _encode(float(value) if value.dtype.kind == "f" else value.item(), depth)
    name = kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"
    raise TypeError(
        f"a tactic can't hold a {name}: use None, bool, int, float, str, tuple, list, dict, enum, "
        "namedtuple or frozen dataclass"
    )


def _encode_member(member: enum.Enum) -> dict[str, Any]:
    cls = type(member)
    if member._name_ in cls.__members__:
        return {"enum": remember(cls), "member": member._name_}
    if not isinstance(member, enum.Flag):
        raise TypeError(f"a tactic can't hold a {cls.__qualname__} that is not one of the enum's named members")
    names, bits = [], member._value_
    for name, flag in cls.__members__.items():
        if flag._value_ > 0 and flag._value_ & bits == flag._value_:
            names.append(name)
            bits &= ~flag._value_
    return {"flag": remember(cls), "members": names, "unnamed_bits": bits}


def _encode_dataclass(value: Any, depth: int) -> dict[str, Any]:
    cls = type(value)
    declared = dataclasses.fields(cls)
    fields = {field.name: _encode(getattr(value, field.name), depth) for field in declared if field.compare}
    # Decoding runs no __post_init__, so what that derived is stored too, apart from what equality looks at.
    extras = {field.name: getattr(value, field.name) for field in declared if not field.compare}
    for name, item in getattr(value, "__dict__", {}).items():
        if name not in fields and not isinstance(inspect.getattr_static(cls, name, None), functools.cached_property):
            extras[name] = item
    encoded = {"dataclass": remember(cls), "fields": fields}
    if extras:
        encoded["extras"] = {name: _encode(item, depth) for name, item in extras.items()}
    return encoded


def _is_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and type(getattr(cls, "_fields", None)) is tuple


def _is_frozen_dataclass(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen  # type: ignore[attr-defined]


def is_encoded_tactic(data: Any, depth: int = 0) -> bool:
    """Whether JSON `data` has a form that `encode_tactic` gives, so that the functions below can take it."""
    if type(data) in _PLAIN:
        return True
    if depth > MAX_TACTIC_NESTING:
        return False
    children: Any
    if type(data) is list:
        children = data
    elif type(data) is not dict:
        return False
    elif len(data) == 1:
        ((tag, body),) = data.items()
        if tag == "dict" and type(body) is dict:
            children = body.values()
        elif tag == "tuple" and type(body) is list:
            children = body
        elif tag == "dict" and type(body) is list and all(type(pair) is list and len(pair) == 2 for pair in body):
            children = [item for pair in body for item in pair]
        else:
            return type(body) is str and _is_number(tag, body)
    else:
        match data:
            case {"enum": str(), "member": str(), **rest}:
                return not rest
            case {"flag": str(), "members": list(names), "unnamed_bits": int(), **rest}:
                return not rest and all(type(name) is str for name in names)
            case {"dataclass": str(), "fields": dict(fields), "extras": dict(extras)} if len(data) == 3:
                children = [*fields.values(), *extras.values()]
            case {"dataclass": str(), "fields": dict(fields)} if len(data) == 2:
                children = fields.values()
            case {"namedtuple": str(), "fields": dict(fields)} if len(data) == 2:
                children = fields.values()
            case _:
                return False
    return _PLAIN.issuperset(map(type, children)) or all(is_encoded_tactic(child, depth + 1) for child in children)


def _is_number(tag: str, text: str) -> bool:
    try:
        float(text) if tag == "float" else int(text, 16)
    except ValueError:
        return False
    return tag in ("float", "int")


def tactic_text(encoded: Any) -> str:
    """Canonical text, which is the same for equal tactics of equal types, in every process."""
    return _to_text(_canonical(encoded))


def without_modules(text: str) -> str:
    """A `tactic_text` that is the same whether the file that defines its classes was run or imported."""
    return _MODULE.sub(r"\1", text)


def _canonical(encoded: Any) -> Any:
    if type(encoded) in _PLAIN:
        return encoded
    match encoded:
        case list():
            return [_canonical(item) for item in encoded]
        case {"tuple": items}:
            return {"tuple": _canonical(items)}
        case {"dict": dict(items)}:
            return {"dict": {key: _canonical(item) for key, item in items.items()}}
        case {"dict": pairs}:
            return {"dict": sorted(_canonical(pairs), key=_to_text)}
        case {"float": text}:
            return {"float": repr(float(text) + 0.0)}  # the sum turns -0.0 into its equal, 0.0
        case {"fields": fields}:
            tag = "dataclass" if "dataclass" in encoded else "namedtuple"
            return {tag: encoded[tag], "fields": {name: _canonical(item) for name, item in fields.items()}}
    return encoded


def decode_tactic(encoded: Any) -> Any:
    """The tactic that was encoded. Raises LookupError if a class that it names is unknown here, or has changed."""
    try:
        return _decode(encoded)
    except (AttributeError, TypeError, ValueError) as error:  # such as a key whose class is no longer hashable
        raise LookupError(f"the stored tactic can't be rebuilt: {error}") from error


def _decode(encoded: Any) -> Any:
    if type(encoded) in _PLAIN:
        return encoded
    match encoded:
        case list():
            return [_decode(item) for item in encoded]
        case {"tuple": items}:
            return tuple(_decode(item) for item in items)
        case {"dict": items}:
            return {_decode(key): _decode(item) for key, item in _pairs(items)}
        case {"float": text}:
            return float(text)
        case {"int": text}:
            return int(text, 16)
        case {"enum": name, "member": member}:
            return _find_enum(name, enum.Enum, [member]).__members__[member]
        case {"flag": name, "members": members, "unnamed_bits": bits}:
            return _decode_flag(name, members, bits)
        case {"namedtuple": name, "fields": fields}:
            return _decode_namedtuple(name, fields)
        case {"dataclass": name, "fields": fields}:
            return _decode_dataclass(name, fields, encoded.get("extras", {}))
    raise ValueError("it has an unknown form")


def _pairs(items: Any) -> Any:
    return items.items() if type(items) is dict else items


def _find_enum(name: str, base: type, members: list[str]) -> Any:
    def fits(cls: Any) -> bool:
        return all(member in cls.__members__ for member in members)

    return find_class(name, base, fits)


def _decode_flag(name: str, members: list[str], bits: int) -> Any:
    cls = _find_enum(name, enum.Flag, members)
    for member in members:
        bits |= cls.__members__[member]._value_
    if bits in cls._value2member_map_:
        return cls._value2member_map_[bits]
    # Flag's own way to make a combination; cls(bits) would run a _missing_ that the class overrides.
    return vars(enum.Flag)["_missing_"].__func__(cls, bits)


def _decode_namedtuple(name: str, fields: dict[str, Any]) -> Any:
    def fits(cls: Any) -> bool:
        return _is_namedtuple(cls) and fields.keys() == set(cls._fields)

    cls: Any = find_class(name, tuple, fits)
    return tuple.__new__(cls, [_decode(fields[field]) for field in cls._fields])


def _decode_dataclass(name: str, fields: dict[str, Any], extras: dict[str, Any]) -> Any:
    def fits(cls: Any) -> bool:
        if not _is_frozen_dataclass(cls):
            return False
        compared = {field.name for field in dataclasses.fields(cls) if field.compare}
        uncompared = {field.name for field in dataclasses.fields(cls) if not field.compare}
        # A stored attribute must neither hide a method nor reach a setter.
        derived = [inspect.getattr_static(cls, extra, None) for extra in extras.keys() - uncompared]
        harmless = not any(hasattr(type(attribute), "__get__") for attribute in derived)
        return fields.keys() == compared and uncompared <= extras.keys() and harmless

    value: Any = object.__new__(find_class(name, object, fits))
    stored = extras | fields
    # In the order that the class gives them, since `vars` shows it and the file's may have been changed.
    declared = [field.name for field in dataclasses.fields(value)]
    for field in *declared, *sorted(stored.keys() - declared):
        object.__setattr__(value, field, _decode(stored[field]))
    return value


def describe_tactic(encoded: Any) -> str:
    """Text for people, much like the tactic's repr. It needs none of the tactic's classes."""
    match encoded:
        case list():
            return f"[{', '.join(map(describe_tactic, encoded))}]"
        case {"tuple": items}:
            return f"({', '.join(map(describe_tactic, items))}{',' if len(items) == 1 else ''})"
        case {"dict": items}:
            return "{" + ", ".join(f"{describe_tactic(k)}: {describe_tactic(v)}" for k, v in _pairs(items)) + "}"
        case {"float": text} | {"int": text}:
            return str(text)
        case {"enum": name, "member": member}:
            return f"{short_name(name)}.{member}"
        case {"flag": name, "members": members, "unnamed_bits": bits}:
            parts = [*members, str(bits)] if bits else members
            return f"{short_name(name)}.{'|'.join(parts)}" if members else f"{short_name(name)}({bits})"
        case {"dataclass": name, "fields": fields} | {"namedtuple": name, "fields": fields}:
            arguments = ", ".join(f"{field}={describe_tactic(value)}" for field, value in fields.items())
            return f"{short_name(name)}({arguments})"
    return repr(encoded)


def short_name(class_name: str) -> str:
    return class_name.rpartition(":")[2].rpartition(".")[2]
