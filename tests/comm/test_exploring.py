"""Several ranks search one space. On the virtual clock."""

from collections import Counter

import pytest
import torch

from disttune import DistributedTuningStrategy, DynamicTensorSpec, TunableRunner, TuningConfig
from disttune.session.settings import Settings
from tests.comm.simulation import World
from tests.comm.test_waiting import attached
from tests.ranks.scripted import spend
from tests.selection.spaces import LARGE, best, key, time_us


class Op(TunableRunner):
    def __init__(self, node, compile_s, is_broken):
        self.node, self.compile_s, self.is_broken = node, compile_s, is_broken
        self.launches = []

    def unique_id(self):
        return "op"

    def get_valid_tactics(self, inputs, profile):
        return [-1, LARGE]

    def forward(self, inputs, *, tactic=-1):
        if tactic != -1 and key(tactic) not in self.launches:
            self.node.work(self.compile_s(self))
        self.launches.append(key(tactic))
        spend(10 if tactic == -1 else time_us(tactic, len(inputs[0])) / 1000)
        return inputs[0] + 1 + (tactic != -1 and self.is_broken(self.node.rank, tactic))


def search(strategy, at_s=(0, 0, 0), compile_s=lambda op: 0.05, is_broken=lambda rank, point: False, **limits):
    """Each rank's picks for 2 and 4 rows, its launches, and when it was done."""
    is_collective = strategy == "collective"
    config = TuningConfig(dynamic_tensor_specs=(DynamicTensorSpec(0, 0, (2, 4)),), collective=is_collective)
    settings = Settings(strategy=None if is_collective else DistributedTuningStrategy(strategy), **limits)

    def program(node):
        tuner, op = attached(node), Op(node, compile_s, is_broken)
        with tuner.scopes.open(settings, None):
            node.work(at_s[node.rank])
            picks = [tuner.choose_one("op", [op], config, [torch.ones(rows, 2)])[1] for rows in (4, 2)]
            return picks[::-1], op.launches, node.world.now

    results = World(len(at_s)).run(program)
    assert not any(isinstance(result, BaseException) for result in results), results
    return zip(*results, strict=True)


@pytest.mark.parametrize("strategy", ["parallel", "merge", "broadcast", "independent", "collective"])
def test_every_strategy_ends_with_the_best_on_all_ranks_within_one_limit(strategy):
    picks, launches, _ = search(strategy, (0, 0), max_trials=80)
    assert list(picks) == [[best(2), best(4)]] * 2
    assert len(set().union(*launches)) == 80 and all({key(best(2)), key(best(4))} <= set(own) for own in launches)
    counts = [len(set(own)) for own in launches]
    assert {"parallel": max(counts) < 55, "broadcast": counts == [80, 3]}.get(strategy, counts == [80, 80])
    assert strategy != "collective" or launches[0] == launches[1]


def test_no_rank_waits_for_anothers_slow_compilation():
    def compile_s(op):
        return 0.9 if op.node.rank == 1 and len(op.launches) < 20 else 0.05

    _, launches, _ = search("parallel", compile_s=compile_s, max_trials=60)
    assert len(set(launches[1])) < 12 < len(set(launches[2]))


def test_a_point_that_is_wrong_on_one_rank_is_nobodys_pick():
    picks, _, _ = search("parallel", is_broken=lambda rank, point: rank == 2 and point["BN"] == 32, max_trials=80)
    assert picks[0] == picks[1] == picks[2] and all(pick["BN"] in (16, 64) for pick in picks[0])


def test_ranks_that_come_late_join_the_search_and_nothing_is_tried_twice():
    picks, launches, _ = search("parallel", (1.0, 0, 0.5), max_trials=90)
    assert list(picks) == [[best(2), best(4)]] * 3
    ranks_of = Counter(point for own in launches for point in set(own))
    assert len(ranks_of) == 90 and min(len(set(own)) for own in launches) > 15
    assert sum(count > 1 for count in ranks_of.values()) <= 8


@pytest.mark.parametrize("strategy", ["parallel", "merge", "collective"])
def test_the_group_keeps_its_budget_and_every_bucket_gets_a_pick(strategy):
    picks, _, done_s = search(strategy, budget_s=2)
    assert picks[0] == picks[1] == picks[2] and -1 not in picks[0] and 1.6 < max(done_s) < 2.2
