"""Which parameters mattered in a search, judged by its trials."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from disttune.cache import tactic_text
from disttune.cache.trials import Row

_FEWEST_TRIALS = 12
_RIDGE = 1.0  # worth one trial, so that a value which was tried once can't stand out by luck


class Effect(NamedTuple):
    parameter: str
    best: Any  # encoded values
    worst: Any
    ratio: float  # of the times with those two


def effects_of(rows: Sequence[Row]) -> list[Effect]:
    """The largest first.

    A search tries good values together, so a value's mean time would mostly show its company. Each value gets a factor
    instead, and all are fitted at once.
    """
    timed = [(row.tactic["dict"], row.time_us) for row in rows if _is_dict(row.tactic) and 0 < row.time_us < math.inf]
    values = {(name, tactic_text(value)): value for tactic, _ in timed for name, value in tactic.items()}
    if len(timed) < _FEWEST_TRIALS or len(values) > len(timed):
        return []
    columns = {key: column for column, key in enumerate(values)}
    design = np.zeros((len(timed), len(columns)))
    for line, (tactic, _) in zip(design, timed, strict=True):
        line[[columns[name, tactic_text(value)] for name, value in tactic.items()]] = 1
    logs = np.log([time_us for _, time_us in timed])
    fitted = np.linalg.solve(design.T @ design + _RIDGE * np.eye(len(columns)), design.T @ (logs - logs.mean()))

    effects = []
    for parameter in dict.fromkeys(name for name, _ in values):
        own = sorted((key for key in values if key[0] == parameter), key=lambda key: fitted[columns[key]])
        if len(own) > 1:
            spread = fitted[columns[own[-1]]] - fitted[columns[own[0]]]
            effects.append(Effect(parameter, values[own[0]], values[own[-1]], math.exp(min(spread, 100))))
    return sorted(effects, key=lambda effect: -effect.ratio)


def _is_dict(tactic: Any) -> bool:
    return type(tactic) is dict and type(tactic.get("dict")) is dict
