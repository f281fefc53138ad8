"""What goes wrong between the ranks of other tuners."""

import time
from unittest import mock

import pytest
import torch

from disttune import autotune
from disttune.cache import read_cache
from tests.ranks.scripted import ROWS, SHARED, Op, error_of, failing_on, favouring, files_in


@pytest.mark.parametrize("strategy", ["independent", *SHARED])
def test_keys_differ_by_rank_and_a_restart_hits_everywhere_and_times_nothing(ranks, tmp_path, strategy):
    def body(job):
        for _ in range(2):
            job.start()
            op = Op(favouring(2))
            with autotune(cache_path=tmp_path / "cache.json", strategy=strategy):
                pick = op.pick(columns=2 + job.rank)
        return pick, op.stats.hits, op.stats.misses, op.stats.samples

    assert ranks.run(body) == [(2, 1, 0, 0)] * 4


@pytest.mark.parametrize("holder", [0, 2])
@pytest.mark.parametrize("strategy", SHARED)
def test_only_one_rank_has_the_entry_in_memory_and_all_finish_with_one_pick(ranks, tmp_path, strategy, holder):
    def body(job):
        if job.rank == holder:
            job.start_alone()
            with autotune(cache_path=tmp_path / "own.json", strategy=strategy):
                Op(favouring(3)).pick()
        tuner = job.start()
        if job.rank == holder:
            tuner.profiling_cache.load_cache(tmp_path / "own.json")
        op = Op(favouring(1))
        with autotune(strategy=strategy):
            return op.pick(), op.stats.tuned_alone

    assert ranks.run(body) == [(3, 0)] * 4


@pytest.mark.parametrize("strategy", ["broadcast", "merge"])
def test_only_one_rank_keeps_the_entry_inside_the_context_and_all_finish_with_one_pick(ranks, strategy):
    def body(job):
        tuner = job.start()
        with autotune(strategy=strategy):
            Op(favouring(3)).pick()
            if job.rank != 2:
                tuner.clear_cache()
            return Op(favouring(1)).pick()

    assert ranks.run(body) in ([1] * 4, [3] * 4)


@pytest.mark.parametrize("strategy", SHARED)
def test_pipeline_stages_tune_their_ops_without_waiting_for_each_other(ranks, tmp_path, strategy):
    path = tmp_path / "cache.json"

    def body(job):
        job.start(tp_size=2, pp_size=2)
        stage = job.rank // 2
        op = Op(favouring(stage + 1), f"stage{stage}")
        with autotune(cache_path=path, strategy=strategy):
            # The second stage starts only when the first has its picks, as in a real pipeline.
            if stage == 1:
                job.barrier()
            pick = op.pick()
            if stage == 0:
                job.barrier()
        return pick, op.entries()[0].evidence.ranks

    assert ranks.run(body) == [(1, [0, 1])] * 2 + [(2, [2, 3])] * 2
    assert sorted((entry.key.op, entry.tactic) for entry in read_cache(path)) == [("stage0", 1), ("stage1", 2)]
    assert files_in(tmp_path) == ["cache.json"]


@pytest.mark.parametrize("odd_one", [0, 3])
@pytest.mark.parametrize("instead", [None, "other"])
def test_one_rank_skips_the_op_or_calls_another_and_parallel_goes_on_without_it(ranks, tmp_path, odd_one, instead):
    def body(job):
        job.start()
        name = instead if job.rank == odd_one else "op"
        with autotune(cache_path=tmp_path / "cache.json", strategy="parallel"):
            if name is None:
                return None
            op = Op(favouring(2), name)
            pick, raced_by = op.pick(), op.entries()[0].evidence.ranks
            return pick, odd_one in raced_by, len(job.said("without its whole group"))

    expected = [None if (rank, instead) == (odd_one, None) else (2, rank == odd_one, 1) for rank in range(4)]
    assert ranks.run(body) == expected
    assert {entry.key.op for entry in read_cache(tmp_path / "cache.json")} == {"op", instead} - {None}


@pytest.mark.parametrize("odd_one", [0, 3])
@pytest.mark.parametrize("instead", [None, "other"])
def test_one_rank_skips_the_op_or_calls_another_and_merge_names_ranks_and_ops(ranks, odd_one, instead):
    def body(job):
        job.start()

        def tune():
            with autotune(strategy="merge"):
                if name := instead if job.rank == odd_one else "op":
                    Op(favouring(2), name).pick()

        return error_of(tune)

    for error in ranks.run(body):
        assert error.startswith("DistributedError")
        assert "tuning 'op'" in error
        assert f"rank {odd_one}: {'tuning ' + repr(instead) if instead else 'left autotune()'}" in error


@pytest.mark.parametrize("budget_s", [None, 0.05])
def test_tactics_all_reduce_and_one_clock_is_ten_times_slower_yet_launch_counts_are_equal(ranks, budget_s):
    def body(job):
        job.start()
        # Short enough on the other ranks that a timer of their own would repeat the launch.
        costs = {tactic: cost * (0.2 if job.rank == 1 else 0.02) for tactic, cost in favouring(2).items()}
        op = Op(costs, hook=lambda tactic, x: job.all_reduce(x.clone()), collective=True)
        with autotune(budget_s=budget_s):
            return op.pick(), op.launches

    results = ranks.run(body)
    assert results == [results[0]] * 4
    assert budget_s or results[0][0] == 2


def test_serving_starts_and_only_rank_0s_host_has_the_file(ranks, tmp_path):
    def body(job):
        path = tmp_path / f"host{job.rank}" / "cache.json"
        if job.rank == 0:
            job.start_alone()
            with autotune(cache_path=path, strategy="parallel"):
                Op(favouring(2), dynamic_tensor_specs=ROWS).pick()
        job.start()
        with autotune(False, path, strict=True):
            return [Op({}, dynamic_tensor_specs=ROWS).pick(rows) for rows in (2, 4, 8)], job.warnings

    assert ranks.run(body) == [([2, 2, 2], [])] * 4
    assert files_in(tmp_path) == ["host0"]


@pytest.mark.parametrize("strategy", ["merge", "parallel"])
def test_ranks_time_two_tactics_in_opposite_order_and_the_maximum_decides(ranks, strategy):
    def body(job):
        job.start()
        # "a" is better on three ranks, by the mean, and by the minimum.
        with autotune(strategy=strategy):
            return Op({"a": 12, "b": 8} if job.rank == 2 else {"a": 1, "b": 9}).pick()

    assert ranks.run(body) == ["b"] * 4


@pytest.mark.parametrize("stage", ["inputs", "listing", "preparing"])
@pytest.mark.parametrize("strategy", SHARED)
def test_setting_up_raises_on_one_rank_and_all_take_the_fallback_until_the_next_start(ranks, tmp_path, strategy, stage):
    def body(job):
        def run(broken):
            def reach(here, result=None):
                if broken and here == stage:
                    raise torch.OutOfMemoryError("no room")
                return result

            class Fragile(Op):
                def get_valid_tactics(self, inputs, profile):
                    return reach("listing", self.listed)

                def forward(self, inputs, *, tactic=-1, do_preparation=False):
                    return reach("preparing") if do_preparation else super().forward(inputs, tactic=tactic)

            job.start()
            op = Fragile(favouring(2), dynamic_tensor_specs=ROWS, inputs_pre_hook=lambda xs: reach("inputs", xs))
            with autotune(cache_path=tmp_path / "cache.json", strategy=strategy):
                return [op.pick(), op.pick(), op.pick(rows=8)], list(job.warnings)

        return run(broken=job.rank == 2), run(broken=False)

    for (picks, warnings), next_start in ranks.run(body):
        assert picks == [-1] * 3
        assert len(warnings) == 1
        assert "no room" in warnings[0]
        assert "rank 2" in warnings[0]
        assert next_start == ([2] * 3, [])


@pytest.mark.parametrize("flaw", ["raises", "is wrong"])
@pytest.mark.parametrize("strategy", SHARED)
def test_the_fastest_tactic_fails_on_one_rank_only_and_wins_nowhere(ranks, strategy, flaw):
    def body(job):
        job.start()
        hook = failing_on(4) if flaw == "raises" else lambda tactic, x: x + 2 if tactic == 4 else None
        op = Op(favouring(4, 12) | {8: 5}, hook=hook if job.rank == 3 else None)
        with autotune(strategy=strategy):
            pick = op.pick()
        return pick, [(failure.tactic, failure.rank) for failure in op.entries()[0].evidence.failures]

    assert ranks.run(body) == [(8, [(4, 3)])] * 4


def test_ranks_that_all_use_the_queue_launch_every_candidate_and_agree(ranks):
    def body(job):
        job.start()
        op = Op(favouring(17, 40))
        with mock.patch("disttune.selection.scheduler.SLOW_LAUNCH_S", -1), autotune(strategy="parallel"):
            return op.pick(), set(op.launches) - {-1}

    picks, launched = zip(*ranks.run(body), strict=True)
    assert picks == (17,) * 4 and set().union(*launched) == set(range(40))
    assert sum(map(len, launched)) == 40 + 3 * 3


@pytest.mark.parametrize("strategy", ["merge", "parallel"])
def test_200_slow_compilations_and_a_budget_of_2_s_give_a_usable_pick_on_all_ranks(ranks, strategy):
    compile_s = 0.25

    def body(job):
        job.start()
        op = Op(favouring(199, 200), hook=lambda tactic, x: time.sleep(compile_s * (op.launches[tactic] == 1)))
        with autotune(strategy=strategy, budget_s=2):
            pick = op.pick()
        return pick, op.launches[pick] > 0, op.entries()[0].complete, len(job.said("budget")), len(op.launches)

    results = ranks.run(body)
    assert results[0][0] in range(200)
    for *outcome, compiled in results:
        assert outcome == [results[0][0], True, False, 1]
        assert compiled <= 2 / compile_s + 3  # the one under way at the end, the winner, and the reference
