import sys
from pathlib import Path

import pytest

from tests.launch.cluster.hosts import lacking, require
from tests.launch.cluster.reports import JOB, assert_tuned, stored
from tests.launch.jobs import run
from tests.launch.test_scripts import AWKWARD, MPIRUN

BOTH = ["--hosts", "node1,node2", 1]


@pytest.fixture
def mpich(hosts):
    if not (mpirun := Path(sys.executable).with_name("mpirun")).exists():
        lacking("the mpich extra")
    return {"MPIRUN": mpirun, "HYDRA_LAUNCHER": "ssh", "HYDRA_LAUNCHER_EXEC": hosts.ssh}


@pytest.fixture
def open_mpi(hosts):
    require("mpirun.openmpi", "openmpi-bin")
    return {"MPIRUN": "mpirun.openmpi", "MPI4PY_LIBMPI": "libmpi.so.40", "OMPI_MCA_plm_rsh_agent": hosts.ssh}


@pytest.mark.parametrize("library", ["mpich", "open_mpi"])
def test_two_hosts(hosts, library, request):
    run(hosts.on("node1", MPIRUN, *BOTH, JOB, *AWKWARD), **request.getfixturevalue(library))
    assert [report["arguments"] for report in assert_tuned(hosts, "node1", "node2")] == [AWKWARD] * 2


def test_a_failure_under_open_mpi_on_one_host_ends_the_job_and_keeps_the_finished_entries(hosts, open_mpi):
    output = run(hosts.on("node1", MPIRUN, 2, JOB, "raise"), status=1, **open_mpi)
    assert output.count("exited on rank 1: on purpose") == 1, output
    assert stored(hosts).keys() == {("shared", None), ("own", 0), ("own", 1)}


def test_open_mpis_launcher_with_mpichs_library_is_refused(hosts, mpich, open_mpi):
    output = run(hosts.on("node1", MPIRUN, 2, JOB), status=1, MPIRUN=open_mpi["MPIRUN"])
    assert output.count("disttune: Open MPI started this job, but mpi4py loads MPICH: use the mpirun") == 1, output


def test_mpichs_launcher_with_open_mpis_library_is_refused(hosts, mpich, open_mpi):
    output = run(hosts.on("node1", MPIRUN, 2, JOB), status=1, **open_mpi | mpich)
    assert "disttune: MPICH started 2 ranks, but the MPI library (Open MPI) sees only this one" in output
