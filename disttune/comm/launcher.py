"""What the environment says about who started this process."""

import os
import re
import socket
from collections.abc import Mapping
from typing import NamedTuple

from disttune.comm.errors import DistributedError

LOOPBACK = "127.0.0.1"
_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # the batch, extern and interactive steps are one process each


class Launch(NamedTuple):
    launcher: str  # "torchrun", "Open MPI", "MPICH", "Slurm" or "none"
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = 0

    @property
    def is_mpi(self) -> bool:
        return self.launcher in ("Open MPI", "MPICH")


def detect_launch(env: Mapping[str, str] = os.environ) -> Launch:
    """Launchers nest (srun starts torchrun, or mpirun runs in a Slurm job), and the innermost one counts."""
    if "TORCHELASTIC_RUN_ID" in env and "RANK" in env:
        return _read(env, "torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK")
    if "OMPI_COMM_WORLD_RANK" in env:
        return _read(env, "Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
    # srun can set PMI_RANK as well, but never MPI_LOCALRANKID.
    if "PMI_RANK" in env and ("MPI_LOCALRANKID" in env or "SLURM_PROCID" not in env):
        return _read(env, "MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID")
    if "RANK" in env and "WORLD_SIZE" in env:
        return _read(env, "torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK")
    if _is_srun_task(env):
        size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"
        return _read(env, "Slurm", "SLURM_PROCID", size, "SLURM_LOCALID")
    return Launch("none")


def store_address(launch: Launch, env: Mapping[str, str] = os.environ) -> tuple[str, int] | None:
    """Where rank 0 keeps torch.distributed's store, if the environment says."""
    host = env.get("MASTER_ADDR")
    port = _number(env, "MASTER_PORT") if "MASTER_PORT" in env else None
    if launch.launcher == "Slurm":
        host = host or _first_slurm_host(env)
        job, step = (int(env[name]) if env.get(name, "").isdigit() else 0 for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        port = port or 20000 + (job * 97 + step) % 12000  # below the ephemeral range
    if not host or not port:
        return None
    return LOOPBACK if host == "localhost" else host, port


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def _is_srun_task(env: Mapping[str, str]) -> bool:
    if "SLURM_PROCID" not in env or _was_typed_in_srun_shell(env):
        return False
    step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID"))
    if step is None:  # an sbatch script has the job's SLURM_NTASKS, but is one process
        return "MASTER_PORT" in env and env.get("ENVIRONMENT") != "BATCH"
    return step.isdigit() and int(step) < _FIRST_SPECIAL_SLURM_STEP


def _was_typed_in_srun_shell(env: Mapping[str, str]) -> bool:
    """`srun --pty bash` makes task 0 a shell, which puts each command in a process group apart from the task's."""
    return "SLURM_PTY_PORT" in env and env["SLURM_PROCID"] == "0" and env.get("SLURM_TASK_PID") != str(os.getpgrp())


def _first_slurm_host(env: Mapping[str, str]) -> str | None:
    names = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    nodes = next((env[name] for name in names if env.get(name)), "")
    if env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES")) == "1":
        return LOOPBACK
    # "gpu[08-11,14],cpu3" starts with gpu08.
    return re.sub(r"\[(\w+)[^]]*\]", r"\1", nodes).partition(",")[0] or None


def _read(env: Mapping[str, str], launcher: str, rank: str, size: str, local_rank: str) -> Launch:
    local = _number(env, local_rank) if local_rank in env else None
    launch = Launch(launcher, _number(env, rank), _number(env, size), local)
    if launch.rank >= launch.world_size:
        raise DistributedError(f"{rank}={launch.rank} doesn't fit {size}={launch.world_size}")
    return launch


def _number(env: Mapping[str, str], name: str) -> int:
    text = env.get(name, "").strip()
    if not text.isdecimal():
        raise DistributedError(f"the launcher's variable {name} should be a number, but is {env.get(name)!r}")
    return int(text)
