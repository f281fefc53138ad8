"""The misses of a run, counted by bucket and cause, in bounded memory."""

from collections.abc import Callable

from disttune.serving.call import LookupKey
from disttune.serving.lookup import Lookup
from disttune.serving.miss_writer import MissWriter
from disttune.serving.stats import MissCount

MAX_COUNTS = 2048
MAX_COUNTS_OF_OP = 256  # so that one op with endless shapes can't crowd out the others


class MissLog:
    def __init__(self, *, warns: bool, writer: MissWriter | None = None) -> None:
        self.writer = writer
        self.warns = warns  # whether an op's first miss is also said at once
        self._counts: dict[str, dict[tuple[tuple[LookupKey, ...], str], MissCount]] = {}
        self._size = 0
        self.on_count: Callable[[MissCount], None] | None = None

    def count(self, op: str, lookup: Lookup) -> None:
        if (counted := lookup.miss_count) is not None:  # a repeated call has the same lookup
            counted.count += 1
        else:
            counted = lookup.miss_count = self._count_for(op, lookup)
            counted.count += 1
            if self.writer is not None:
                self.writer.note(counted, lookup)
        if self.on_count is not None:
            self.on_count(counted)

    def counts(self) -> list[MissCount]:
        return [count for of_op in list(self._counts.values()) for count in list(of_op.values())]

    def _count_for(self, op: str, lookup: Lookup) -> MissCount:
        of_op, kind = self._counts.setdefault(op, {}), (lookup.lookup_keys, lookup.miss or "")
        if kind not in of_op and of_op and (len(of_op) >= MAX_COUNTS_OF_OP or self._size >= MAX_COUNTS):
            kind = (), "too many different misses to tell apart"
        self._size += kind not in of_op
        miss_count = of_op.setdefault(kind, MissCount(op, *kind, lookup.shapes, lookup.shapes))
        miss_count.smallest, miss_count.largest = (
            min(miss_count.smallest, lookup.shapes),
            max(miss_count.largest, lookup.shapes),
        )
        return miss_count
