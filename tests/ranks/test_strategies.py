"""Who measures, and whose pick counts, under each strategy."""

import statistics
from collections import Counter
from unittest import mock

import pytest

from disttune import AutoTuner, DistributedTuningStrategy, DynamicTensorSpec, autotune
from disttune.cache import read_cache
from disttune.measure.budget import Deadline
from disttune.ops.ready_made import ReadyMadeRunner
from tests.ranks.scripted import ROWS, SHARED, STRICT, Op, error_of, failing_on, favouring, files_in


@pytest.mark.parametrize("strategy", [None, "independent"])
def test_independent_ranks_keep_their_own_picks_and_never_communicate(ranks, tmp_path, strategy):
    path = tmp_path / "cache.json"

    def body(job):
        job.start()
        with (
            autotune(cache_path=path, strategy=strategy),
            mock.patch.object(job.comm.mailbox, "send") as send,
            mock.patch.object(job.comm.mailbox, "wait") as wait,
        ):
            tuned = Op(favouring(job.rank)).pick()
        job.start()
        with autotune(False, path):
            return tuned, Op({}).pick(), send.call_count + wait.call_count

    assert ranks.run(body) == [(rank, rank, 0) for rank in range(4)]
    assert sorted((entry.rank, entry.tactic) for entry in read_cache(path)) == [(rank, rank) for rank in range(4)]


def test_broadcast_takes_the_first_ranks_pick_and_only_it_measures(ranks):
    def body(job):
        job.start()
        op = Op(favouring(3 - job.rank))
        with autotune(strategy="broadcast"):
            return op.pick(), op.stats.samples > 0, set(op.launches) - {-1}

    assert ranks.run(body) == [(3, True, {0, 1, 2, 3})] + [(3, False, {3})] * 3


@pytest.mark.parametrize(("strategy", "pick"), [("broadcast", 0), ("merge", 4), ("parallel", 4)])
def test_a_lead_at_a_buckets_low_end_must_hold_on_every_rank_that_measures(ranks, strategy, pick):
    def body(job):
        class Own(Op, ReadyMadeRunner):
            def at_size(self, inputs, tactic, size):
                costs = self.costs | (dict.fromkeys(range(4), 50) if job.rank == 2 else {})
                return lambda: Op(costs)(inputs, tactic=tactic)

        job.start()
        op = Own({-1: 30, **favouring(0, 6)}, dynamic_tensor_specs=ROWS)
        with autotune(strategy=strategy):
            return op.pick(), op.stats.failures

    assert ranks.run(body) == [(pick, 0)] * 4


class FastOnlyAtTheTop(Op, ReadyMadeRunner):
    """Tactics 0 to 2 lose at the low end."""

    low_launches = 0

    def at_size(self, inputs, tactic, size):
        def launch():
            self.low_launches += 1
            return Op(self.costs | dict.fromkeys(range(3), 500))(inputs, tactic=tactic)

        return launch


def test_those_that_a_set_aside_leader_had_beaten_race_on(ranks):
    def body(job):
        job.start()
        costs = {-1: 100, 0: 10, 1: 10, 2: 10, **dict.fromkeys(range(3, 7), 85), 7: lambda n: 90 if n < 3 else 60}
        op = FastOnlyAtTheTop(costs, dynamic_tensor_specs=(DynamicTensorSpec(0, 0, (4,)),))
        with autotune(strategy="parallel"):
            return op.pick()

    assert ranks.run(body, size=2) == [7] * 2


def test_a_search_that_the_budget_ends_as_its_finalists_are_set_aside_is_unfinished(ranks):
    def body(job):
        job.start()
        op = FastOnlyAtTheTop(
            {-1: 100, 0: 10, 1: 11, 2: 12, 3: 60}, dynamic_tensor_specs=(DynamicTensorSpec(0, 0, (4,)),)
        )
        three_checks = 3 * 3 * 2
        with (
            mock.patch.object(Deadline, "passed", lambda self: op.low_launches >= three_checks),
            autotune(strategy="parallel", budget_s=1000),
        ):
            op.pick()
        return [entry.complete for entry in AutoTuner.get().state.table.in_use()]

    assert ranks.run(body) == [[False]] * 4


@pytest.mark.parametrize("strategy", SHARED)
def test_a_stand_in_needs_no_place_among_the_leaders(ranks, strategy):
    def body(job):
        class Own(Op, ReadyMadeRunner):
            default_equivalent = "direct"

        job.start()
        with autotune(strategy=strategy):
            return Own({-1: 100, "direct": 100, **dict.fromkeys(range(5), 99)}).pick()

    assert ranks.run(body) == ["direct"] * 4


def test_the_configs_strategy_overrides_the_contexts(ranks):
    def body(job):
        job.start()
        with autotune(strategy="independent"):
            return Op(favouring(job.rank), distributed_tuning_strategy=DistributedTuningStrategy.BROADCAST).pick()

    assert ranks.run(body) == [0] * 4


def test_merge_times_the_same_tactics_in_the_same_order_on_all_ranks(ranks):
    def body(job):
        job.start()
        order = []
        costs = favouring(job.rank) | {4: 5}
        op = Op(costs, listed=sorted(costs, reverse=job.rank % 2), hook=lambda tactic, x: order.append(tactic))
        with autotune(strategy="merge"):
            return op.pick(), order

    results = ranks.run(body)
    assert results == [(4, results[0][1])] * 4


@pytest.mark.parametrize("strategy", ["merge", "parallel"])
def test_the_candidates_are_those_that_all_ranks_list(ranks, strategy):
    def body(job):
        job.start()
        op = Op(favouring(0, 8), listed=range(job.rank == 2, 8))
        with autotune(strategy=strategy):
            return op.pick(), op.launches[0]

    assert ranks.run(body) == [(1, 0)] * 4


def test_with_no_common_candidate_each_is_timed_by_the_ranks_that_list_it(ranks):
    def body(job):
        job.start()
        op = Op(favouring(2), listed=[job.rank])
        with autotune(strategy="merge"):
            pick = op.pick()
        timed_by = {finalist.tactic: list(finalist.rank_us) for finalist in op.entries()[0].evidence.finalists}
        return pick, set(op.launches) - {-1}, timed_by

    assert ranks.run(body) == [(2, {rank, 2}, {n: [n] for n in range(4)}) for rank in range(4)]


@pytest.mark.parametrize("strategy", SHARED)
def test_a_winner_that_fails_on_a_rank_that_didnt_list_it_promotes_the_next(ranks, strategy):
    def body(job):
        job.start()
        costs = {"best": 1, "next": 5, "worst": 20}
        op = Op(costs, listed=["worst"], hook=failing_on("best")) if job.rank else Op(costs, listed=["best", "next"])
        with autotune(strategy=strategy):
            return op.pick(), op.launches["next"] > 0

    assert ranks.run(body, 2) == [("next", True)] * 2


@pytest.mark.parametrize("strategy", ["merge", "parallel"])
def test_the_sample_wise_maximum_prefers_the_steady_tactic(ranks, strategy):
    """Two ranks take turns being slow on A, on different samples. A has the better median on each, and B wins."""

    def body(job):
        job.start()
        times_ms = []

        def a_ms(launch):
            times_ms.append(30 if launch % 5 in (job.rank, job.rank + 2) else 1)
            return times_ms[-1]

        op = Op({"A": a_ms, "B": 10})
        with autotune(strategy=strategy):
            pick = op.pick()
        return pick, times_ms, {f.tactic: f for f in op.entries()[0].evidence.finalists}

    (pick, first_ms, finalists), (other_pick, second_ms, _) = ranks.run(body, 2)
    assert (30, 30) not in zip(first_ms, second_ms, strict=True)
    assert statistics.median(first_ms) == statistics.median(second_ms) == 1
    assert finalists["A"].rank_us == {0: 1000, 1: 1000}
    assert finalists["B"].rank_us == {0: 10000, 1: 10000}
    assert finalists["A"].time_us == pytest.approx(30000)
    assert pick == other_pick == "B"


def test_parallel_runs_only_finalists_and_the_reference_on_more_than_one_rank(ranks):
    def body(job):
        job.start()
        op = Op(favouring(17, 40), dynamic_tensor_specs=ROWS)
        with autotune(strategy="parallel"):
            pick = op.pick()
        return pick, set(op.launches), {f.tactic for entry in op.entries() for f in entry.evidence.finalists}

    picks, launched, finalists = zip(*ranks.run(body), strict=True)
    ranks_of = Counter(tactic for tactics in launched for tactic in tactics)
    assert picks == (17,) * 4
    assert set(ranks_of) == {-1, *range(40)}
    assert {tactic: count for tactic, count in ranks_of.items() if count > 1} == dict.fromkeys({-1, *finalists[0]}, 4)
    assert len(finalists[0]) <= 5
    assert all(10 <= len(tactics - {-1}) <= 10 + len(finalists[0]) for tactics in launched)


@pytest.mark.parametrize("straggler", range(4))
def test_a_straggler_doesnt_cost_the_best_tactic(ranks, straggler):
    """One of these is the rank that the best tactic is dealt to, where it looks slower than all the others' shares."""

    def body(job):
        job.start()
        slowness = 5 if job.rank == straggler else 1
        with autotune(strategy="parallel"):
            return Op({tactic: slowness * (7 if tactic == 13 else 10 + tactic / 4) for tactic in range(24)}).pick()

    assert ranks.run(body) == [13] * 4


def test_a_parallel_hit_never_communicates(ranks):
    def body(job):
        job.start()
        op = Op(favouring(1), dynamic_tensor_specs=ROWS)
        with autotune(strategy="parallel"):
            op.pick()
        with autotune(strategy="parallel"), mock.patch.object(job.comm.mailbox, "send") as send:
            return {op.pick(rows) for rows in (2, 4, 8)[: job.rank + 1]}, send.call_count

    assert ranks.run(body) == [({1}, 0)] * 4


def test_serving_never_communicates(ranks, tmp_path):
    def body(job):
        job.start()
        op = Op(favouring(1), distributed_tuning_strategy=DistributedTuningStrategy.MERGE)
        with autotune(cache_path=tmp_path / "cache.json"):
            op.pick()
        job.start()
        op.launches.clear()
        with autotune(False, tmp_path / "cache.json"), mock.patch.object(job.comm.mailbox.transport, "send") as send:
            return op.pick(), op.pick(rows=5 + job.rank), send.call_count, op.launches.total()

    assert ranks.run(body) == [(1, -1, 0, 0)] * 4


@pytest.mark.parametrize("strategy", STRICT)
def test_a_strict_hit_is_collective_too(ranks, strategy):
    def body(job):
        job.start()
        first, second = Op(favouring(1), "first"), Op(favouring(2), "second")

        def tune():
            with autotune(strategy=strategy):
                assert (first.pick(), second.pick()) == (1, 2)
                (second if job.rank == 1 else first).pick()

        return error_of(tune)

    for error in ranks.run(body, 2):
        assert error.startswith("DistributedError")
        assert "rank 0: tuning 'first'" in error
        assert "rank 1: tuning 'second'" in error


@pytest.mark.parametrize("strategy", STRICT)
def test_strict_ranks_may_call_with_different_sizes(ranks, strategy):
    def body(job):
        job.start()
        op = Op(favouring(2), dynamic_tensor_specs=ROWS)
        with autotune(strategy=strategy):
            return op.pick(rows=(2, 8, 3, 16)[job.rank]), op.pick(rows=4)

    assert ranks.run(body) == [(2, 2)] * 4


@pytest.mark.parametrize("strategy", ["independent", *SHARED])
def test_the_file_is_complete_and_alone_once_any_rank_has_left(ranks, tmp_path, strategy):
    path = tmp_path / "cache.json"

    def body(job):
        def run():
            job.start()
            op = Op(favouring(3, 6), dynamic_tensor_specs=ROWS)
            with autotune(cache_path=path, strategy=strategy):
                pick = op.pick()
            return pick, files_in(tmp_path), len(read_cache(path)), op

        *first, _ = run()
        *second, op = run()
        return first, second, op.stats.samples, set(op.launches)

    state = [3, ["cache.json"], 12 if strategy == "independent" else 3]
    assert ranks.run(body) == [(state, state, 0, {3, -1})] * 4


def test_a_tuner_is_a_group_of_one_until_it_is_attached(ranks):
    def body(job):
        job.start_alone()
        with autotune(strategy="merge"):
            return Op(favouring(job.rank), f"op{job.rank}").pick()

    assert ranks.run(body) == [0, 1, 2, 3]
