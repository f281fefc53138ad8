"""A fallback against one much faster rival."""

from disttune import TuningConfig
from tests.tuner.scripted import FAST, SLOW, Scripted, evidence, failures, tune


def duel(reference, rival, inputs=None, **fields):
    """The winner, when the rival is much faster than the fallback."""
    runner = Scripted({-1: SLOW, "rival": FAST}, lambda inputs, tactic: (reference if tactic == -1 else rival)(*inputs))
    return tune(runner, inputs, TuningConfig(**fields))


def is_rejected(*arguments, **fields):
    return duel(*arguments, **fields) == -1 and failures() == {"rival": "VerificationError"}


def is_accepted(*arguments, **fields):
    assert duel(*arguments, **fields) == "rival", evidence().failures
    return evidence().verified
