"""A rank starts on its miss at once, and the others join in or take its pick. On the virtual clock."""

from typing import NamedTuple

import pytest

from disttune import AutoTuner, DistributedTuningStrategy, DynamicTensorSpec
from disttune.cache import read_cache
from disttune.comm.meetings import GATHER_S
from disttune.session.settings import Settings
from tests.comm.simulation import GRACE_S, HOP_S, World
from tests.comm.test_waiting import attached
from tests.ranks.scripted import ROWS, Op, failing_on, favouring

PARALLEL = Settings(strategy=DistributedTuningStrategy.PARALLEL)


class Result(NamedTuple):
    pick: int
    served: int  # after the block
    launched: set[int]
    samples: int
    raced_by: list[list[int]]  # for each bucket
    took_s: float


def arrive(at_s, op_of, path=None, settings=PARALLEL):
    """Rank n calls `op_of(node)` after `at_s[n]` seconds."""

    def program(node):
        tuner, op = attached(node), op_of(node)
        with tuner.scopes.open(settings, path):
            node.work(at_s[node.rank])
            started = node.world.now
            pick, took_s = op.pick(8, tuner=tuner), node.world.now - started
            raced_by = [entry.evidence.ranks for entry in op.entries(tuner)]
        served = op.pick(8, tuner=tuner)
        return Result(pick, served, set(op.launches) - {-1}, tuner.stats[op.name].samples, raced_by, took_s)

    results = World(len(at_s)).run(program)
    assert all(isinstance(result, Result) for result in results), results
    return results


def compiling(node, seconds, costs, **config):
    op = Op(costs, hook=lambda tactic, x: node.work(seconds * (op.launches[tactic] == 1)), **config)
    return op


def test_ranks_with_different_misses_dont_wait_for_each_other():
    results = arrive([0, 0, 3], lambda node: Op(favouring(node.rank), f"op{node.rank}"))
    assert [(result.pick, result.raced_by) for result in results] == [(rank, [[rank]]) for rank in range(3)]
    assert max(result.took_s for result in results) < 1.5 * GATHER_S


def test_ranks_that_all_come_start_without_any_wait():
    results = arrive([0.0] * 4, lambda node: Op(favouring(1)))
    assert all(result.raced_by == [[0, 1, 2, 3]] and result.took_s < GATHER_S / 2 for result in results)


@pytest.mark.parametrize("at_s", [[0, 0.4, 0.9, 1.5], [1.5, 0.9, 0, 0.4]])
def test_ranks_that_come_while_candidates_compile_share_them(at_s):
    results = arrive(at_s, lambda node: compiling(node, 0.2, favouring(41, 64), dynamic_tensor_specs=ROWS))
    assert all((result.pick, result.raced_by) == (41, [[0, 1, 2, 3]] * 3) for result in results)
    assert sum(len(result.launched) for result in results) == 64 + 3 * 3  # only the finalists twice
    assert min(len(result.launched) for result in results) >= 12
    assert max(result.took_s for result in results) < 5.5  # one rank needs 13 s


def test_quick_first_launches_dont_leave_the_first_rank_with_all_the_timing():
    results = arrive([0, 0.6], lambda node: compiling(node, 0.01, favouring(41, 64)))
    assert all(result.raced_by == [[0, 1]] and len(result.launched) >= 32 for result in results)


def test_a_rank_that_comes_in_a_race_joins_for_the_next_bucket():
    def op_of(node):
        return Op(favouring(2), hook=lambda tactic, x: node.work(0.04), dynamic_tensor_specs=ROWS)

    for result in arrive([0, 0.6], op_of):
        assert (result.pick, sorted(result.raced_by)) == (2, [[0], [0, 1], [0, 1]])


@pytest.mark.parametrize("at_s", [[0, 2, 3], [2, 3, 0]])
def test_a_latecomer_checks_the_pick_and_neither_races_nor_waits(at_s, tmp_path):
    first = at_s.index(0)
    results = arrive(at_s, lambda node: Op(favouring(node.rank), dynamic_tensor_specs=ROWS), tmp_path / "cache.json")
    assert [(result.pick, result.served) for result in results] == [(first, first)] * 3
    for rank in {0, 1, 2} - {first}:
        assert (results[rank].launched, results[rank].samples) == ({first}, 0)
        assert results[rank].took_s < 2.1 * HOP_S  # one question to the group's first rank
    assert [entry.tactic for entry in read_cache(tmp_path / "cache.json")] == [first] * 3


@pytest.mark.parametrize("flaw", ["raises", "is wrong", "isn't listed"])
def test_a_pick_that_a_latecomer_refuses_is_served_by_none(flaw, tmp_path):
    def op_of(node):
        if node.rank < 2:
            return Op(favouring(3))
        hook = {"raises": failing_on(3), "is wrong": lambda tactic, x: x + 2 if tactic == 3 else None}.get(flaw)
        return Op(favouring(1), hook=hook, listed=None if hook else [0, 1])  # its own race never checks tactic 3

    results = arrive([0, 0, 2], op_of, tmp_path / "cache.json")
    assert [(result.pick, result.served) for result in results] == [(3, -1), (3, -1), (1, -1)]  # nor the others' 1
    assert not read_cache(tmp_path / "cache.json")


@pytest.mark.parametrize("is_wrong", [False, True])
def test_ranks_that_race_a_bucket_at_the_same_time_keep_a_pick_only_if_both_have_checked_it(is_wrong):
    def program(node):
        def hook(tactic, x):
            node.work(0.01)
            return x + 2 if is_wrong and (node.rank, tactic) == (1, 0) else None

        rows = [DynamicTensorSpec(0, 0, (2, 4) if node.rank else (2,))]
        tuner, op = attached(node), Op(favouring(node.rank), hook=hook, dynamic_tensor_specs=rows)
        with tuner.scopes.open(PARALLEL, None):
            inside = op.pick(2, tuner=tuner)
        return inside, op.pick(2, tuner=tuner)

    after = -1 if is_wrong else 0
    assert World(2).run(program) == [(0, after), (1, after)]


@pytest.mark.parametrize(("broken_on", "served"), [({2}, -1), ({1, 2}, 1)])
def test_a_loaded_pick_that_fails_on_a_rank_is_served_by_none(broken_on, served, tmp_path):
    def program(node):
        tuner, op = attached(node), Op(favouring(1), hook=failing_on(3) if node.rank in broken_on else None)
        with tuner.scopes.open(PARALLEL, tmp_path / "cache.json"):
            if node.rank > 0:
                node.work(0.5 * node.rank)
                op.pick(8, tuner=tuner)
        return op.pick(8, tuner=tuner)

    arrive([0], lambda node: Op(favouring(3)), tmp_path / "cache.json")
    assert World(3).run(program) == [served] * 3


def test_a_latecomer_that_cant_run_the_op_leaves_all_with_the_default():
    def no_room(inputs):
        raise MemoryError

    results = arrive([0, 2], lambda node: Op(favouring(1), inputs_pre_hook=no_room if node.rank else None))
    assert [(result.pick, result.served) for result in results] == [(1, -1), (-1, -1)]


@pytest.mark.parametrize("late_s", [0.6, 3])  # in the first half of the budget it would join the search
def test_a_latecomer_keeps_what_the_budget_has_cut_short_in_every_bucket(late_s, tmp_path):
    def op_of(node):
        return compiling(node, 0.2, {tactic: 20 - tactic for tactic in range(16)}, dynamic_tensor_specs=ROWS)

    first, late = arrive([0, late_s], op_of, tmp_path / "cache.json", PARALLEL._replace(budget_s=1))
    entries = read_cache(tmp_path / "cache.json")
    assert [entry.complete for entry in entries] == [False] * 3
    assert (late.launched, late.samples) == ({entry.tactic for entry in entries}, 0)
    assert late.pick == late.served == first.pick == first.served


@pytest.mark.parametrize("inner_on", [{0}, {0, 1}])
def test_an_outer_block_finishes_what_the_budget_of_an_inner_has_cut_short(inner_on):
    def program(node):
        tuner, op = attached(node), compiling(node, 0.2, favouring(15, 16))
        with tuner.scopes.open(PARALLEL, None):
            node.work(1.5 * node.rank)
            if node.rank in inner_on:
                with tuner.scopes.open(Settings(budget_s=0.5), None):
                    assert op.pick(tuner=tuner) != 15
            return op.pick(tuner=tuner)

    assert World(2).run(program) == [15, 15]


def test_with_a_grace_period_a_rank_that_was_late_once_is_waited_for_again():
    def program(node):
        tuner, ops = attached(node), [Op(favouring(1), f"op{n}") for n in range(2)]
        node.comm.waits_at_misses = True
        with tuner.scopes.open(PARALLEL, None):
            for op, late_s in zip(ops, (2 * GRACE_S, GRACE_S / 2), strict=True):
                node.work(late_s * node.rank)
                op.pick(tuner=tuner)
                node.comm.barrier()
            return [op.entries(tuner)[0].evidence.ranks for op in ops]

    assert World(2).run(program) == [[[0], [0, 1]]] * 2


def test_an_inner_block_that_tunes_again_takes_nothing_from_the_outer():
    def program(node):
        tuner, op = attached(node), Op(favouring(node.rank))
        with tuner.scopes.open(PARALLEL, None):
            if node.rank == 0:
                return op.pick(tuner=tuner)
            node.work(1)
            with tuner.scopes.open(Settings(retune=True), None):
                return op.pick(tuner=tuner)

    assert World(2).run(program) == [0, 1]


def test_workers_that_call_init_inside_the_commands_block_share_their_misses():
    def program(node):
        tuner, comm = AutoTuner(), node.connect()
        with tuner.scopes.open(PARALLEL, None, implicit=True):
            tuner.setup_distributed_state(comm.mapping, comm)
            pick = (op := Op(favouring(1))).pick(tuner=tuner)
            return pick, op.entries(tuner)[0].evidence.ranks

    assert World(2).run(program) == [(1, [0, 1])] * 2


def test_a_first_rank_that_is_stopped_costs_one_wait(caplog):
    def program(node):
        tuner = attached(node)
        node.comm.mailbox.timeout_s = 20
        with tuner.scopes.open(PARALLEL, None):
            if node.rank == 0:
                node.freeze(5)
            return [Op(favouring(node.rank), f"op{n}").pick(tuner=tuner) for n in range(3)], round(node.world.now)

    assert World(2).run(program) == [([1] * 3, 5), ([1] * 3, 3)]
    assert "rank 1 tunes 'op0' alone: rank 0, which brings the group together, doesn't answer" in caplog.text


def test_a_candidate_that_communicates_is_noticed_before_the_group_has_come(caplog):
    results = arrive([0, 3], lambda node: Op(favouring(1), hook=lambda tactic, x: node.comm.barrier()))
    assert [result.served for result in results] == [-1, -1]
    assert "it communicates" in caplog.text
