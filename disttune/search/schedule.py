"""Which candidates the next round samples, and how often.

Nobody is eliminated for good. Each round is planned afresh from all the evidence, so when a leader turns out to have
been lucky, or fails, those that it had beaten are back in the race.
"""

import math

import numpy as np

from disttune.search.evidence import CLEAR_Z, WIDE, Evidence, Floats, Ints, Mask

_LEADER_SAMPLES = 5  # a median that survives two freak samples
_DEFAULT_SAMPLES = 3  # the gain over it is reported, and mustn't rest on one freak sample
_DUEL_EDGE = 0.25  # a lead over the default that may come from when each was sampled: the first rounds read high
_DUEL_SAMPLES = 12
_MAX_SAMPLES = 200
_FREAK = math.log(3.15)  # any one sample may be three times too slow, on top of the ordinary noise
_SMALL_FIELD = 12
_SMALL_FIELD_FREAK = math.log(8)  # so few candidates can't show how long delays get, and a second look costs little
_MISS_CHANCE = 0.002  # the accepted risk that every sample of a far better candidate was delayed
_SLOW_MODE_SHARE = 0.1  # delays this common come in bursts, which makes a run of them likelier than it looks
_TRUSTED_REPEATS = 48  # a slow mode can hide in fewer samples than this
_SAMPLE_PRICE = 1.5e-4  # a sample must be worth this much expected regret
_PATIENT_ROUNDS = 5  # after these the price doubles with each round, so that near ties can't drag on


def extra_samples(evidence: Evidence, top_k: int, rounds_done: int, default: int | None) -> Ints:
    """Return how many samples each candidate gets next. All zeros means that the race is settled."""
    order = evidence.order
    wanted = evidence.counts.copy()
    if not len(order):
        return np.zeros_like(wanted)

    def ask(candidates: Ints, total: Ints | int) -> None:
        np.maximum.at(wanted, candidates, total)

    # Each candidate has to beat one rival to matter: the last of the top k or, among those, the one just ahead.
    chasers = order[1:]
    rivals = order[np.minimum(np.arange(len(chasers)), top_k - 1)]
    n = evidence.counts[chasers]
    ask(_to_confirm(evidence, top_k, rounds_done), _LEADER_SAMPLES)

    unlucky = _may_be_unlucky(evidence, chasers, rivals)
    ask(chasers[unlucky], 2 * n[unlucky])

    price = _SAMPLE_PRICE * 2.0 ** max(rounds_done - _PATIENT_ROUNDS, 0)
    if evidence.repeats:
        gap = evidence.center[chasers] - evidence.center[rivals]
        error = np.hypot(evidence.error[chasers], evidence.error[rivals])
        # A large gap is worth proving even when the order is likely enough, as callers act on `clearly_faster`.
        unproven = (n > 1) & (gap > 1.2 * WIDE) & (gap < CLEAR_Z * error)
        close = unproven | (_expected_regret(gap, error) > price * n)
        ask(chasers[close], 2 * n[close])
        ask(rivals[close], 2 * n[close])
    else:
        # The noise is unknown yet. Sampling the runners-up now saves a round when the leader was only lucky.
        ask(chasers[unlucky][: top_k + 2], 3)

    # With two modes a median jumps from one to the other, and only many samples tell where it belongs.
    reach = evidence.center[rivals] + 2 * evidence.noise + 0.02
    torn = evidence.may_be_much_faster(chasers) & (evidence.low[chasers] < reach)
    ask(chasers[torn], 3 * n[torn])
    shaky = rivals[evidence.may_be_much_slower(rivals) & (evidence.high[rivals] > evidence.center[chasers] + WIDE / 2)]
    ask(shaky, 3 * evidence.counts[shaky])

    if default is not None:
        ask(np.array([default]), _DEFAULT_SAMPLES)
    if default is not None and evidence.repeats and _is_narrowly_beaten(evidence, default):
        ask(np.array([order[0], default]), _DUEL_SAMPLES)
    if default is not None and _default_in_doubt(evidence, default, price):
        pair = np.array([order[0], default])
        ask(pair, max(2 * int(evidence.counts[pair].min()), _LEADER_SAMPLES) if evidence.repeats else 2)

    return np.maximum(np.minimum(wanted, _MAX_SAMPLES) - evidence.counts, 0)  # a caller may have recorded more


def _to_confirm(evidence: Evidence, top_k: int, rounds_done: int) -> Ints:
    """Return the leaders and, while one of them is new, those that would replace it if it was a little lucky."""
    leaders = evidence.order[:top_k]
    if not evidence.repeats or evidence.counts[leaders].min() >= _LEADER_SAMPLES:
        return leaders
    # On a plateau, new leaders would otherwise turn up one at a time, at the price of a round each.
    front = evidence.order[: top_k + 2**rounds_done]
    return np.union1d(leaders, front[evidence.center[front] < evidence.center[leaders[-1]] + 2 * evidence.noise])


def _may_be_unlucky(evidence: Evidence, chasers: Ints, rivals: Ints) -> Mask:
    """Tell which chasers may be well ahead of their rivals, and have had only delayed samples."""
    n = evidence.counts[chasers]
    gap = evidence.fastest[chasers] - evidence.center[rivals]
    within_reach = gap < _FREAK
    second_look = gap < (_SMALL_FIELD_FREAK if len(evidence.order) <= _SMALL_FIELD else _FREAK)
    unseen_share = 0.5 * max(1 - evidence.repeats / _TRUSTED_REPEATS, 0)
    seen_share = evidence.share_delayed(gap + WIDE)
    chance = np.maximum(seen_share, unseen_share * within_reach) ** n
    accepted = np.where(seen_share > _SLOW_MODE_SHARE, _MISS_CHANCE / 40, _MISS_CHANCE)
    return (second_look & (n == 1)) | ((gap > 0) & (chance > accepted))


def _expected_regret(gap: Floats, error: Floats) -> Floats:
    """Return what is lost, on average, by trusting the sign of a gap that has this standard error."""
    z = np.maximum(gap, 0) / np.maximum(error, 1e-9)
    # Within a few percent of the normal loss function, for which NumPy lacks the erf.
    return error * np.exp(-z * z / 2) / math.sqrt(2 * math.pi) / (1 + 1.2 * z + 0.7 * z * z)


def _is_narrowly_beaten(evidence: Evidence, default: int) -> bool:
    return bool(0.015 < evidence.center[default] - evidence.center[evidence.order[0]] < _DUEL_EDGE)


def _default_in_doubt(evidence: Evidence, default: int, price: float) -> bool:
    """Tell whether the leader's edge over the default is unproven, yet large enough to pay for the proof."""
    leader = int(evidence.order[0])
    if leader == default or evidence.clearly_faster(leader, default):
        return False
    edge = evidence.center[default] - evidence.center[leader]
    return bool(edge > max(0.015, 4 * price * evidence.counts[[leader, default]].min()))
