"""Bounds on a cache file, far above real use, so that a wrong file is refused before it costs time or memory."""

import re
from pathlib import Path

from disttune.cache.errors import CacheError

MAX_BYTES = 512 << 20
MAX_ENTRIES = 500_000
MAX_NESTING = 200
MAX_TACTIC_NESTING = 60  # a level of a tactic takes up to three of JSON

_TO_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"\n'))
# A string ends with its line, so that one lost quote doesn't turn the rest of a damaged file inside out.
_STRING = re.compile(rb'"[^"\n]*"?')


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise CacheError(f"{path}: too large: {size:,} bytes, and the limit is {MAX_BYTES:,}")


def check_count(path: Path, count: int) -> None:
    if count > MAX_ENTRIES:
        raise CacheError(f"{path}: too many entries: {count:,}, and the limit is {MAX_ENTRIES:,}")


def check_text(path: Path, utf8: bytes) -> None:
    """Apply every limit to JSON text without parsing it: deep nesting could overflow the parser's stack."""
    check_size(path, len(utf8))
    check_count(path, utf8.count(b'"tuned_at_us"'))
    if _nests_too_deep(utf8):
        raise CacheError(f"{path}: nested too deeply: the limit is {MAX_NESTING} levels")


def _nests_too_deep(utf8: bytes) -> bool:
    if b"\\" in utf8:
        utf8 = utf8.replace(b"\\\\", b"").replace(b'\\"', b"")
    skeleton = utf8.translate(_TO_SQUARE, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = _STRING.sub(b"", skeleton).replace(b"\n", b"")
    too_many_open = b"[" * (MAX_NESTING + 1)
    for _ in range(MAX_NESTING + 1):
        if too_many_open in brackets:
            return True
        if b"[]" not in brackets:
            return False
        brackets = brackets.replace(b"[]", b"")  # peels the innermost level
    return True
