"""`rank_pool` as a user's tests meet it. tests/test_install.py runs it in a project of its own."""

import os
import sys
import time
import unittest
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import disttune
from disttune.testing import RankError, RankPool
from tests.cli.job.commands import assert_gone
from tests.launch.jobs import run
from tests.ranks.scripted import error_of

on_both = pytest.mark.parametrize(
    "kind",
    [
        pytest.param("MPIDist", marks=pytest.mark.ranks(2)),
        pytest.param("TorchDist", marks=pytest.mark.ranks(2, backend="gloo")),
    ],
)


@disttune.tunable(["plain", "twin"], name="double")
def double(x, *, tactic):
    return x * 2


def tune():
    comm = disttune.init()
    before = len(disttune.AutoTuner.get().profiling_cache.get_specific_custom_op("double"))
    with disttune.autotune():
        double(torch.randn(4))
    return type(comm).__name__, comm.allgather(comm.rank), before


@on_both
def test_ranks_are_reused_with_a_new_tuner_and_the_tests_surroundings(rank_pool, kind, tmp_path, monkeypatch, capsys):
    pids = rank_pool.run(os.getpid)
    assert rank_pool.run(tune) == [(kind, [0, 1], 0)] * 2
    assert rank_pool.run(tune) == [(kind, [0, 1], 1)] * 2
    rank_pool.run(lambda: dist.is_initialized() and dist.destroy_process_group())
    rank_pool.reset()  # as the fixture does after each test
    assert rank_pool.run(tune) == [(kind, [0, 1], 0)] * 2

    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        patch.setenv("COLOUR", "red")
        assert rank_pool.run(lambda: (os.getcwd(), os.getenv("COLOUR"))) == [(str(tmp_path), "red")] * 2
    assert rank_pool.run(lambda: os.getenv("COLOUR")) == [None, None]

    capsys.readouterr()
    x = torch.ones(1 << 20)
    results = rank_pool.run(lambda k, *, by: print("hello") or (x * (disttune.init().rank + k) * by), 1, by=2)
    assert [result.mean().item() for result in results] == [2, 4]
    assert capsys.readouterr().out == "[rank 0] hello\n[rank 1] hello\n"
    assert rank_pool.run(os.getpid) == pids


@pytest.mark.ranks(2, backend="gloo")
def test_a_lambda_may_name_torchs_ops_and_backends(rank_pool):
    x, add = torch.ones(1, 4), torch.ops.aten.add
    assert rank_pool.run(lambda: disttune.ops.linear(x, torch.ones(2, 4)).tolist()) == [[[4, 4]]] * 2
    assert rank_pool.run(lambda: torch.ops.aten.sum(add(x, 1)).item()) == [8] * 2
    assert rank_pool.run(lambda: torch.backends.cudnn.benchmark) == [False] * 2


@on_both
def test_a_failure_is_raised_while_the_others_wait_and_the_next_run_works(rank_pool, kind):
    def fail_before_the_block():
        if disttune.init().rank == 1:
            os.write(2, b"said before\n")
            raise ValueError("a bad shape")
        tune()

    pids = rank_pool.run(os.getpid)
    with pytest.raises(RankError) as raised:
        rank_pool.run(fail_before_the_block)
    message = str(raised.value)
    assert message.startswith("rank 1 raised ValueError: a bad shape\n\nTraceback")
    assert 'in fail_before_the_block\n    raise ValueError("a bad shape")' in message
    assert "rank 0 had to be stopped" in message and "Output of rank 1:\nsaid before" in message
    assert_gone(pids)
    assert rank_pool.run(tune) == [(kind, [0, 1], 0)] * 2


@pytest.mark.ranks(2, backend="gloo")
def test_a_hang_shows_where_it_is(rank_pool):
    def wait_in_vain():
        if dist.get_rank() == 1:
            dist.barrier()

    rank_pool.run(int)
    rank_pool.timeout_s = 1
    with pytest.raises(RankError, match=r"(?s)^rank 1 didn't finish within timeout_s, 1 s.* in wait_in_vain"):
        rank_pool.run(wait_in_vain)


def test_a_crash_ends_only_the_pool(rank_pool):
    with pytest.raises(RankError, match=r"(?s)rank 1 died.*Output of rank 1:\nFatal Python error: Aborted"):
        rank_pool.run(lambda: os.abort() if disttune.init().rank else time.sleep(60))


@pytest.mark.ranks(1, backend="gloo")
def test_a_rank_that_dies_between_tests_is_replaced(rank_pool):
    (pid,) = rank_pool.run(os.getpid)
    os.kill(pid, 9)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    rank_pool.reset()
    assert rank_pool.run(os.getpid) != [pid]


@pytest.mark.ranks(1, backend="gloo")
def test_a_rank_can_skip_the_test(rank_pool):
    with pytest.raises(unittest.SkipTest, match="no such library"):
        rank_pool.run(pytest.importorskip, "absent", reason="no such library")


def test_ranks_that_cant_start_say_why(monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", "/absent/libmpi.so")
    with pytest.raises(RankError, match=r"(?s)the mpi ranks didn't start.*needs mpi4py and an MPI library"):
        RankPool(2, "mpi").run(int)


def test_ranks_that_init_again_get_past_the_steps_that_one_has_missed(ranks):
    """As on a pool of the user's own, whose processes outlive a failure."""

    def body(job):
        job.start(timeout_s=0.5)
        with mock.patch("disttune.tuner.fronts._communicator", job.comm):
            if job.rank == 0:
                for step in (disttune.autotune().__enter__, job.comm.barrier):
                    assert "timed out" in error_of(step)
            job.barrier()
            job.comm.mailbox.timeout_s = 30
            return tune()[1]

    assert ranks.run(body, 2) == [[0, 1]] * 2


@pytest.mark.parametrize("arguments", [(0, "mpi"), (2, "nccl"), (2, "gloo", 0)])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match=r"size|backend|timeout_s"):
        RankPool(*arguments)


def test_the_plugin_imports_nothing_heavy():
    code = "import sys, disttune.testing.plugin; print({'torch', 'mpi4py', 'numpy', 'triton'} & set(sys.modules))"
    assert run([sys.executable, "-c", code]) == "set()\n"
