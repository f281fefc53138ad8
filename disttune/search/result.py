"""What a search returns."""

from dataclasses import dataclass
from typing import Any

_ROWS_SHOWN = 5


@dataclass(frozen=True, slots=True)
class Measurement:
    """One candidate's latency, in a `TuningResult`.

    Attributes:
        config: The candidate.
        mean_us: The mean of its samples, in µs.
        median_us: Their median, by which candidates are compared.
        error_margin_us: The half-width of a rough 95% interval around the median.
        num_samples: How many samples were taken.

    >>> best = disttune.race(["only"], lambda batch: [12.0] * len(batch)).best
    >>> best.config, best.median_us
    ('only', 12.0)
    """

    config: Any
    mean_us: float
    median_us: float
    error_margin_us: float
    num_samples: int


@dataclass(frozen=True, slots=True)
class TuningResult:
    """What `race`, `explore` and `exhaustive_search` return. Printing it shows its `summary`.

    Attributes:
        best: The winner's `Measurement`.
        successes: A `Measurement` for each config that ran, best first. Beyond the search's `top_k` the order is rough.
        failures: `(config, exception class, message)` for each config that failed, in the given order.
        untried: The configs that a budget left out, in the given order.

    >>> outcomes = {64: 20.0, 128: 10.0, 256: MemoryError("too large")}
    >>> result = disttune.race(outcomes, lambda batch: [outcomes[config] for config in batch])
    >>> [measurement.config for measurement in result.successes]
    [128, 64]
    >>> result.failures
    ((256, <class 'MemoryError'>, 'too large'),)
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
