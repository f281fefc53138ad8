import json
import sys
from pathlib import Path

import pytest

from tests.launch.jobs import ROOT, run

MPIRUN, TORCHRUN, SLURM = (ROOT / "launch" / name for name in ("mpirun.sh", "torchrun.sh", "slurm.sbatch"))

# Each of these means something to a shell or to one of the launchers.
AWKWARD = ["two words", "", ":", "*", "$$HOME", "${local_rank}", 'it\'s "so"', "a\nb", "--", "--m", "-n", "3"]
TUNE = ["--cache", "the cache.json", "--timeout", "120", "my job.py", *AWKWARD]

JOB = """
import json, pathlib, sys
import torch
import disttune
from disttune.ops import linear

linear(torch.ones(1, 8), torch.ones(8, 8))
comm = disttune.init()
report = {"ranks": comm.allgather(comm.rank), "arguments": sys.argv[1:]}
pathlib.Path(f"rank{comm.rank}.json").write_text(json.dumps(report))
"""

# Records the options that it was given, and runs one copy of the command that follows them.
RECORDING_MPIRUN = """#!/usr/bin/env bash
[[ $1 == --version ]] && { echo "$BANNER"; exit; }
while [[ $1 != bash ]]; do printf '%s ' "$1"; shift; done >options
exec "$@"
"""
RECORDING_PYTHON = """#!/usr/bin/env bash
printf '%s\\0' "$@" >arguments
exit 7
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "a folder"
    folder.mkdir()
    (folder / "my job.py").write_text(JOB)
    return folder


@pytest.fixture
def mpich():
    pytest.importorskip("mpi4py")
    mpirun = Path(sys.executable).with_name("mpirun")
    if not mpirun.exists():
        pytest.skip("needs the mpich extra")
    return mpirun


def program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def assert_two_ranks_tuned(folder):
    reports = [json.loads(path.read_text()) for path in folder.glob("rank*.json")]
    assert reports == [{"ranks": [0, 1], "arguments": AWKWARD}] * 2
    assert "disttune::linear" in (folder / "the cache.json").read_text()


def test_mpich_on_one_host(folder, mpich):
    run([MPIRUN, "2", *TUNE], folder, MPIRUN=mpich)
    assert_two_ranks_tuned(folder)


def test_torchrun_on_one_node(folder):
    run([TORCHRUN, "2", *TUNE], folder)
    assert_two_ranks_tuned(folder)


@pytest.mark.parametrize(
    ("banner", "hosts", "wanted"),
    [
        ("mpirun (Open MPI) 5.0.5", [], ["-n 3 ", "--oversubscribe --bind-to none "]),
        ("mpiexec (OpenRTE) 4.1.6", ["--hosts", "a,b"], ["-n 6 ", "--host a:3,b:3 --map-by ppr:3:node ", "-x PATH "]),
        ("HYDRA build details:", ["--hosts", "a,b"], ["-n 6 -hosts a:3,b:3 "]),
    ],
)
def test_the_command_line_that_mpirun_gets(folder, banner, hosts, wanted):
    mpirun, python = program(folder / "mpirun", RECORDING_MPIRUN), program(folder / "python", RECORDING_PYTHON)
    run([MPIRUN, *hosts, "3", *TUNE], folder, status=7, MPIRUN=mpirun, PYTHON=python, BANNER=banner)

    options = (folder / "options").read_text()
    assert all(part in options for part in wanted), options
    assert ("-host" in options) == bool(hosts)
    assert (folder / "arguments").read_text().split("\0")[:-1] == ["-m", "disttune.tune", *TUNE]


@pytest.mark.parametrize(
    ("command", "env", "complaint"),
    [
        ([MPIRUN], {}, "positive integer"),
        ([MPIRUN, "0", "job.py"], {}, "positive integer"),
        ([MPIRUN, "2"], {}, "no script"),
        ([MPIRUN, "--hosts"], {}, "host names"),
        ([MPIRUN, "--hosts", "localhost,,", "2", "job.py"], {}, "host names"),
        ([MPIRUN, "2", "job.py"], {"MPIRUN": "no-such-mpirun"}, "can't find no-such-mpirun"),
        ([MPIRUN, "2", "job.py"], {"MPIRUN": "true"}, "neither MPICH's nor Open MPI's"),
        ([TORCHRUN, "job.py"], {}, "positive integer"),
        ([TORCHRUN, "2"], {}, "no script"),
        ([TORCHRUN, "--nodes"], {}, "needs a value"),
        ([TORCHRUN, "--nodes", "2", "2", "job.py"], {}, "go together"),
        ([TORCHRUN, "--nodes", "2", "--node-rank", "2", "--master", "localhost:1", "2", "job.py"], {}, "from 0 to 1"),
        ([TORCHRUN, "--nodes", "2", "--node-rank", "0", "--master", "localhost", "2", "job.py"], {}, "HOST:PORT"),
        ([TORCHRUN, "2", "job.py"], {"PYTHON": "no-such-python"}, "can't find no-such-python"),
        ([SLURM], {}, "no script"),
        ([SLURM, "job.py"], {}, "not in a Slurm job"),
    ],
)
def test_misuse_gets_the_reason_and_the_usage(command, env, complaint):
    output = run(command, status=2, **env)
    assert complaint in output
    assert "usage:" in output


@pytest.mark.parametrize("script", [MPIRUN, TORCHRUN, SLURM])
def test_help(script):
    assert run([script, "--help"]).startswith("usage:")
