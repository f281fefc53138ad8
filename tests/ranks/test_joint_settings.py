"""Arguments of `autotune` that differ between ranks."""

import pytest

from disttune import autotune
from disttune.cache import read_cache
from tests.ranks.scripted import ROWS, SHARED, Op, error_of, favouring

pytestmark = pytest.mark.parametrize("strategy", SHARED)


def test_the_smallest_budget_holds_for_all_and_a_later_run_finishes(ranks, tmp_path, strategy):
    def body(job):
        def run(budget_s):
            job.start()
            op = Op(favouring(2))
            with autotune(cache_path=tmp_path / "cache.json", strategy=strategy, budget_s=budget_s):
                return op.pick(), len(job.said("budget"))

        return run(0 if job.rank == 3 else 1000), run(None)

    assert ranks.run(body) == [((-1, 1), (2, 0))] * 4


def test_an_op_that_one_rank_skips_is_skipped_by_all(ranks, strategy):
    def body(job):
        job.start()
        skipped, kept = Op(favouring(1), "skipped"), Op(favouring(2), "kept")
        with autotune(strategy=strategy, skip_ops=["skipped"] if job.rank == 2 else ()):
            return skipped.pick(), skipped.launches.total(), kept.pick(), kept.stats.tuned_alone

    assert ranks.run(body) == [(-1, 0, 2, 0)] * 4


def test_all_ranks_tune_every_ranks_buckets(ranks, tmp_path, strategy):
    def body(job):
        job.start()
        op = Op(favouring(2), dynamic_tensor_specs=ROWS)
        buckets = [None, (3,), (3, 12), (6,)][job.rank]
        with autotune(cache_path=tmp_path / "cache.json", strategy=strategy, tuning_buckets=buckets):
            op.pick(rows=5)
        return [op.pick(rows) for rows in (1, 5, 11)], op.stats.tuned_alone

    assert ranks.run(body) == [([2, 2, 2], 0)] * 4
    assert [entry.key.shapes[0][0] for entry in read_cache(tmp_path / "cache.json")] == [3, 6, 12]


def test_one_ranks_wish_to_retune_holds_for_all(ranks, tmp_path, strategy):
    def body(job):
        def run(best, retune):
            job.start()
            op = Op(favouring(best))
            with autotune(cache_path=tmp_path / "cache.json", strategy=strategy, retune=retune):
                return op.pick(), op.pick(), op.stats.tuned

        return run(1, False), run(2, job.rank == 1), run(3, False)

    assert ranks.run(body) == [((1, 1, 1), (2, 2, 1), (2, 2, 0))] * 4


def test_different_strategies_are_refused_on_all_ranks(ranks, strategy):
    def body(job):
        job.start()
        return error_of(autotune(strategy="independent" if job.rank == 1 else strategy).__enter__)

    for error in ranks.run(body):
        assert error.startswith("DistributedError")
        assert "rank 1: strategy=INDEPENDENT" in error
