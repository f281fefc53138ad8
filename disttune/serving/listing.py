"""What a call's runners offer: candidates one by one, and spaces that are too large for that."""

import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from disttune.cache import decode_tactic, encode_tactic, tactic_text
from disttune.cache.tactics import without_modules
from disttune.search import Space
from disttune.search.guided import PATIENCE
from disttune.search.space import listed, probe
from disttune.serving.call import Candidate
from disttune.spec.identity import digest

_points: "weakref.WeakKeyDictionary[Space, list[dict[str, Any]] | None]" = weakref.WeakKeyDictionary()
_texts: "weakref.WeakKeyDictionary[Space, str]" = weakref.WeakKeyDictionary()


class Listing:
    def __init__(self) -> None:
        self.tactics: dict[Candidate, Any] = {}  # as they were listed. Of a large space, only the default
        self.spaces: list[tuple[str, Space]] = []  # the large ones, each with its runner
        self._fallbacks: set[Candidate] = set()  # points that are listed as the fallback

    def add(self, runner: str, tactics: Iterable[Any] | Space, *, fallback_is_default: bool = False) -> None:
        """What `get_valid_tactics` has returned. Raises TypeError for what can't be stored."""
        refuse_dict(tactics, "get_valid_tactics must return")
        for item in [tactics] if isinstance(tactics, Space) else tactics:
            if not isinstance(item, Space):
                self.tactics[Candidate.of(runner, item)] = item
                continue
            if (points := _points_of(item)) is None:
                self.spaces.append((runner, item))
            if fallback_is_default:
                self._fallbacks.add(Candidate.of(runner, item.default))
            for point in (points or [item.default])[fallback_is_default:]:
                self.tactics[Candidate.of(runner, point)] = dict(point)

    def __contains__(self, candidate: Candidate) -> bool:
        if candidate in self.tactics:
            return True
        spaces = [space for runner, space in self.spaces if runner == candidate.runner]
        if not spaces or candidate in self._fallbacks:
            return False
        try:
            point = decode_tactic(candidate.tactic)
        except LookupError:
            return False
        return any(point in space for space in spaces)

    @functools.cached_property
    def digest(self) -> str:
        """A small space has that of the list of its points."""
        lines = {line_of(candidate) for candidate in self.tactics}
        return digest("\n".join(sorted(lines | {f"{runner} {text_of(space)}" for runner, space in self.spaces})))


def line_of(candidate: Candidate) -> str:
    """The same in every process."""
    return f"{candidate.runner} {without_modules(candidate.text)}"


def text_of(space: Space) -> str:
    """`where` is known by its answers, as its code doesn't show what it reads."""
    if space not in _texts:
        _texts[space] = without_modules(tactic_text(encode_tactic([space.parameters, probe(space)])))
    return _texts[space]


def refuse_dict(tactics: Any, rule: str) -> None:
    """Its keys would pass for tactics."""
    if isinstance(tactics, Mapping):
        raise TypeError(
            f"{rule} a list or a disttune.Space, not a dict. For all combinations of its values, write "
            "disttune.Space(the dict), and for its keys, list(the dict)"
        )


def _points_of(space: Space) -> list[dict[str, Any]] | None:
    if space not in _points:
        _points[space] = listed(space, PATIENCE)
    return _points[space]
