"""What ranks tell the leader while they tune a bucket, and what it tells them. Failures travel as data."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from disttune.cache import Evidence
from disttune.log import describe_error
from disttune.search import Measurement
from disttune.serving.call import Candidate
from disttune.spec.space import Bucket


class Failure(NamedTuple):
    rank: int
    kind: str
    message: str
    lineage: tuple[tuple[str, str], ...]  # the module and name of its class and bases, which may not pickle

    @classmethod
    def of(cls, rank: int, error: BaseException) -> "Failure":
        kind, _, message = describe_error(error).partition(": ")
        return cls(rank, kind, message, tuple((base.__module__, base.__qualname__) for base in type(error).__mro__))

    def exception_class(self) -> type[BaseException]:
        """Its class, or the nearest base that this process knows."""
        known: dict[tuple[str, str], type[BaseException]] = {}
        pending = [BaseException]
        while pending:
            kind = pending.pop(0)
            known[kind.__module__, kind.__qualname__] = kind
            if "<locals>" in kind.__qualname__:  # sent to a worker, it keeps only its last name
                known[kind.__module__, kind.__name__] = kind
            pending += type.__subclasses__(kind)
        return next((known[name] for name in self.lineage if name in known), Exception)

    def __str__(self) -> str:
        return f"{self.kind} on rank {self.rank}: {self.message}"


class BucketInfo(NamedTuple):
    """A rank has built a bucket's inputs."""

    listed: list[Candidate]
    digest: str  # of `listed`
    storage_key: str  # equal for ranks whose entries would be the same one
    held: Candidate | None  # the pick of an entry that still holds
    previous: Candidate | None  # the pick of any entry, however stale or unfinished
    previous_at_us: int
    pinned: Candidate | None  # only where the bucket can use it


class FirstLaunches(NamedTuple):
    """First launches. Candidates that the budget didn't reach are missing."""

    results: dict[Candidate, Failure | None]
    graph: bool


class Look(NamedTuple):
    """What a sample or two of a candidate have shown in one bucket."""

    candidate: Candidate
    bucket: Bucket
    outcome: float | Failure  # in µs


class CheckResult(NamedTuple):
    """With no failure and no `default`, the candidate may win."""

    failure: Failure | None
    skipped_because: str | None = None
    fallback_raised: bool = False
    default: Candidate | None = None  # what runs instead, because the check couldn't be made
    may_pass: bool = False  # other data or more memory would allow the check
    coverage: int = 0  # 1 if it wrote more than the reference, and -1 if less
    has_one_list: bool = False  # the runners list the same tactics for all sizes of the bucket that were tried


Banned = Mapping[Candidate, Failure | None]


class Screening(NamedTuple):
    """A rank has raced its share of the candidates."""

    measurements: list[Measurement]  # each one's `config` is its candidate
    failures: dict[Candidate, Failure]
    complete: bool
    graph: bool


class Outcome(NamedTuple):
    """The same on every rank, which each makes its own entry from."""

    winner: Candidate
    strategy: str
    complete: bool
    candidates: dict[str, str]
    tuned_at_us: int
    tuning_id: str
    parts: int
    evidence: Evidence


def name_any_of(suspects: Iterable[object]) -> str:
    names = list(dict.fromkeys(map(str, suspects)))
    return " or ".join(names[:4]) + (f" or one of {len(names) - 4} others" if len(names) > 4 else "")
