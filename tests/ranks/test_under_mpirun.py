"""Every rank runs these, through the public set-up: `mpirun -n 2 python -m pytest --with-mpi -m mpi`."""

from pathlib import Path

import pytest

import disttune
from disttune.cache import read_cache
from tests.ranks.scripted import SHARED, Op, favouring, files_in, scripted_timer

pytestmark = pytest.mark.mpi(min_size=2)


@pytest.fixture
def comm():
    comm = disttune.init(timeout_s=60, grace_s=30)
    disttune.AutoTuner.get().clear_cache()
    disttune.AutoTuner.get().reset_statistics()
    with scripted_timer():
        yield comm


def test_init_joins_the_ranks_of_the_launcher_once(comm):
    from mpi4py import MPI

    assert isinstance(comm, disttune.MPIDist)
    assert (comm.rank, comm.world_size) == (MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size())
    assert comm.allgather(comm.rank) == list(range(comm.world_size))
    assert disttune.init() is comm


@pytest.mark.parametrize("strategy", SHARED)
def test_all_ranks_get_one_pick_and_one_file_and_a_second_run_times_nothing(comm, tmp_path, strategy):
    path, tuner = Path(comm.broadcast(tmp_path)) / "cache.json", disttune.AutoTuner.get()
    op, runs = Op(favouring(comm.rank, 12) | {12: 5}), []
    for _ in range(2):
        tuner.clear_cache()
        tuner.reset_statistics()
        with disttune.autotune(cache_path=path, strategy=strategy):
            runs.append(op.pick())
    pick = 0 if strategy == "broadcast" else 12
    assert comm.allgather(runs) == [[pick, pick]] * comm.world_size
    assert op.stats.samples == 0
    assert [entry.tactic for entry in read_cache(path)] == [pick]
    assert files_in(path.parent) == ["cache.json"]


def test_ranks_that_disagree_on_a_strict_op_all_raise(comm):
    with pytest.raises(disttune.DistributedError, match="rank 0: tuning 'op0'"), disttune.autotune(strategy="merge"):
        Op(favouring(1), f"op{min(comm.rank, 1)}").pick()


def test_an_exception_on_one_rank_is_raised_on_all(comm):
    expected = ValueError if comm.rank == 1 else disttune.DistributedError
    with pytest.raises(expected, match="bad batch"), disttune.autotune(strategy="parallel"):
        if comm.rank == 1:
            raise ValueError("bad batch")
        Op(favouring(1)).pick()
