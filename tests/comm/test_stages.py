"""A pipeline stage takes what earlier ones have tuned. On the virtual clock, with the real tuner."""

import pytest

from disttune import AutoTuner, DistributedTuningStrategy
from disttune.cache import read_cache
from disttune.session.settings import Settings
from tests.comm.simulation import World
from tests.ranks.scripted import ROWS, Op, favouring


def run(size, tp_size, pp_size, body, strategy="parallel", path=None, **settings):
    """Each rank's pick and the buckets that it tuned. `body(node, stage)` gives its op, or None."""

    def program(node):
        tuner, comm = AutoTuner(), node.connect(tp_size, pp_size)
        tuner.setup_distributed_state(comm.mapping, comm)
        stage = node.rank // tp_size % pp_size
        with tuner.scopes.open(Settings(strategy=DistributedTuningStrategy(strategy), **settings), path):
            node.work(0.5 * stage)
            op = body(node, stage)
            return op and (op.pick(tuner=tuner), tuner.stats["op"].tuned)

    return World(size).run(program)


def own_favourite(node, stage):
    return Op(favouring(stage), dynamic_tensor_specs=ROWS)


@pytest.mark.parametrize("strategy", ["parallel", "merge", "broadcast"])
@pytest.mark.parametrize("retune", [False, True])
def test_later_stages_tune_nothing(strategy, retune, tmp_path):
    results = run(6, 2, 3, own_favourite, strategy, tmp_path / "cache.json", retune=retune)
    assert results == [(0, 3)] * 2 + [(0, 0)] * 4
    assert [entry.tactic for entry in read_cache(tmp_path / "cache.json")] == [0] * 3


def test_a_stage_that_lacks_the_op_is_passed_over_and_replicas_are_apart():
    results = run(6, 1, 3, lambda node, stage: None if stage == 1 else Op(favouring(node.rank // 3 + stage)))
    assert results == [(0, 1), None, (0, 0), (1, 1), None, (1, 0)]


def test_independent_ranks_tune_for_themselves():
    assert run(2, 1, 2, own_favourite, "independent") == [(0, 3), (1, 3)]


def test_a_pick_that_is_wrong_on_one_rank_of_the_later_stage_is_tuned_again():
    def body(node, stage):
        return Op({0: 1, 1: 5, -1: 10}, hook=lambda tactic, x: x * 7 if (node.rank, tactic) == (3, 0) else None)

    assert run(4, 2, 2, body) == [(0, 1)] * 2 + [(1, 1)] * 2


def test_a_stage_that_is_stopped_costs_one_wait():
    def program(node):
        tuner, comm = AutoTuner(), node.connect(1, 2)
        comm.mailbox.timeout_s = 20
        tuner.setup_distributed_state(comm.mapping, comm)
        with tuner.scopes.open(Settings(strategy=DistributedTuningStrategy.PARALLEL), None):
            if node.rank == 0:
                return node.freeze(5)
            return [Op(favouring(2), f"op{n}").pick(tuner=tuner) for n in range(3)], round(node.world.now)

    assert World(2).run(program) == [None, ([2] * 3, 1)]


def test_a_stage_passes_on_what_its_first_rank_came_too_late_to_race():
    def body(node, stage):
        node.work([0.5, 0, 0.5, 0.5][node.rank])
        return own_favourite(node, stage)

    assert run(4, 2, 2, body) == [(0, 0), (0, 3), (0, 0), (0, 0)]
