"""Ranks that tuned a bucket alone, though their strategy is a shared one, leave the block with one pick."""

from unittest import mock

import pytest
import torch

from disttune import autotune
from disttune.cache import read_cache
from disttune.selection.open_miss import OpenMiss
from tests.ranks.scripted import ROWS, Op, failing_on, favouring


def out_of_touch():
    """As if no rank's entries reached the others in time."""
    return mock.patch.object(OpenMiss, "_without_offers", lambda self, buckets: buckets)


def one_by_one(job, op, path=None, callers=None):
    """No rank comes while another waits, so each tunes alone. Returns the pick in the block, and the one after it."""
    job.start(grace_s=0.1)
    inside = None
    with out_of_touch(), autotune(cache_path=path, strategy="parallel"):
        for rank in job.members if callers is None else callers:
            if rank == job.rank:
                inside = op.pick()
            job.barrier()
    return inside, op.pick()


def test_the_first_pick_is_served_by_all_and_saved(ranks, tmp_path):
    favourites, path = [2, 1, 1, 3], tmp_path / "cache.json"

    def body(job):
        op = Op(favouring(favourites[job.rank]), dynamic_tensor_specs=ROWS)
        picks = *one_by_one(job, op, path), op.pick(8)
        job.start()
        with autotune(cache_path=path, strategy="parallel"):
            return picks, op.pick(), op.stats.samples

    assert ranks.run(body) == [((own, 2, 2), 2, 0) for own in favourites]
    assert [entry.tactic for entry in read_cache(path)] == [2] * 3


@pytest.mark.parametrize("flaw", ["raises", "is wrong", "isn't listed"])
def test_no_rank_is_handed_a_pick_that_it_knows_better_than(ranks, flaw):
    def body(job):
        if job.rank != 0:
            return one_by_one(job, Op(favouring(3)))
        hook = {"raises": failing_on(3), "is wrong": lambda tactic, x: x + 2 if tactic == 3 else None}.get(flaw)
        return one_by_one(job, Op(favouring(3), hook=hook, listed=None if hook else [0, 1]))

    after = -1 if flaw == "isn't listed" else 0
    assert ranks.run(body) == [(0, after)] + [(3, after)] * 3


def test_a_pick_that_is_wrong_on_a_rank_whose_own_race_never_checked_it_is_served_by_none(ranks):
    def body(job):
        if job.rank != 3:
            return one_by_one(job, Op(favouring(3)))
        return one_by_one(job, Op(favouring(1), hook=lambda tactic, x: x + 2 if tactic == 3 else None))

    assert ranks.run(body) == [(3, -1)] * 3 + [(1, -1)]


@pytest.mark.parametrize("obstacle", ["each fails on the other", "one couldn't tune"])
def test_without_a_pick_that_works_on_all_the_default_runs_and_nothing_is_saved(ranks, tmp_path, obstacle):
    def body(job):
        def no_room(inputs):
            raise torch.OutOfMemoryError

        if obstacle == "each fails on the other":
            op = Op(favouring(job.rank), hook=failing_on(1 - job.rank))
        else:
            op = Op(favouring(0), inputs_pre_hook=no_room if job.rank else None)
        return one_by_one(job, op, tmp_path / "cache.json")[1], len(job.said("runs its default"))

    assert ranks.run(body, 2) == [(-1, 1), (-1, int(obstacle == "each fails on the other"))]
    assert not read_cache(tmp_path / "cache.json")


def test_a_rank_that_never_called_takes_the_pick_and_checks_it_when_it_next_tunes(ranks):
    def body(job):
        op = Op(favouring(2))
        _, served = one_by_one(job, op, callers=[0])
        op.launches.clear()
        with autotune(strategy="parallel"):
            return served, op.pick(), op.launches[2] > 0 or job.rank == 0

    assert ranks.run(body, 2) == [(2, 2, True)] * 2


def test_an_op_inside_an_independent_one_has_one_pick_and_the_outer_keeps_its_own(ranks):
    def body(job):
        job.start()
        inner = Op(favouring(job.rank), "inner", distributed_tuning_strategy="parallel")
        outer = Op(favouring(job.rank), "outer", hook=lambda tactic, x: inner([x], tactic=inner.pick()))
        with autotune(strategy="independent"):
            outer.pick()
        return outer.pick(), inner.pick()

    results = ranks.run(body)
    assert results == [(rank, results[0][1]) for rank in range(4)] and results[0][1] != -1


def test_each_group_keeps_to_its_own_pick(ranks):
    def body(job):
        job.start(tp_size=2, grace_s=0.1)
        op = Op(favouring(job.rank), f"stage {job.rank // 2}")
        with out_of_touch(), autotune(strategy="parallel"):
            for rank in job.members:
                if rank == job.rank:
                    op.pick()
                job.barrier()
        return op.pick(), len(Op({}, f"stage {1 - job.rank // 2}").entries())

    assert ranks.run(body) == [(0, 0), (0, 0), (2, 0), (2, 0)]


def test_a_group_outside_the_job_keeps_the_default_if_it_doesnt_meet(ranks):
    def body(job):
        job.start_alone()
        op = Op(favouring(job.rank), comm=job.connect(grace_s=0.1))
        with autotune(strategy="parallel"):
            for rank in job.members:
                if rank == job.rank:
                    op.pick()
                job.barrier()
        return op.pick(), len(job.said("its own group didn't meet"))

    assert ranks.run(body, 2) == [(-1, 1)] * 2
