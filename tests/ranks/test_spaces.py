"""Real ranks search one space."""

import pytest

from disttune import autotune
from tests.ranks.scripted import ROWS, Op, all_reducing, spend
from tests.selection.spaces import LARGE, best, key, time_us


def searching(op):
    def forward(inputs, *, tactic=-1):
        spend(10 if tactic == -1 else time_us(tactic, len(inputs[0])) / 1000)
        op.launches[key(tactic)] += 1
        return op.hook(tactic, inputs[0]) if op.hook else inputs[0] + 1

    op.listed, op.forward = [-1, LARGE], forward
    return op


@pytest.mark.parametrize("strategy", ["parallel", "merge", "collective"])
def test_the_group_ends_with_one_good_pick_within_the_smallest_limit(ranks, strategy):
    def body(job):
        job.start()
        is_collective = strategy == "collective"
        op = searching(all_reducing(job, {}) if is_collective else Op({}, dynamic_tensor_specs=ROWS))
        with autotune(strategy=None if is_collective else strategy, max_trials=60 if job.rank == 2 else 500):
            return op.pick(), op.launches, [entry.evidence.verified for entry in op.entries()]

    picks, launches, verified = zip(*ranks.run(body), strict=True)
    assert picks == (picks[0],) * 4 and time_us(picks[0]) < 1.25 * time_us(best())
    assert len(set().union(*launches)) == 60 and all(own[key(picks[0])] for own in launches)
    assert all(own and all(own) for own in verified)
    assert strategy != "collective" or all(own == launches[0] for own in launches)
