"""The cache: entries, the encoding of tactics, and the file that holds them."""

from disttune.cache.entry import Entry, Environment, Key, Shapes, Slot, merge_into
from disttune.cache.errors import CacheError
from disttune.cache.store import check_writable, read_cache, save_entries
from disttune.cache.tactics import decode_tactic, describe_tactic, encode_tactic, tactic_text
from disttune.cache.writer import CacheWriter

__all__ = [
    "CacheError",
    "CacheWriter",
    "Entry",
    "Environment",
    "Key",
    "Shapes",
    "Slot",
    "check_writable",
    "decode_tactic",
    "describe_tactic",
    "encode_tactic",
    "merge_into",
    "read_cache",
    "save_entries",
    "tactic_text",
]
