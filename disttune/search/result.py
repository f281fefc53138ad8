"""What a search returns."""

from dataclasses import dataclass
from typing import Any

_ROWS_SHOWN = 5


@dataclass(frozen=True, slots=True)
class Measurement:
    """One candidate's latency. `error_margin_us` is the half-width of a rough 95% interval around the median."""

    config: Any
    mean_us: float
    median_us: float
    error_margin_us: float
    num_samples: int


@dataclass(frozen=True, slots=True)
class TuningResult:
    """The outcome of a search.

    `successes` is ordered best first, and includes the candidates that were dropped early. `failures` holds
    `(config, exception class, message)`, and `untried` the configs that a budget left out, both in the given order.
    """

    best: Measurement
    successes: tuple[Measurement, ...]
    failures: tuple[tuple[Any, type[BaseException], str], ...]
    untried: tuple[Any, ...] = ()

    def summary(self) -> str:
        """Return the counts, the leading candidates and the first failures, as a few lines of text."""
        counts = f"{len(self.successes)} succeeded, {len(self.failures)} failed"
        if self.untried:
            counts += f", {len(self.untried)} not tried within the budget"
        timed = [
            f"{'*' if place == 0 else ' '} {entry.config}: {entry.median_us:.2f} ± {entry.error_margin_us:.2f} µs"
            f" (n={entry.num_samples})"
            for place, entry in enumerate(self.successes[:_ROWS_SHOWN])
        ]
        failed = [
            f"! {config}: {kind.__name__}: {_first_line(message)}"
            for config, kind, message in self.failures[:_ROWS_SHOWN]
        ]
        return "\n".join(
            [counts, *timed, *_rest(len(self.successes), "succeeded"), *failed, *_rest(len(self.failures), "failed")]
        )

    def __str__(self) -> str:
        return self.summary()


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0]


def _rest(total: int, verb: str) -> list[str]:
    return [f"  ... and {total - _ROWS_SHOWN} more {verb}"] if total > _ROWS_SHOWN else []
