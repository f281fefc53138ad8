"""Lookups that a repeated call can use again."""

from collections.abc import Hashable

from disttune.serving.lookup import Lookup
from disttune.serving.memo import remember


class HitCache(dict[Hashable, Lookup]):
    """By a signature that is equal only for calls with the same lookup. `EntryTable.invalidate` outdates them all."""

    __slots__ = ()

    def find(self, signature: Hashable, generation: object) -> Lookup | None:
        lookup = self.get(signature)
        return lookup if lookup is not None and lookup.generation is generation else None

    def keep(self, signature: Hashable, lookup: Lookup) -> None:
        if signature is not None and lookup.is_settled:
            remember(self, signature, lookup)
