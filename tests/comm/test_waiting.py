"""How long and how often ranks wait for each other, on the virtual clock."""

import itertools
from unittest import mock

import pytest

from disttune import AutoTuner, DistributedError, DistributedTuningStrategy
from disttune.comm.meetings import GATHER_S
from disttune.session.settings import Settings
from tests.comm.simulation import GRACE_S, TIMEOUT_S, World
from tests.ranks.scripted import Op, favouring


def attached(node, **options):
    tuner, comm = AutoTuner(), node.connect(**options)
    tuner.setup_distributed_state(comm.mapping, comm)
    return tuner


@pytest.mark.parametrize("strategy", ["broadcast", "merge", "parallel"])
def test_the_rounds_for_a_bucket_dont_grow_with_the_ranks(strategy):
    def program(node):
        tuner, mailbox = attached(node), node.comm.mailbox
        with (
            tuner.scopes.open(Settings(strategy=DistributedTuningStrategy(strategy)), None),
            mock.patch.object(mailbox, "wait", wraps=mailbox.wait) as wait,
        ):
            assert Op({tactic: 1.5**tactic for tactic in range(12)}).pick(tuner=tuner) == 0
        return wait.call_count

    # Each wait is one hop, as a rank waits for all the messages of a step at once.
    waits = {size: max(World(size).run(program)) for size in (2, 4, 16, 64)}
    assert len(set(waits.values())) == 1, waits
    assert waits[64] <= 25


def test_only_the_first_miss_waits_out_the_grace_period_for_an_absent_rank():
    def program(node):
        tuner = attached(node, waits_at_misses=True)
        with tuner.scopes.open(Settings(strategy=DistributedTuningStrategy.PARALLEL), None):
            if node.rank == 2:
                return node.work(5)
            times = [node.world.now]
            for n in range(20):
                assert Op(favouring(1), f"op{n}").pick(tuner=tuner) == 1
                times.append(node.world.now)
            return [after - before for before, after in itertools.pairwise(times)]

    for first_s, *later_s in World(3).run(program)[:2]:
        assert first_s >= GRACE_S
        assert max(later_s) < GATHER_S + GRACE_S / 2


def test_a_rank_that_read_an_announcement_and_then_left_turns_it_away():
    def program(node):
        tuner = attached(node, waits_at_misses=True)
        with tuner.scopes.open(Settings(), None):
            node.work(0.1 * node.rank)
            strategy = DistributedTuningStrategy.PARALLEL if node.rank else DistributedTuningStrategy.MERGE
            Op(favouring(1), f"op{node.rank}", distributed_tuning_strategy=strategy).pick(tuner=tuner)

    world = World(2)
    assert all("rank 1: left autotune()" in str(error) for error in world.run(program))
    assert world.now < TIMEOUT_S


def test_a_rank_that_is_stuck_in_a_launch_is_named_in_the_end():
    def program(node):
        tuner = attached(node)
        op = Op(favouring(1), hook=lambda tactic, x: node.work(15 * TIMEOUT_S * (node.rank == 1 and tactic == 2)))
        with tuner.scopes.open(Settings(strategy=DistributedTuningStrategy.MERGE), None):
            op.pick(tuner=tuner)

    for error in World(3).run(program):
        assert isinstance(error, DistributedError)
        assert "rank 1: stuck" in str(error)
        assert "tactic 2" in str(error)


@pytest.mark.parametrize("after_s", [0.0, 0.01, 0.02, 0.04, 0.1])
@pytest.mark.parametrize("waits_at_misses", [False, True])
def test_ranks_tune_together_again_after_work_on_rank_0_only(after_s, waits_at_misses):
    """Rank 1 comes for the shared op while rank 0's withdrawal from its own is on the way, or later."""
    finished = []

    def program(node):
        tuner, shared = attached(node, waits_at_misses=waits_at_misses), Op(favouring(2), "shared")
        with tuner.scopes.open(Settings(strategy=DistributedTuningStrategy.PARALLEL), None):
            if node.rank == 0:
                Op(favouring(1), "private").pick(tuner=tuner)
                finished.append(node.world.now)
                node.work(after_s + 0.03)
            else:
                while not finished:
                    node.work(0.002)
                node.work(after_s)
            return shared.pick(tuner=tuner), shared.entries(tuner)[0].evidence.ranks

    assert World(2, lambda sender, receiver: 0.015).run(program) == [(2, [0, 1])] * 2


@pytest.mark.parametrize("later_s", [0.0, 0.03, 0.1])
@pytest.mark.parametrize("size", [2, 5])
def test_another_op_never_costs_the_grace_period(size, later_s):
    def program(node):
        tuner = attached(node, waits_at_misses=True)
        with tuner.scopes.open(Settings(strategy=DistributedTuningStrategy.PARALLEL), None):
            node.work(later_s * (node.rank == 0))
            started = node.world.now
            Op(favouring(1), "op" if node.rank else "other").pick(tuner=tuner)
            waited_s = node.world.now - started
            node.work(2 * GRACE_S)  # so that leaving isn't what releases the others
            return waited_s

    assert max(World(size).run(program)) < GRACE_S + GATHER_S


@pytest.mark.parametrize("launch_s", [0.5 * TIMEOUT_S, 8 * TIMEOUT_S])
def test_a_rank_that_waits_for_a_slow_one_is_waited_for(launch_s):
    """Rank 0 waits in the barrier for rank 2, which waits at a strict op for rank 3, which is tuning."""

    def program(node):
        tuner, comm, slow_launches = AutoTuner(), node.connect(tp_size=2, pp_size=2), []
        tuner.setup_distributed_state(comm.mapping, comm)
        with tuner.scopes.open(Settings(), None):
            for name in "abc" if node.rank == 3 else "":
                slow_launches.append(launch_s)
                slow = Op(favouring(1), name, hook=lambda *_: node.work(slow_launches.pop() if slow_launches else 0))
                slow.pick(tuner=tuner)
            pick = Op(favouring(2), distributed_tuning_strategy=DistributedTuningStrategy.MERGE).pick(tuner=tuner)
            comm.barrier()
            return pick

    world = World(4)
    assert world.run(program) == [2] * 4
    assert world.now > 3 * launch_s


@pytest.mark.parametrize("elsewhere", ["merge", "leaving"])
@pytest.mark.parametrize(("size", "in_barrier"), [(2, {0}), (2, {1}), (4, {0}), (4, {3}), (4, {1, 2}), (4, {0, 1, 2})])
def test_ranks_that_wait_for_each_other_at_different_steps_find_out_at_once(size, in_barrier, elsewhere):
    def program(node):
        tuner = attached(node)
        node.comm.mailbox.timeout_s = 600
        with tuner.scopes.open(Settings(strategy=DistributedTuningStrategy.MERGE), None):
            if node.rank in in_barrier:
                node.comm.barrier()
            elif elsewhere == "merge":
                Op(favouring(1), "gemm").pick(tuner=tuner)

    world = World(size)
    for error in world.run(program):
        assert isinstance(error, DistributedError)
        assert "different steps" in str(error) and "in barrier()" in str(error)
        assert ("'gemm'" if elsewhere == "merge" else "leaving autotune()") in str(error)
    assert world.now < 2


def test_a_forgiving_op_gives_way_to_a_barrier():
    def program(node):
        tuner = attached(node, waits_at_misses=True)
        node.comm.grace_s = 0.8 * TIMEOUT_S
        with tuner.scopes.open(Settings(strategy=DistributedTuningStrategy.PARALLEL), None):
            pick = Op(favouring(1)).pick(tuner=tuner) if node.rank else None
            node.comm.barrier()
            return pick

    assert World(2).run(program) == [None, 1]


def test_a_rank_that_fails_in_a_round_which_the_leader_has_finished_is_named_at_the_next():
    def interrupt():
        node_2.on_step = lambda: None
        raise KeyboardInterrupt

    def program(node):
        comm = node.connect()
        if node is node_2:  # its first step is the send, and its second the wait for the answer
            node.on_step = lambda: setattr(node, "on_step", interrupt)
        comm.barrier()
        comm.barrier()

    world = World(3)
    node_2 = world.nodes[2]
    for error in world.run(program)[:2]:
        assert "rank 2 failed while in barrier(): KeyboardInterrupt" in str(error)
