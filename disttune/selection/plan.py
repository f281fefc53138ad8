"""What a set of ranks has agreed to tune."""

from collections.abc import Mapping
from typing import NamedTuple

from disttune.comm import Channel
from disttune.serving.call import Candidate
from disttune.spec.space import Bucket


class Plan(NamedTuple):
    channel: Channel | None  # None for a rank that works alone
    buckets: list[Bucket]
    budget_s: float
    compiled_on: Mapping[Candidate, int] = {}  # the rank that has already made its slow first launch
