"""What a check of all tactics has found, and its report."""

import enum
from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from disttune.cache.text import counted, one_line

_PLACES_SHOWN = 6


class Verdict(enum.Enum):
    PASSED = "passed"
    FAILED = "failed the check"
    UNCHECKED = "couldn't be checked"
    REFUSED = "can't be compiled or launched on this device"


class Finding(NamedTuple):
    """On one tactic in one bucket."""

    op: str
    tactic: str  # empty if the bucket couldn't be opened
    sizes: tuple[int, ...]  # the bucket's, for their order
    place: str
    verdict: Verdict
    cause: str


@dataclass
class CheckAll:
    """While a tuner has one, the calls that it would tune have all their tactics checked."""

    findings: set[Finding]
    max_trials: int | None  # for a large space
    tunes: bool  # as well
    done: set[Hashable] = field(default_factory=set)  # the buckets' lookup keys


def counts(findings: Collection[Finding]) -> dict[str, int]:
    """Each op's distinct tactics."""
    return dict(Counter(op for op, _ in sorted({(f.op, f.tactic) for f in findings if f.tactic})))


def describe(findings: Collection[Finding], *verdicts: Verdict) -> str:
    """Names each tactic with one of these verdicts. Empty if there is none."""
    grouped: dict[tuple[str, Verdict], dict[str, list[Finding]]] = {}
    for finding in sorted((f for f in findings if f.verdict in verdicts), key=lambda f: (*f[:4], f.cause)):
        grouped.setdefault((finding.op, finding.verdict), {}).setdefault(finding.tactic, []).append(finding)
    lines, totals = [], counts(findings)
    for (op, verdict), by_tactic in grouped.items():
        share = f"{len(by_tactic.keys() - {''})} of {counted(totals.get(op, 0), 'tactic')}"
        lines.append(f"{op}: {'its tactics' if '' in by_tactic else share} {verdict.value}")
        for tactic, found in by_tactic.items():
            places = list(dict.fromkeys(finding.place for finding in found))
            more = f" and {len(places) - _PLACES_SHOWN} more" if len(places) > _PLACES_SHOWN else ""
            lines += [f"  {tactic or 'all'}, for {'; '.join(places[:_PLACES_SHOWN])}{more}", f"    {found[0].cause}"]
    return "\n".join(map(one_line, lines))
