import copy
import os
import pickle
import sys
from unittest import mock

import pytest
import torch

import disttune
from disttune.tuner import fronts
from tests.comm.test_launcher import MPICH, OPEN_MPI, SRUN
from tests.launch.jobs import environment


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch):
    monkeypatch.setattr(fronts, "_communicator", None)
    monkeypatch.setattr(disttune.AutoTuner, "_instance", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with mock.patch.dict(os.environ, environment(), clear=True):
        yield


def library_that_sees_one_rank(vendor):
    mpi = mock.Mock(**{"COMM_WORLD.Get_rank.return_value": 0, "COMM_WORLD.Get_size.return_value": 1})
    mpi.get_vendor.return_value = vendor, (5, 0, 0)
    return mock.patch("disttune.comm.bootstrap.load_mpi", return_value=mpi)


def test_without_a_launcher_it_gives_a_group_of_one_and_the_same_one_again():
    comm = disttune.init()
    comm.barrier()
    assert (comm.rank, comm.world_size, comm.broadcast("x"), comm.allgather("x")) == (0, 1, "x", ["x"])
    assert comm.allreduce_max([1, 2]).tolist() == [1, 2]
    assert disttune.init() is comm


def test_autotune_never_calls_it():
    os.environ.update(MPICH)
    with mock.patch.object(fronts, "connect") as connect, disttune.autotune(strategy="merge"):
        assert disttune.AutoTuner.get().is_tuning_mode
    assert not connect.called


@pytest.mark.parametrize(("env", "launcher", "vendor"), [(OPEN_MPI, "Open MPI", "MPICH"), (MPICH, "MPICH", "Open MPI")])
def test_one_mpis_launcher_with_anothers_library_is_refused(env, launcher, vendor):
    os.environ.update(env)
    message = rf"{launcher} started 8 ranks, but the MPI library \({vendor}\) sees only this one: use the mpirun"
    with library_that_sees_one_rank(vendor), pytest.raises(disttune.DistributedError, match=message):
        disttune.init()


def test_the_mpi_back_end_is_refused_under_a_launcher_that_mpi_cant_see():
    os.environ.update(SRUN)
    with library_that_sees_one_rank("MPICH"), pytest.raises(disttune.DistributedError, match="use the gloo or nccl"):
        disttune.init("mpi")


def test_a_missing_mpi4py_names_the_extra(monkeypatch):
    os.environ.update(MPICH)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(disttune.DistributedError, match="'mpi' extra"):
        disttune.init()


def test_ranks_with_nowhere_to_meet_are_told_what_to_set():
    os.environ.update(RANK="1", WORLD_SIZE="2")
    with pytest.raises(disttune.DistributedError, match="set MASTER_ADDR and MASTER_PORT"):
        disttune.init()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"backend": "tcp"}, ValueError, "unknown backend 'tcp'"),
        ({"backend": "nccl"}, disttune.DistributedError, "needs a CUDA device"),
        ({"tp_size": 2}, ValueError, "must divide world_size"),
        ({"pp_size": 0}, ValueError, "pp_size"),
        ({"timeout_s": 0}, ValueError, "timeout_s"),
        ({"grace_s": float("nan")}, ValueError, "grace_s"),
    ],
)
def test_bad_arguments_are_named_and_it_can_be_called_again(arguments, error, message):
    with pytest.raises(error, match=message):
        disttune.init(**arguments)
    assert disttune.init().world_size == 1


def test_a_model_that_holds_a_communicator_can_be_copied_but_not_pickled():
    model = {"comm": disttune.init()}
    assert copy.deepcopy(model)["comm"] is model["comm"]
    with pytest.raises(TypeError, match="can't be pickled"):
        pickle.dumps(model)
