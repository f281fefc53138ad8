"""Why a binary is in a folder. It is removed only when every reason for it is known to have ended."""

import hashlib
import json
import os
import tokenize
from collections.abc import Mapping
from typing import NamedTuple

from disttune.triton_internals.cache_manager import Definition


class Pick(NamedTuple):
    """An entry of a cache."""

    entry: str  # what it is for; equal for the entry that replaces it
    tactic: str
    tuned_at_us: int


class Source(NamedTuple):
    """The lines that defined a kernel. Triton's key covers both their text and their position."""

    path: str
    line: int
    length: int
    digest: str

    @classmethod
    def of(cls, definition: Definition) -> "Source | None":
        """None if the file doesn't have them even now, as when a library generates its kernels' text."""
        path, line, text = definition
        source = cls(os.path.abspath(path), line, text.count("\n"), digest(text))
        return None if source.is_edited() else source

    def is_edited(self) -> bool:
        """A file that is missing may exist on another machine."""
        try:
            if not os.path.isfile(self.path):
                return False
            with tokenize.open(self.path) as file:
                lines = [line.removesuffix("\n") + "\n" for line in file]
        except (OSError, SyntaxError, ValueError):
            return False
        return digest("".join(lines[self.line - 1 :][: self.length])) != self.digest


class Claim(NamedTuple):
    """Without a pick, the program itself launched the kernel, or a pin did."""

    stack: str = ""  # a digest
    source: Source | None = None
    cache: str | None = None  # the path of the file that has the pick
    pick: Pick | None = None

    @property
    def name(self) -> str:
        """The same when a later search confirms the pick."""
        return digest(repr((self.stack, self.source, self.cache, self.pick and self.pick[:2])))

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Claim":
        stack, source, cache, pick = json.loads(data)
        return cls(stack, source and Source(*source), cache, pick and Pick(*pick))

    def has_ended(self, cache: str | None, picks: Mapping[str, Pick], *, is_our_stack: bool) -> bool:
        """`picks` are those in the file `cache` now. On another stack, the same path may hold other source code."""
        if self.pick is not None and self.cache == cache:
            now = picks.get(self.pick.entry, self.pick)
            if now.tactic != self.pick.tactic and now.tuned_at_us > self.pick.tuned_at_us:
                return True
        return self.source is not None and is_our_stack and self.source.is_edited()


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]
