"""For tests of tuned ops. pytest imports this in every run, so it imports neither torch nor MPI until it is used."""

from disttune.testing.pool import RankError, RankPool
from disttune.testing.tactics import check_tactics

__all__ = ["RankError", "RankPool", "check_tactics"]
