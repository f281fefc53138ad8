"""Groups, devices, hosts and job sizes."""

import datetime
from unittest import mock

import pytest
import torch.distributed as dist

from disttune import autotune
from disttune.cache import read_cache
from disttune.serving import environment
from tests.ranks.scripted import ROWS, SHARED, STRICT, Op, all_reducing, error_of, failing_on, favouring, files_in


@pytest.mark.parametrize("strategy", SHARED)
def test_an_op_is_tuned_within_its_tensor_parallel_group(ranks, strategy):
    def body(job):
        job.start(tp_size=2, pp_size=2)
        op = Op(favouring(job.rank // 2, 8))
        with autotune(strategy=strategy):
            return op.pick(), op.entries()[0].evidence.ranks

    assert ranks.run(body) == [(0, [0, 1])] * 2 + [(1, [2, 3])] * 2


@pytest.mark.parametrize("attached", [True, False])
@pytest.mark.parametrize("strategy", ["merge", "parallel"])
def test_an_ops_own_group_cuts_across_the_tensor_parallel_ones(ranks, strategy, attached):
    def body(job):
        job.start(tp_size=2) if attached else job.start_alone()
        members = (job.rank % 2, job.rank % 2 + 2)
        # Each member's own favourite is bad on the other, and the group's differs from the other group's.
        costs = {job.rank % 2: 5, 1 - job.rank % 2: 9, 2: 1 if job.rank < 2 else 20, 3: 20 if job.rank < 2 else 1}
        op = Op(costs, comm=job.connect(members))
        with autotune(strategy=strategy):
            return op.pick(), op.stats.tuned_alone

    assert ranks.run(body) == [(0, 0), (1, 0), (0, 0), (1, 0)]


@pytest.mark.parametrize("strategy", STRICT)
def test_uneven_shards_share_a_pick_and_each_has_its_entry(ranks, tmp_path, strategy):
    def body(job):
        job.start()
        op = Op(favouring(job.rank) | {4: 5}, dynamic_tensor_specs=ROWS)
        with autotune(cache_path=tmp_path / "cache.json", strategy=strategy):
            return op.pick(columns=3 if job.rank < 3 else 2)

    assert ranks.run(body) == [0 if strategy == "broadcast" else 4] * 4
    assert sorted(entry.key.shapes[0][1] for entry in read_cache(tmp_path / "cache.json")) == [2, 2, 2, 3, 3, 3]


@pytest.mark.parametrize("strategy", SHARED)
def test_different_devices_share_a_pick_and_each_has_its_entry(ranks, tmp_path, strategy):
    path = tmp_path / "cache.json"

    def body(job):
        def run(model, tunes):
            job.start()
            op = Op(favouring(job.rank // 2) | {4: 5})
            environment.environment_of.cache_clear()
            with (
                mock.patch.object(environment, "_cpu_model", lambda: model),
                autotune(tunes, path, strategy=strategy),
            ):
                return op.pick(), op.stats.samples

        try:
            return run(f"model {job.rank // 2}", True)[0], run(f"model {job.rank % 2}", True), run("new", False)
        finally:
            environment.environment_of.cache_clear()

    pick = 0 if strategy == "broadcast" else 4
    assert ranks.run(body) == [(pick, (pick, 0), (-1, 0))] * 4
    assert [entry.environment.device for entry in read_cache(path)] == ["cpu: model 0", "cpu: model 1"]


@pytest.mark.parametrize("strategy", ["independent", "broadcast", "parallel"])
def test_a_collective_op_always_runs_as_merge_over_what_all_ranks_list(ranks, strategy):
    def body(job):
        job.start()
        op = all_reducing(job, favouring(0, 8), listed=range(job.rank == 1, 8), timeout_s=5)
        with autotune(strategy=strategy):
            return op.pick(), op.entries()[0].strategy, op.entries()[0].group_size, op.launches

    results = ranks.run(body)
    assert results == [(1, "merge", 4, results[0][3])] * 4
    assert set(results[0][3]) == {-1, *range(1, 8)}


def test_a_collective_op_with_no_common_tactic_takes_the_fallback(ranks):
    def body(job):
        job.start()
        op = all_reducing(job, favouring(0), listed=[job.rank])
        with autotune():
            return op.pick(), op.launches.total(), len(job.said("no tactic in common"))

    assert ranks.run(body) == [(-1, 0, 1)] * 4


def test_a_collective_op_on_its_own_group_is_tuned_and_served(ranks, tmp_path):
    def body(job):
        members, picks = (job.rank % 2, job.rank % 2 + 2), []
        for tunes in (True, True, False):
            job.start(tp_size=2)
            op = all_reducing(job, favouring(1), members, comm=job.connect(members))
            with autotune(tunes, tmp_path / "cache.json"):
                picks.append((op.pick(), op.stats.samples > 0))
        return picks

    assert ranks.run(body) == [[(1, True), (1, False), (1, False)]] * 4


def test_a_failure_inside_a_collective_launch_is_fatal_within_the_models_timeout(ranks):
    def body(job):
        job.start()
        group = dist.new_group(timeout=datetime.timedelta(seconds=20))
        group.set_timeout(datetime.timedelta(seconds=1))

        def reduce(tactic, x):
            if job.rank == 2:
                failing_on(0, 1)(tactic, x)
            dist.all_reduce(x.clone(), group=group)

        def tune():
            with autotune():
                Op(favouring(1, 2), hook=reduce, collective=True).pick()

        error = error_of(tune)
        job.barrier()
        dist.destroy_process_group(group)
        return error

    errors = ranks.run(body)
    assert all(error.startswith("DistributedError") and "'op'" in error for error in errors)
    assert "failed on rank 2" in errors[2]
    assert "is broken here" in errors[2]


@pytest.mark.parametrize("loaded_on", [(0,), (3,), (0, 1, 2, 3)])
def test_a_locally_loaded_collective_entry_waits_until_the_group_has_agreed(ranks, tmp_path, loaded_on):
    def body(job):
        job.start()
        with autotune(cache_path=tmp_path / "cache.json"):
            all_reducing(job, favouring(2)).pick()
        tuner = job.start()
        if job.rank in loaded_on:
            tuner.profiling_cache.load_cache(tmp_path / "cache.json", job.rank)
        op = all_reducing(job, favouring(1))
        before = op.pick()
        with autotune():
            inside = op.pick()
        return before, inside, op.pick(), op.stats.samples, dict(op.launches)

    results = ranks.run(body)
    assert results == [(-1, 2, 2, 0, results[0][4])] * 4
    assert set(results[0][4]) == {2, -1}


def test_a_collective_entry_that_one_member_rejects_is_tuned_again_by_all(ranks, tmp_path):
    def body(job):
        job.start()
        with autotune(cache_path=tmp_path / "cache.json"):
            all_reducing(job, favouring(2)).pick()
        job.start()
        op = all_reducing(job, favouring(1), listed=[0, 1, 3] if job.rank == 3 else None)
        with autotune(cache_path=tmp_path / "cache.json"):
            return op.pick(), op.launches

    results = ranks.run(body)
    assert results == [(1, results[0][1])] * 4


def test_hosts_need_no_shared_file_system(ranks, tmp_path):
    def body(job):
        job.start(pp_size=2)
        with autotune(cache_path=tmp_path / f"host{job.rank // 2}" / "cache.json", strategy="parallel"):
            return Op(favouring(1), f"stage{job.rank // 2}").pick()

    assert ranks.run(body) == [1] * 4
    assert [entry.key.op for entry in read_cache(tmp_path / "host0" / "cache.json")] == ["stage0", "stage1"]
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / "host0" / "cache.json"]


@pytest.mark.parametrize("tunes", [True, False])
def test_the_next_run_picks_up_a_journal_on_another_host(ranks, tmp_path, tunes):
    def body(job):
        path, name = tmp_path / f"host{job.rank // 2}" / "cache.json", f"stage{job.rank // 2}"

        def crash():
            with autotune(cache_path=path, strategy="merge"):
                Op(favouring(1 + job.rank // 2), name).pick()
                job.barrier()
                raise MemoryError

        job.start(pp_size=2)
        assert error_of(crash) == "MemoryError: "
        job.start(pp_size=2)
        left_behind = files_in(tmp_path / "host1")
        op = Op(favouring(0), name)
        with autotune(tunes, path, strategy="merge"):
            return op.pick(), op.stats.samples, len(left_behind)

    assert ranks.run(body) == [(1, 0, 1)] * 2 + [(2, 0, 1)] * 2
    if tunes:
        assert [entry.key.op for entry in read_cache(tmp_path / "host0" / "cache.json")] == ["stage0", "stage1"]
        assert files_in(tmp_path / "host1") == []


@pytest.mark.parametrize("size", [1, 2])
def test_a_cache_from_four_ranks_serves_fewer_except_for_collective_ops(ranks, tmp_path, size):
    def picks(job, tunes):
        job.start()
        with autotune(tunes, tmp_path / "cache.json"):
            local = [Op(favouring(2), name, distributed_tuning_strategy=name) for name in ("independent", *SHARED)]
            return [op.pick() for op in local], all_reducing(job, favouring(3)).pick()

    assert ranks.run(lambda job: picks(job, True)) == [([2] * 4, 3)] * 4
    assert ranks.run(lambda job: picks(job, False), size) == [([2] * 4, -1)] * size


@pytest.mark.parametrize("inner_strategy", SHARED)
@pytest.mark.parametrize("strategy", SHARED)
def test_ops_nested_in_tactics_end_with_one_pick(ranks, tmp_path, strategy, inner_strategy):
    def body(job):
        job.start()
        inner = Op(favouring(job.rank), "inner", distributed_tuning_strategy=inner_strategy)

        def call_inner(tactic, x):
            if tactic in (5, 6):  # so that only some ranks come across it
                inner.pick()

        outer = Op(favouring(0, 16), "outer", hook=call_inner)
        with autotune(cache_path=tmp_path / "cache.json", strategy=strategy):
            picks = outer.pick(), inner.pick()
        return *picks, inner.pick()

    results = ranks.run(body)
    saved = {entry.key.op: entry.tactic for entry in read_cache(tmp_path / "cache.json")}
    assert results == [(0, saved["inner"], saved["inner"])] * 4


@pytest.mark.parametrize("declared", [True, False])
def test_a_collective_op_inside_a_tactic_needs_a_collective_caller(ranks, declared):
    def body(job):
        job.start()
        inner, picks = all_reducing(job, favouring(2)), []
        outer = Op(favouring(1), hook=lambda tactic, x: inner([x], tactic=inner.pick()), collective=declared)

        def tune():
            with autotune(strategy="merge"):
                picks.extend([outer.pick(), inner.pick()])

        return error_of(tune), picks, inner.launches, job.warnings

    results = ranks.run(body)
    for error, picks, launches, warnings in results:
        assert launches == results[0][2]
        if declared:
            assert (error, picks) == (None, [1, 2])
        else:
            assert (error, picks) == (None, [-1, 2])
            assert "calls the collective op 'reduce'. To tune it, set collective=True" in warnings[0]
