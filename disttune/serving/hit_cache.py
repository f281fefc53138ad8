"""Lookups that a repeated call can use again, until `EntryTable.invalidate` outdates them all."""

from collections.abc import Hashable

from disttune.serving.lookup import Lookup
from disttune.serving.memo import remember

# By a signature that is equal only for calls with the same lookup. A subclass of dict would be slower to read.
HitCache = dict[Hashable, Lookup]


def find_hit(cache: HitCache, signature: Hashable, generation: object) -> Lookup | None:
    lookup = cache.get(signature)
    return lookup if lookup is not None and lookup.generation is generation else None


def keep_hit(cache: HitCache, signature: Hashable, lookup: Lookup) -> None:
    if signature is not None and lookup.is_settled:
        remember(cache, signature, lookup)
