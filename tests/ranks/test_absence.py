"""Ranks that are slow, late, stopped, gone or failing."""

import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest

from disttune import autotune
from disttune.cache import read_cache
from tests.ranks.scripted import SHARED, Op, error_of, favouring, files_in

TIMEOUT_S = 1.5


@pytest.mark.parametrize(("strategy", "slow_rank"), [("merge", 0), ("parallel", 2)])
def test_a_long_compilation_is_not_taken_for_death(ranks, strategy, slow_rank):
    def body(job):
        job.start(timeout_s=TIMEOUT_S, grace_s=20)

        def compile_once(tactic, x):
            if job.rank == slow_rank and op.launches.total() == 1:
                time.sleep(1.4 * TIMEOUT_S)

        op = Op(favouring(1), hook=compile_once)
        with autotune(strategy=strategy):
            return op.pick(), op.stats.tuned_alone

    assert ranks.run(body) == [(1, 0)] * 4


def test_a_later_pipeline_stage_is_not_taken_for_dead(ranks):
    def body(job):
        job.start(pp_size=2, timeout_s=TIMEOUT_S)
        with autotune(strategy="merge"):
            time.sleep(1.4 * TIMEOUT_S * (job.rank // 2))
            return Op(favouring(job.rank // 2), f"stage{job.rank // 2}").pick()

    assert ranks.run(body) == [0, 0, 1, 1]


@pytest.mark.parametrize(("strategy", "stopped"), [("merge", 3), ("parallel", 1)])
def test_a_stopped_rank_is_named_on_every_other(ranks, strategy, stopped):
    def body(job):
        job.start(timeout_s=TIMEOUT_S, grace_s=20)
        pid = job.comm.broadcast(os.getpid(), root=stopped)

        def stop_once(tactic, x):
            if job.rank == stopped and op.launches.total() == 2:
                os.kill(pid, signal.SIGSTOP)

        def tune():
            with autotune(strategy=strategy):
                op.pick()

        op = Op(favouring(1), hook=stop_once)
        try:
            return error_of(tune)
        finally:
            if job.rank == 0:
                os.kill(pid, signal.SIGCONT)

    for error in ranks.run(body):
        assert error.startswith("DistributedError: timed out")
        assert "tuning 'op'" in error
        assert f"rank {stopped}: no answer for 1.5 s (stopped, gone or unreachable" in error


def test_a_strict_op_names_a_rank_that_is_alive_but_never_comes(ranks):
    def body(job):
        job.start(timeout_s=TIMEOUT_S)

        def tune():
            with autotune(strategy="broadcast"):
                job.barrier() if job.rank == 1 else Op(favouring(1)).pick()

        error = error_of(tune)
        if job.rank != 1:
            job.barrier()
        return error

    for error in ranks.run(body):
        assert error.startswith("DistributedError: timed out")
        assert "tuning 'op'" in error
        assert "rank 1: alive, but didn't come" in error


def test_an_absent_rank_costs_the_grace_period_once(ranks):
    def body(job):
        job.start(grace_s=1)
        ops = [Op(favouring(1), f"op{n}") for n in range(6)]
        with autotune(strategy="parallel"):
            picks = [op.pick() for op in ops] if job.rank == 0 else None
            job.barrier()  # the absent rank sits in one of the model's collectives
        return picks, [op.stats.tuned_alone for op in ops], job.said("didn't come")

    (picks, alone, said), _ = ranks.run(body, 2)
    waits_s = [float(warning.split("rank 1 didn't come within ")[1].split()[0]) for warning in said]
    assert (picks, alone) == ([1] * 6, [1] * 6)
    assert waits_s[0] >= 1
    assert sorted(waits_s)[3] < 1  # the median, since a loaded machine may hold up any one of them


def test_by_default_no_rank_waits_and_those_that_come_later_take_the_pick(ranks):
    def body(job):
        job.start(grace_s=None)
        op = Op(favouring(job.rank))
        with autotune(strategy="parallel"):
            if job.rank == 0:
                op.pick()
            job.barrier()  # the others sit in one of the model's collectives
            return op.pick(), op.stats.samples > 0, op.launches[0] > 0, job.warnings

    assert ranks.run(body) == [(0, rank == 0, True, []) for rank in range(4)]


@pytest.mark.parametrize("first", [0, 1])
def test_a_rank_that_comes_while_candidates_compile_takes_some(ranks, tmp_path, first):
    def wait_for(name):
        while not (tmp_path / name).exists():
            time.sleep(0.005)

    def body(job):
        job.start(grace_s=None)

        def compile_until_both_do(tactic, x):
            (tmp_path / str(job.rank)).touch()
            wait_for(str(1 - job.rank))

        op = Op(favouring(7, 12), hook=compile_until_both_do)
        with autotune(strategy="parallel"):
            if job.rank != first:
                wait_for(str(first))
            return op.pick(), op.entries()[0].evidence.ranks

    assert ranks.run(body, 2) == [(7, [0, 1])] * 2


def test_calls_that_depend_on_the_data_all_get_a_pick(ranks, tmp_path):
    experts = ["abc", "ca", "", "bbdca"]

    def body(job):
        job.start(grace_s=0.3)
        with autotune(cache_path=tmp_path / "cache.json", strategy="parallel"):
            return [Op(favouring("abcd".index(name)), name).pick() for name in experts[job.rank]]

    assert ranks.run(body) == [["abcd".index(name) for name in names] for names in experts]
    assert [entry.key.op for entry in read_cache(tmp_path / "cache.json")] == list("abcd")
    assert files_in(tmp_path) == ["cache.json"]


@pytest.mark.parametrize("failing", [0, 2])
@pytest.mark.parametrize("strategy", ["independent", *SHARED])
def test_an_exception_on_one_rank_raises_on_all_and_saves_the_finished_entries(ranks, tmp_path, strategy, failing):
    path = tmp_path / "cache.json"

    def body(job):
        job.start()

        def tune():
            with autotune(cache_path=path, strategy=strategy):
                Op(favouring(1), "finished").pick()
                job.barrier()
                if job.rank == failing:
                    raise ValueError("bad batch")
                Op(favouring(2), "next").pick()

        error = error_of(tune)
        job.barrier()
        finished = Op(favouring(3), "finished")
        saved = {entry.key.op for entry in read_cache(path)}
        job.start()
        with autotune(cache_path=path, strategy=strategy):
            return error, "finished" in saved, finished.pick(), finished.stats.samples

    for rank, (error, *rerun) in enumerate(ranks.run(body)):
        blame = "" if rank == failing else f"DistributedError: rank {failing} failed while inside autotune(): "
        assert error == f"{blame}ValueError: bad batch"
        assert rerun == [True, 1, 0]
    assert files_in(tmp_path) == ["cache.json"]


@pytest.mark.parametrize("interrupted", [0, 3])
def test_ctrl_c_in_a_launch_raises_on_all_and_the_next_context_works(ranks, interrupted):
    def body(job):
        job.start()

        def interrupt(tactic, x):
            raise KeyboardInterrupt

        def tune():
            with autotune(strategy="parallel"):
                Op(favouring(1, 12), hook=interrupt if job.rank == interrupted else None).pick()

        error = error_of(tune)
        with autotune(strategy="parallel"):
            return error, Op(favouring(2, 12)).pick()

    for rank, (error, pick) in enumerate(ranks.run(body)):
        blame = f"DistributedError: rank {interrupted} failed while tuning 'op': KeyboardInterrupt"
        assert (error, pick) == ("KeyboardInterrupt: " if rank == interrupted else blame, 2)


def test_leaving_by_an_exception_never_waits(ranks):
    def body(job):
        job.start()

        def tune():
            with autotune(strategy="merge"):
                if job.rank == 0:
                    raise ValueError("bad batch")
                job.barrier()  # which rank 0 reaches only once it is out

        error = error_of(tune)
        if job.rank == 0:
            job.barrier()
        return error

    assert all(error.endswith("ValueError: bad batch") for error in ranks.run(body))


@pytest.mark.parametrize("moment", ["entering", "leaving"])
def test_a_file_that_rank_0_cant_write_raises_on_all(ranks, tmp_path, moment):
    path = tmp_path / "cache.json"
    if moment == "entering":
        path.mkdir()

    def body(job):
        job.start()

        def tune():
            with autotune(cache_path=path, strategy="merge"):
                Op(favouring(1)).pick()
                if job.rank == 0:
                    path.unlink(missing_ok=True)
                    path.mkdir()

        return error_of(tune)

    assert all("is a folder" in error for error in ranks.run(body))


def test_only_rank_0_opens_the_file(ranks, tmp_path):
    path = tmp_path / "cache.json"

    def body(job):
        with (
            mock.patch.object(Path, "open", autospec=True, side_effect=Path.open) as opened,
            mock.patch("os.replace", wraps=os.replace) as replaced,
        ):
            for tunes in (True, True, False):
                job.start(pp_size=2)
                with autotune(tunes, path, strategy="parallel"):
                    assert Op(favouring(1), f"stage{job.rank // 2}").pick() == 1
        return any(call.args[0] == path for call in opened.call_args_list), replaced.called

    assert ranks.run(body) == [(True, True)] + [(False, False)] * 3
