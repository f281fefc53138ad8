"""What an entry says about why its pick won."""

import math
import statistics
from collections.abc import Collection, Mapping
from typing import Any

from disttune.measure.reports import Failure
from disttune.search import Measurement
from disttune.selection.acceptance import Acceptance
from disttune.serving.call import Candidate

_FINALISTS_SHOWN = 4
_SHORT_LIST = 16  # candidates; the whole of a longer list would swell the file


def evidence_of(
    acceptance: Acceptance,
    winner: Candidate | None,
    failures: dict[Candidate, Failure],
    listed: Collection[Candidate],
    *,
    all_are_finalists: bool,
) -> dict[str, Any]:
    race, checked = acceptance.race, acceptance.checked
    measurements = sorted(race.measurements(), key=lambda measurement: measurement.config != winner)
    default = next((m for m in measurements if m.config.is_fallback), None)
    finalists = [m for n, m in enumerate(measurements) if all_are_finalists or n < _FINALISTS_SHOWN or m is default]
    set_aside = [{**_names(m.config), **_summary(m)} for m in race.set_aside.values()]
    named = {*failures, *race.set_aside, *(m.config for m in finalists)}
    others = [_names(c) for c in listed if c not in named] if len(listed) <= _SHORT_LIST else []
    return {
        **({"no_pick": True} if winner is None else _summary(measurements[0])),
        "default_us": None if default is None else round(default.median_us, 3),
        "verified": winner is not None and checked.skipped_because is None,
        **({"unverified_because": checked.skipped_because} if checked.skipped_because else {}),
        **({"kept_default": True} if checked.default else {}),
        **({"one_list": True} if checked.has_one_list else {}),
        "finalists": [
            {
                **_names(m.config),
                **_summary(m),
                "rank_us": {str(rank): round(us, 3) for rank, us in race.rank_times_us(m.config).items()},
            }
            for m in finalists
        ],
        "failures": [
            {**_names(candidate), "rank": failure.rank, "kind": failure.kind, "message": failure.message}
            for candidate, failure in failures.items()
        ],
        **({"set_aside": set_aside} if set_aside else {}),
        **({"others": others} if others else {}),  # so that `pin` can tell a typo
        "listed": len(listed),
    }


def typical(times_us: Mapping[Candidate, float]) -> dict[str, Any]:
    """What the pick of an op without a default is compared with. Most candidates have one sample, so it is a median."""
    timed = [time_us for time_us in times_us.values() if time_us < math.inf]
    has_default = any(candidate.is_fallback for candidate in times_us)
    return {"typical_us": round(statistics.median(timed), 3)} if timed and not has_default else {}


def _names(candidate: Candidate) -> dict[str, Any]:
    return {"runner": candidate.runner, "tactic": candidate.tactic}


def _summary(measurement: Measurement) -> dict[str, Any]:
    return {
        "time_us": round(measurement.median_us, 3),
        "margin_us": round(measurement.error_margin_us, 3),
        "samples": measurement.num_samples,
    }
