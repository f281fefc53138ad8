"""`@tunable`: a function with a `tactic` parameter, as a tuned op."""

from disttune.integrations.decorator.front import tunable

__all__ = ["tunable"]
