"""What the checks found, as plain data that can travel between processes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from disttune.comm.launcher import Launch

Result = dict[str, Any]  # a check that failed has only "error"

DELAY_US = 1000.0  # what each timer is tried on
TIMERS = ("host", "cuda_event", "cuda_graph", "proton", "cudagraph_proton", "kineto")


@dataclass
class Findings:
    """One rank's. A check that didn't apply, or hasn't run, has no result."""

    rank: int
    host: str
    cores: list[int]
    variables: dict[str, str] = field(default_factory=dict)
    results: dict[str, Result] = field(default_factory=dict)

    def of(self, check: str) -> Result:
        """Empty unless the check ran to its end."""
        result = self.results.get(check, {})
        return {} if "error" in result else result

    def error(self, check: str) -> str | None:
        return self.results.get(check, {}).get("error")


class Problem(NamedTuple):
    cause: str
    fix: str


@dataclass
class Job:
    """All that one rank knows. Until the ranks have met, `ranks` has only its own findings."""

    launch: Launch
    ranks: list[Findings]
    round_trip_us: float | None = None
    fatal: Problem | None = None  # why the doctor got no further


def reads_true(reading_us: float) -> bool:
    """Wide, because it is to tell a broken timer from a sound one on a machine that may be busy."""
    return 0.75 * DELAY_US <= reading_us <= 1.25 * DELAY_US
