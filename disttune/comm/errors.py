"""What ranks raise when they can't act together."""

from collections import defaultdict
from collections.abc import Iterable


class DistributedError(RuntimeError):
    """Ranks disagreed on a step, missed a deadline, or one of them failed."""


def name_ranks(ranks: Iterable[int]) -> str:
    names = [f"rank {rank}" for rank in sorted(ranks)]
    if len(names) > 8:
        return f"{', '.join(names[:8])} and {len(names) - 8} more"
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def list_by_state(states: dict[int, str]) -> str:
    """Like "rank 0 and rank 2: tuning 'a'; rank 1: tuning 'b'"."""
    ranks_in = defaultdict(list)
    for rank in sorted(states):
        ranks_in[states[rank]].append(rank)
    return "; ".join(f"{name_ranks(ranks)}: {state}" for state, ranks in ranks_in.items())
