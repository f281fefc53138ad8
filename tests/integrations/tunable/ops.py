"""Small tunable functions whose tactics take scripted time."""

import disttune
from tests.tuner.scripted import FAST, SLOW, Clock


def spend(tactic, log=None):
    Clock.spend(FAST if tactic == "fast" else SLOW)
    if log is not None:
        log.append(tactic)


def slow_or_fast(**options):
    return disttune.tunable(["slow", "fast"], **options)


def tuned(function, *args, **kwargs):
    with disttune.autotune():
        return function(*args, **kwargs)
