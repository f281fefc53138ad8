"""Which candidates the next round samples, and how often.

Nobody is eliminated for good. Each round is planned afresh from all the samples, so when a leader turns out to have
been lucky, or fails, those that it had beaten are back in the race.
"""

import math

import numpy as np

from disttune.search.stats import CLEAR_Z, WIDE, Floats, Ints, Mask, SampleStats

_LEADER_SAMPLES = 5  # a median that survives two outliers
_DEFAULT_SAMPLES = 3  # the gain over it is reported, and mustn't rest on one outlier
_NARROW_LEAD = 0.25  # a lead over the default that may come from when each was sampled: the first rounds read high
_NARROW_LEAD_SAMPLES = 12
_MAX_SAMPLES = 200
_OUTLIER = math.log(3.15)  # any one sample may be three times too slow, on top of the ordinary noise
_FEW_CANDIDATES = 12
_OUTLIER_AMONG_FEW = math.log(8)  # so few candidates can't show how long delays get, and a second look costs little
_MISS_CHANCE = 0.002  # the accepted risk that every sample of a far better candidate was delayed
_SLOW_MODE_SHARE = 0.1  # delays this common come in bursts, which makes a run of them likelier than it looks
_TRUSTED_REPEATS = 48  # a slow mode can hide in fewer samples than this
_SAMPLE_PRICE = 1.5e-4  # a sample must be worth this much expected regret
_ROUNDS_AT_BASE_PRICE = 5  # after these the price doubles with each round, so that near ties can't drag on


def extra_samples(stats: SampleStats, top_k: int, rounds_done: int, default: int | None) -> Ints:
    """Return how many samples each candidate gets next. All zeros means that the race is settled."""
    order = stats.order
    wanted = stats.counts.copy()
    if not len(order):
        return np.zeros_like(wanted)

    def ask(candidates: Ints, total: Ints | int) -> None:
        np.maximum.at(wanted, candidates, total)

    # Each candidate has to beat one rival to matter: the last of the top k or, among those, the one just ahead.
    challengers = order[1:]
    rivals = order[np.minimum(np.arange(len(challengers)), top_k - 1)]
    n = stats.counts[challengers]
    ask(_to_confirm(stats, top_k, rounds_done), _LEADER_SAMPLES)

    unlucky = _may_be_unlucky(stats, challengers, rivals)
    ask(challengers[unlucky], 2 * n[unlucky])

    price = _SAMPLE_PRICE * 2.0 ** max(rounds_done - _ROUNDS_AT_BASE_PRICE, 0)
    if stats.repeats:
        gap = stats.center[challengers] - stats.center[rivals]
        error = np.hypot(stats.error[challengers], stats.error[rivals])
        # A large gap is worth proving even when the order is likely enough, as callers act on `clearly_faster`.
        unproven = (n > 1) & (gap > 1.2 * WIDE) & (gap < CLEAR_Z * error)
        close = unproven | (_expected_regret(gap, error) > price * n)
        ask(challengers[close], 2 * n[close])
        ask(rivals[close], 2 * n[close])
    else:
        # The noise is unknown yet. Sampling the runners-up now saves a round when the leader was only lucky.
        ask(challengers[unlucky][: top_k + 2], 3)

    # With two modes a median jumps from one to the other, and only many samples tell where it belongs.
    reach = stats.center[rivals] + 2 * stats.noise + 0.02
    torn = stats.may_be_much_faster(challengers) & (stats.low[challengers] < reach)
    ask(challengers[torn], 3 * n[torn])
    shaky = rivals[stats.may_be_much_slower(rivals) & (stats.high[rivals] > stats.center[challengers] + WIDE / 2)]
    ask(shaky, 3 * stats.counts[shaky])

    if default is not None:
        ask(np.array([default]), _DEFAULT_SAMPLES)
    if default is not None and stats.repeats and _is_narrowly_beaten(stats, default):
        ask(np.array([order[0], default]), _NARROW_LEAD_SAMPLES)
    if default is not None and _default_in_doubt(stats, default, price):
        pair = np.array([order[0], default])
        ask(pair, max(2 * int(stats.counts[pair].min()), _LEADER_SAMPLES) if stats.repeats else 2)

    return np.maximum(np.minimum(wanted, _MAX_SAMPLES) - stats.counts, 0)  # a caller may have recorded more


def _to_confirm(stats: SampleStats, top_k: int, rounds_done: int) -> Ints:
    """Return the leaders and, while one of them is new, those that would replace it if it was a little lucky."""
    leaders = stats.order[:top_k]
    if not stats.repeats or stats.counts[leaders].min() >= _LEADER_SAMPLES:
        return leaders
    # On a plateau, new leaders would otherwise turn up one at a time, at the price of a round each.
    front = stats.order[: top_k + 2**rounds_done]
    return np.union1d(leaders, front[stats.center[front] < stats.center[leaders[-1]] + 2 * stats.noise])


def _may_be_unlucky(stats: SampleStats, challengers: Ints, rivals: Ints) -> Mask:
    """Tell which challengers may be well ahead of their rivals, and have had only delayed samples."""
    n = stats.counts[challengers]
    gap = stats.fastest[challengers] - stats.center[rivals]
    within_reach = gap < _OUTLIER
    second_look = gap < (_OUTLIER_AMONG_FEW if len(stats.order) <= _FEW_CANDIDATES else _OUTLIER)
    unseen_share = 0.5 * max(1 - stats.repeats / _TRUSTED_REPEATS, 0)
    seen_share = stats.share_delayed(gap + WIDE)
    chance = np.maximum(seen_share, unseen_share * within_reach) ** n
    accepted = np.where(seen_share > _SLOW_MODE_SHARE, _MISS_CHANCE / 40, _MISS_CHANCE)
    return (second_look & (n == 1)) | ((gap > 0) & (chance > accepted))


def _expected_regret(gap: Floats, error: Floats) -> Floats:
    """Return what is lost, on average, by trusting the sign of a gap that has this standard error."""
    z = np.maximum(gap, 0) / np.maximum(error, 1e-9)
    # Within a few percent of the normal loss function, for which NumPy lacks the erf.
    return error * np.exp(-z * z / 2) / math.sqrt(2 * math.pi) / (1 + 1.2 * z + 0.7 * z * z)


def _is_narrowly_beaten(stats: SampleStats, default: int) -> bool:
    return bool(0.015 < stats.center[default] - stats.center[stats.order[0]] < _NARROW_LEAD)


def _default_in_doubt(stats: SampleStats, default: int, price: float) -> bool:
    """Tell whether the leader's edge over the default is unproven, yet large enough to pay for the proof."""
    leader = int(stats.order[0])
    if leader == default or stats.clearly_faster(leader, default):
        return False
    edge = stats.center[default] - stats.center[leader]
    return bool(edge > max(0.015, 4 * price * stats.counts[[leader, default]].min()))
