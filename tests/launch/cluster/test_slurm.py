import shlex
import sys

import pytest

from tests.launch.cluster.reports import JOB, assert_tuned, stored
from tests.launch.cluster.slurm import running
from tests.launch.jobs import run
from tests.launch.test_scripts import AWKWARD, SLURM

# Waits for the job, and succeeds if it did. `sbatch --wait` looks only after 2, 10 and 42 s.
_SUBMIT = """
job=$(sbatch --parsable "$@") || exit 2
while [ "$(squeue --noheader --jobs $job)" ]; do sleep 0.2; done
cat disttune-$job.log
scontrol show job $job | grep JobState=COMPLETED
"""
SBATCH = "sh", "-c", _SUBMIT, "sh"
SRUN_PTY = "srun", "--nodes=2", "--pty"
TUNE_JOB = sys.executable, "-m", "disttune.tune", str(JOB)


@pytest.fixture(scope="module")
def variables(booted_hosts):
    with running(booted_hosts) as variables:
        yield variables


@pytest.fixture
def slurm(hosts, variables):
    return lambda *command, status=0: run(hosts.on("node1", *command), status=status, **variables)


def test_sbatch_on_one_node_passes_on_all_arguments_but_a_lone_colon(hosts, slurm):
    slurm(*SBATCH, "--nodelist", "node1", "--nodes", 1, "--ntasks-per-node", 2, SLURM, JOB, *AWKWARD)
    for report in assert_tuned(hosts, "node1", "node1"):
        assert report["arguments"] == [argument for argument in AWKWARD if argument != ":"]


def test_sbatch_on_two_nodes_gives_each_rank_its_cores(hosts, slurm):
    # A step takes all the cores of an exclusive job, unless srun is told how many a task has.
    slurm(*SBATCH, "--exclusive", "--nodes", 2, "--ntasks-per-node", 1, SLURM, JOB)
    assert [report["cores"] for report in assert_tuned(hosts, "node1", "node2")] == ["4", "4"]


def test_a_failure_on_the_second_node_fails_the_job_and_keeps_the_finished_entries(hosts, slurm):
    log = slurm(*SBATCH, "--nodes", 2, "--ntasks-per-node", 1, SLURM, JOB, "raise", status=1)
    assert "exited on rank 1: on purpose" in log
    assert ("shared", None) in stored(hosts)


def test_inside_salloc_the_script_passes_on_a_lone_colon_too(hosts, slurm):
    slurm("salloc", "--nodes", 2, "sh", "-c", shlex.join([str(SLURM), str(JOB), *AWKWARD]))
    assert [report["arguments"] for report in assert_tuned(hosts, "node1", "node2")] == [AWKWARD] * 2


def in_a_terminal(command, typed=()):
    script = ["script", "--quiet", "--return", "--command", shlex.join(command), "/dev/null"]
    return "sh", "-c", f'echo "$0; exit" | {shlex.join(script)}', shlex.join(typed)


def test_a_command_in_the_shell_of_srun_pty_runs_alone(hosts, slurm):
    slurm(*in_a_terminal([*SRUN_PTY, "bash", "--norc"], typed=TUNE_JOB))
    assert_tuned(hosts, "node1")


def test_srun_in_that_shell_starts_a_job_of_ranks(hosts, slurm):
    slurm(*in_a_terminal([*SRUN_PTY, "bash", "--norc"], typed=["srun", "--overlap", *TUNE_JOB]))
    assert_tuned(hosts, "node1", "node2")


def test_srun_pty_with_no_shell_starts_a_job_of_ranks(hosts, slurm):
    slurm(*in_a_terminal([*SRUN_PTY, *TUNE_JOB]))
    assert_tuned(hosts, "node1", "node2")
