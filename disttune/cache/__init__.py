"""The cache: entries, the encoding of tactics, and the file that holds them."""

from disttune.cache.entry import Entry, Environment, Key, Shapes, StorageKey, merge_into
from disttune.cache.errors import CacheError
from disttune.cache.evidence import Evidence, Trial
from disttune.cache.pins import Pin, Pins
from disttune.cache.store import Stored, check_writable, read_cache, read_stored, revise, save_entries
from disttune.cache.tactics import decode_tactic, describe_tactic, encode_tactic, tactic_text
from disttune.cache.writer import CacheWriter

__all__ = [
    "CacheError",
    "CacheWriter",
    "Entry",
    "Environment",
    "Evidence",
    "Key",
    "Pin",
    "Pins",
    "Shapes",
    "StorageKey",
    "Stored",
    "Trial",
    "check_writable",
    "decode_tactic",
    "describe_tactic",
    "encode_tactic",
    "merge_into",
    "read_cache",
    "read_stored",
    "revise",
    "save_entries",
    "tactic_text",
]
