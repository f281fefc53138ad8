"""One entry or pin as a JSON object, and back."""

import json
import math
import reprlib
from collections.abc import Callable
from typing import Any, TypeVar

from disttune.cache.entry import Entry, Environment, Key
from disttune.cache.evidence import Evidence
from disttune.cache.key_order import key_orders, restore_key_order
from disttune.cache.pins import Pin
from disttune.cache.tactics import is_encoded_tactic

Record = TypeVar("Record", Entry, Pin)
_Fields = dict[str, tuple[Callable[[Any], bool], str]]

# Other tools write NaN and Infinity, which aren't JSON. They read as null, which is how we write them.
decoder = json.JSONDecoder(parse_constant=lambda _: None)


def _list_of(kind: type) -> Callable[[Any], bool]:
    only = frozenset({kind}).issuperset
    return lambda value: type(value) is list and only(map(type, value))


def _at_least(least: int, *, or_null: bool = False) -> Callable[[Any], bool]:
    return lambda value: least <= value < 2**63 if type(value) is int else or_null and value is None


_is_strings, _is_ints = _list_of(str), _list_of(int)
_STRING = (str.__instancecheck__, "a string")
_FIELDS: _Fields = {
    "op": _STRING,
    "shapes": (lambda value: type(value) is list and all(map(_is_ints, value)), "a list of lists of integers"),
    "inputs": _STRING,
    "options": _STRING,
    "device": _STRING,
    "libraries": _STRING,
    "rank": (_at_least(0, or_null=True), "null or a rank"),
    "group_size": (_at_least(1, or_null=True), "null or a positive integer"),
    "runner": _STRING,
    "tactic": (is_encoded_tactic, "an encoded tactic"),
    "runners": (_is_strings, "a list of strings"),
    "runner_versions": (_is_strings, "a list of strings"),
    "candidates": (lambda value: type(value) is dict and _is_strings([*value.values()]), "an object of strings"),
    "strategy": _STRING,
    "complete": (lambda value: type(value) is bool, "true or false"),
    "round_up_to": (_is_ints, "a list of integers"),
    "tuned_at_us": (_at_least(0), "a time in microseconds"),
    "tuning_id": _STRING,
    "parts": (_at_least(1), "a positive integer"),
    "evidence": (lambda value: type(value) is dict, "an object"),
}
_STRING_OR_NULL = (lambda value: value is None or type(value) is str, "null or a string")
_BUCKET_FIELDS: _Fields = {name: _FIELDS[name] for name in ("shapes", "inputs", "options")}
_PIN_FIELDS: _Fields = {
    "op": _STRING,
    "bucket": (lambda value: value is None or type(value) is dict, "null or an object"),
    "device": _STRING_OR_NULL,
    "runner": _STRING_OR_NULL,
    "tactic": _FIELDS["tactic"],
    "round_up_to": _FIELDS["round_up_to"],
    "pinned_at_us": _FIELDS["tuned_at_us"],
    "active": _FIELDS["complete"],
}


def parse_entry(record: Any) -> Entry:
    """The entry in parsed JSON. Raises ValueError, naming the field, if it isn't a sound one."""
    return _parse(record, _parse_object)


def parse_pin(record: Any) -> Pin:
    return _parse(record, _parse_pin)


def _parse(record: Any, parse: Callable[[dict[str, Any]], Record]) -> Record:
    if type(record) is not dict:
        raise ValueError(f"{reprlib.repr(record)} is not an object")
    if "key_order" in record:
        restore_key_order(record)
    try:
        return parse(record)
    except ValueError:
        # Some tools rewrite 16 as 16.0. Outside the evidence, a bare number is always an integer.
        return parse({name: item if name == "evidence" else _whole(item) for name, item in record.items()})


def _whole(value: Any) -> Any:
    if type(value) is dict:
        return {key: _whole(item) for key, item in value.items()}
    if type(value) is list:
        return [_whole(item) for item in value]
    return int(value) if type(value) is float and value.is_integer() else value


def _check(record: dict[str, Any], fields: _Fields) -> None:
    for name, (is_sound, expected) in fields.items():
        if name not in record:
            raise ValueError(f'"{name}" is missing')
        if not is_sound(record[name]):
            raise ValueError(f'"{name}" is {reprlib.repr(record[name])}, not {expected}')


def _parse_pin(record: dict[str, Any]) -> Pin:
    _check(record, _PIN_FIELDS)
    if (bucket := record["bucket"]) is not None:
        _check(bucket, _BUCKET_FIELDS)
        bucket = tuple(map(tuple, bucket["shapes"])), bucket["inputs"], bucket["options"]
    return Pin._make(record[name] for name in Pin._fields)._replace(
        bucket=bucket, round_up_to=tuple(record["round_up_to"])
    )


def _parse_object(record: dict[str, Any]) -> Entry:
    _check(record, _FIELDS)
    runners = tuple(record["runners"])
    if record["runner"] not in runners:
        raise ValueError('"runner" is not one of "runners"')
    if len(record["runner_versions"]) != len(runners):
        raise ValueError('"runner_versions" and "runners" differ in length')
    return Entry(
        Key(record["op"], runners, tuple(map(tuple, record["shapes"])), record["inputs"], record["options"]),
        Environment(record["device"], record["libraries"]),
        record["rank"],
        record["group_size"],
        record["runner"],
        record["tactic"],
        tuple(record["runner_versions"]),
        record["candidates"],
        record["strategy"],
        record["complete"],
        tuple(record["round_up_to"]),
        record["tuned_at_us"],
        record["tuning_id"],
        record["parts"],
        Evidence(record["evidence"]),
    )


def entry_lines(entry: Entry) -> list[str]:
    """The members of the entry's JSON object, grouped into lines: what, where, the pick, its terms, the evidence."""
    key = entry.key
    groups: tuple[dict[str, Any], ...] = (
        {"op": key.op, "shapes": key.shapes, "inputs": key.inputs, "options": key.options},
        {**entry.environment._asdict(), "rank": entry.rank, "group_size": entry.group_size},
        {"runner": entry.runner, "tactic": entry.tactic},
        {"runners": key.runners, "runner_versions": entry.runner_versions, "candidates": entry.candidates},
        {
            "strategy": entry.strategy,
            "complete": entry.complete,
            "round_up_to": entry.round_up_to,
            "tuned_at_us": entry.tuned_at_us,
            "tuning_id": entry.tuning_id,
            "parts": entry.parts,
        },
        {"evidence": entry.evidence.data},
    )
    lines = [dump(group)[1:-1] for group in groups]
    if '"dict"' in lines[2] or '"dict"' in lines[-1]:  # most have none, and a search of the evidence is slow
        lines[2] = dump(groups[2] | _key_order(entry.tactic, entry.evidence.data))[1:-1]
    return lines


def _key_order(tactic: Any, evidence: Any = None) -> dict[str, Any]:
    return {"key_order": orders} if (orders := key_orders(tactic, evidence)) else {}


def pin_line(pin: Pin) -> str:
    """The members of the pin's JSON object."""
    bucket = pin.bucket and dict(zip(_BUCKET_FIELDS, pin.bucket, strict=True))
    return dump(pin._asdict() | {"bucket": bucket} | _key_order(pin.tactic))[1:-1]


def checked_lines(entry: Entry) -> list[str]:
    """`entry_lines` for an entry that wasn't read from a file. Raises ValueError if it wouldn't read back."""
    try:
        lines = entry_lines(entry)
        parse_entry(decoder.decode("{" + ",".join(lines) + "}"))
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"the entry for {entry.key.op!r} can't be stored: {error}") from error
    return lines


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__qualname__} is not JSON data")
    return _finite(value.tolist())


# ASCII only, so that no editor's choice of code page can change a name.
_encode = json.JSONEncoder(allow_nan=False, check_circular=False, default=_from_numpy).encode


def dump(data: dict[str, Any]) -> str:
    try:
        return _encode(data)
    except ValueError:  # a margin may be infinite
        return _encode(_finite(data))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
