"""What a runner is called in a key."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from disttune.spec.identity import PLAIN_TYPES, arguments_text, shorten
from disttune.spec.runner import TunableRunner
from disttune.spec.values import NO_KEY, NoKey, Reading

_MAX_PLAIN_IDENTITIES = 1024

# By id, because runners may be unhashable, frozen, or equal to each other.
known_identities: dict[int, str] = {}
_watchers: dict[int, weakref.ref[TunableRunner]] = {}
_plain_identities: dict[tuple[Any, ...], str] = {}  # for runners that are made anew for each call


def identity_of(runner: TunableRunner) -> str:
    address = id(runner)
    identity = known_identities.get(address)
    if identity is None:
        if TunableRunner not in type(runner).__mro__:
            raise TypeError(f"runners must be TunableRunner instances, not {runner!r}")
        identity = known_identities[address] = _read_identity(runner)
        _watchers[address] = weakref.ref(runner, functools.partial(_forget, address))
    return identity


def _forget(address: int, _: object, tables: tuple[dict[int, Any], ...] = (known_identities, _watchers)) -> None:
    for table in tables:  # a default argument, as globals are gone when the last runners die at exit
        table.pop(address, None)


def _read_identity(runner: TunableRunner) -> str:
    kind = type(runner)
    is_default = kind.unique_id is TunableRunner.unique_id
    # The attributes decide the default id, and are quicker to read than it is.
    source: Any = object.__getstate__(runner) if is_default else runner.unique_id()
    values = (*source, *source.values()) if type(source) is dict else source if type(source) is tuple else (source,)
    kinds = tuple(map(type, values))
    plain = (kind, type(source), values, kinds) if PLAIN_TYPES.issuperset(kinds) else ()
    identity = _plain_identities.get(plain)
    if identity is None:
        identity = f"{kind.__qualname__}({_id_text(runner.unique_id() if is_default else source)})"
        if len(_plain_identities) >= _MAX_PLAIN_IDENTITIES:
            _plain_identities.clear()
        if plain:
            _plain_identities[plain] = identity
    return identity


def identities_of(runners: Sequence[TunableRunner]) -> tuple[str, ...]:
    """One identity a runner, all different. Namesakes are told apart by module, then by order."""
    names = [identity_of(runner) for runner in runners]
    if len(set(names)) < len(names):
        names = [
            f"{type(runner).__module__}.{name}" if names.count(name) > 1 else name
            for runner, name in zip(runners, names, strict=True)
        ]
        names = [f"{name}#{n + 1}" if (n := names[:i].count(name)) else name for i, name in enumerate(names)]
    return tuple(names)


def _id_text(unique_id: Any) -> str:
    try:
        return shorten(arguments_text(unique_id, (), functools.partial(Reading(once=True).text, exact=True)))
    except NoKey:
        return NO_KEY
