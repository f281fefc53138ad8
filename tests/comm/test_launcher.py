import pytest

from disttune import DistributedError
from disttune.comm.launcher import Launch, detect_launch, store_address

MPICH = {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "TORCHELASTIC_RUN_ID": "none"}
SRUN = {"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_LOCALID": "1", "SLURM_STEP_ID": "0", "SLURM_JOB_ID": "42"}
OUTER_SRUN = SRUN | {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}


@pytest.mark.parametrize(
    ("env", "launcher"),
    [
        (MPICH, "MPICH"),
        (OPEN_MPI, "Open MPI"),
        (TORCHRUN, "torchrun"),
        ({"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1"}, "torchrun"),
        (SRUN, "Slurm"),
        (SRUN | {"PMI_RANK": "5", "PMI_SIZE": "8"}, "Slurm"),
        (SRUN | {"SLURM_NTASKS": "64", "SLURM_STEP_NUM_TASKS": "8"}, "Slurm"),
        (SRUN | {"SLURM_PTY_PORT": "37133"}, "Slurm"),
        (OUTER_SRUN | TORCHRUN, "torchrun"),
        (OUTER_SRUN | MPICH, "MPICH"),
        (OUTER_SRUN | OPEN_MPI, "Open MPI"),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0"} | TORCHRUN, "torchrun"),
        (MPICH | {"RANK": "0", "WORLD_SIZE": "1"}, "MPICH"),
    ],
)
def test_the_innermost_launcher_gives_the_rank(env, launcher):
    assert detect_launch(env) == Launch(launcher, rank=5, world_size=8, local_rank=1)


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"RANK": "3"},
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "ENVIRONMENT": "BATCH", "MASTER_PORT": "29500"},
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_ID": "4294967290"},
        SRUN | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "37133", "SLURM_TASK_PID": "4194305"},
    ],
    ids=["nothing", "a stray variable", "an sbatch script", "salloc's shell", "the shell of srun --pty"],
)
def test_one_process_is_a_job_of_one(env):
    assert detect_launch(env) == Launch("none", rank=0, world_size=1)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (MPICH | {"PMI_RANK": "8"}, "PMI_RANK=8 doesn't fit PMI_SIZE=8"),
        (TORCHRUN | {"WORLD_SIZE": "many"}, "WORLD_SIZE should be a number"),
        (TORCHRUN | {"RANK": "-1"}, "RANK should be a number"),
        ({"OMPI_COMM_WORLD_RANK": "0"}, "OMPI_COMM_WORLD_SIZE should be a number"),
    ],
)
def test_a_broken_variable_is_named(env, message):
    with pytest.raises(DistributedError, match=message):
        detect_launch(env)


@pytest.mark.parametrize(
    ("nodes", "host"), [("gpu[08-11,14],cpu3", "gpu08"), ("a,b", "a"), ("r[1-2]n[03,05]", "r1n03"), ("solo", "solo")]
)
def test_slurm_ranks_meet_on_the_first_node(nodes, host):
    env = SRUN | {"SLURM_STEP_NODELIST": nodes}
    assert store_address(detect_launch(env), env)[0] == host


def test_slurm_steps_get_ports_of_their_own_unless_one_is_given():
    def address(**changes):
        env = SRUN | {"SLURM_NODELIST": "node1", "SLURM_NNODES": "1"} | changes
        return store_address(detect_launch(env), env)

    assert address() == address(SLURM_PROCID="0") != address(SLURM_STEP_ID="1")
    assert address()[0] == "127.0.0.1"
    assert address(MASTER_ADDR="head", MASTER_PORT="1234") == ("head", 1234)
