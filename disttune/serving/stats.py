"""What a tuner has done, for each op."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from disttune.cache import Shapes
from disttune.serving.call import LookupKey

_MAX_MISS_SHAPES = 256


@dataclass(slots=True)  # compiled code counts hits in place
class OpStats:
    hits: int = 0
    misses: int = 0
    miss_shapes: Counter[Shapes] = field(default_factory=Counter)  # the first 256 that differ
    failures: int = 0  # candidates that raised or were rejected, on any rank of the group
    samples: int = 0  # timed on this rank
    tuning_s: float = 0.0
    tuned: int = 0  # buckets
    untuned: int = 0  # buckets left with the fallback, by a failure or the budget
    unverified: int = 0  # buckets whose pick couldn't be checked
    not_isolated: int = 0  # buckets that ran without the timeout that was asked for
    tuned_alone: int = 0  # PARALLEL misses that the group didn't share

    def count_miss(self, shapes: Shapes) -> None:
        self.misses += 1
        if shapes in self.miss_shapes or len(self.miss_shapes) < _MAX_MISS_SHAPES:
            self.miss_shapes[shapes] += 1


@dataclass(slots=True)
class MissCount:
    op: str
    lookup_keys: tuple[LookupKey, ...]  # empty for the misses that found no room
    miss: str
    smallest: Shapes
    largest: Shapes
    count: int = 0


class Statistics(Mapping[str, OpStats]):
    """By the op's name."""

    def __init__(self) -> None:
        self.by_op: defaultdict[str, OpStats] = defaultdict(OpStats)

    def of(self, op: str) -> OpStats:
        return self.by_op[op]

    def __getitem__(self, op: str) -> OpStats:
        if op not in self.by_op:
            raise KeyError(op)
        return self.by_op[op]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self.by_op))

    def __len__(self) -> int:
        return len(self.by_op)

    def __repr__(self) -> str:
        return f"Statistics({dict(self.by_op)!r})"

    def __str__(self) -> str:
        lines = []
        for op, stats in sorted(self.items()):
            counts = (
                "hits",
                "misses",
                "tuned",
                "untuned",
                "unverified",
                "not_isolated",
                "tuned_alone",
                "failures",
                "samples",
            )
            listed = ", ".join(f"{getattr(stats, name)} {name.replace('_', ' ')}" for name in counts)
            lines.append(f"{op}: {listed}, {stats.tuning_s:.3f} s tuning")
            lines.extend(f"  missed {shapes} {count} time(s)" for shapes, count in list(stats.miss_shapes.items()))
        return "\n".join(lines) or "no calls so far"
