"""What one miss costs as the ranks grow. On the virtual clock, with the real tuner."""

import pytest

from disttune import DistributedTuningStrategy
from disttune.cache import read_cache
from disttune.session.settings import Settings
from tests.comm.simulation import World
from tests.comm.test_waiting import attached
from tests.ranks.scripted import Op

COSTS = {tactic: 1.5**tactic for tactic in range(12)}


def messages(size, strategy, way, calls):
    def program(node):
        tuner = attached(node, waits_at_misses=way == "waiting")
        with tuner.scopes.open(Settings(strategy=DistributedTuningStrategy(strategy)), None):
            node.work(0.2 * (way == "half are late" and node.rank % 2 == 0))
            return [Op(COSTS, collective=way == "collective").pick(tuner=tuner) for _ in range(calls)]

    world = World(size)
    assert world.run(program) == [[0] * calls] * size
    return world.messages


@pytest.mark.parametrize(
    ("strategy", "way"),
    [
        ("parallel", "together"),
        ("parallel", "half are late"),
        ("parallel", "waiting"),
        ("broadcast", "together"),
        ("merge", "together"),
        ("merge", "collective"),
    ],
)
def test_the_messages_of_a_miss_grow_in_proportion_to_the_ranks(strategy, way):
    per_rank = {size: (messages(size, strategy, way, 1) - messages(size, strategy, way, 0)) / size for size in (16, 48)}
    assert 0 < per_rank[48] <= 1.1 * per_rank[16] and per_rank[48] < 50, per_rank


def test_1024_ranks_tune_together(tmp_path, no_collector):
    def program(node):
        tuner, op = attached(node), Op({tactic: 1 + abs(tactic - 41) for tactic in range(64)})
        with tuner.scopes.open(Settings(strategy=DistributedTuningStrategy.PARALLEL), tmp_path / "cache.json"):
            return op.pick(tuner=tuner), op.launches[41] > 0

    world = World(1024)
    assert world.run(program) == [(41, True)] * 1024
    assert [entry.evidence.ranks for entry in read_cache(tmp_path / "cache.json")] == [list(range(1024))]
    assert world.messages < 60 * 1024
