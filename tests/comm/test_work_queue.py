"""Under PARALLEL, ranks pull slow first launches from a queue. On the virtual clock, with the real tuner."""

import random
from unittest import mock

from disttune import DistributedTuningStrategy, DynamicTensorSpec
from disttune.comm.work_queue import WorkQueue
from disttune.session.settings import Settings
from tests.comm.simulation import HOP_S, World
from tests.comm.test_waiting import attached
from tests.ranks.scripted import Op, favouring

TACTICS, BEST = 64, 41


def tune(size, compile_s, listed=lambda rank: range(TACTICS), hop_s=HOP_S, **config):
    """For each rank its pick, the tactics that it compiled, and when it was done."""

    def program(node):
        def hook(tactic, x):
            if op.launches[tactic] == 1:
                node.work(compile_s(node.rank, tactic))

        tuner, op = attached(node), Op(favouring(BEST, TACTICS), listed=listed(node.rank), hook=hook, **config)
        with tuner.scopes.open(Settings(strategy=DistributedTuningStrategy.PARALLEL), None):
            return op.pick(tuner=tuner), set(op.launches) - {-1}, node.world.now

    return list(zip(*World(size, lambda *_: hop_s).run(program), strict=True))


def test_a_rank_that_compiles_slowly_does_less_and_holds_nobody_up():
    picks, compiled, ends = tune(4, lambda rank, tactic: 0.8 if rank == 2 else 0.2)
    assert picks == (BEST,) * 4 and set().union(*compiled) == set(range(TACTICS))
    assert len(compiled[2]) < min(map(len, compiled[:2] + compiled[3:])) / 2
    assert max(ends) < 9  # its fixed share alone would take 12.8 s


def test_only_finalists_are_compiled_twice_even_over_several_buckets():
    seconds = [random.Random(tactic).uniform(0.01, 0.5) for tactic in range(TACTICS)]
    buckets = (DynamicTensorSpec(0, 0, (2, 4)),)
    picks, compiled, _ = tune(4, lambda rank, tactic: seconds[tactic], dynamic_tensor_specs=buckets)
    assert picks == (BEST,) * 4
    assert sum(map(len, compiled)) == TACTICS + 3 * 3


def test_a_rank_doesnt_wait_for_its_next_candidate_while_there_are_plenty():
    def seconds():
        return max(tune(2, lambda rank, tactic: 0.2, hop_s=0.05)[2])

    with mock.patch("disttune.comm.work_queue._PLENTY_FOR_EACH", TACTICS):
        never_ahead_s = seconds()
    assert seconds() < never_ahead_s - 0.75  # a round trip for each of rank 1's costs the two of them about 1.3 s


def test_a_rank_takes_only_what_it_lists():
    def listed(rank):
        return [tactic for tactic in range(TACTICS) if tactic % 3 != rank]

    picks, compiled, _ = tune(3, lambda rank, tactic: 0.1 + 0.2 * rank, listed)
    assert len(set(picks)) == 1 and set().union(*compiled) == set(range(TACTICS))
    assert all(own <= {*listed(rank), picks[0]} for rank, own in enumerate(compiled))


def test_quick_first_launches_keep_their_shares_and_send_nothing():
    with mock.patch.object(WorkQueue, "items", side_effect=AssertionError("the queue was used")):
        picks, compiled, _ = tune(4, lambda rank, tactic: 0.001 * (1 + 10 * rank))
    assert picks == (BEST,) * 4 and all(TACTICS / 4 <= len(own) <= TACTICS / 4 + 3 for own in compiled)
