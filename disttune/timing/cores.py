"""How this host's cores are shared."""

import os

_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")
_SHARES = 3
_COMPILERS = 16  # processes, for each rank


def ranks_on_this_host() -> int:
    return _first_count(*_LOCAL_SIZE_VARIABLES) or 1


def cores_on_this_host() -> int:
    """Those of the whole job. A rank's affinity can't tell, as it may be the rank's own or shared with the others."""
    return _first_count("SLURM_CPUS_ON_NODE") or os.cpu_count() or 1


def cores_of_rank(shares: int = 1) -> int:
    return max(min(len(os.sched_getaffinity(0)), shares * cores_on_this_host() // ranks_on_this_host()), 1)


def compile_threads() -> int:
    """More than this rank's share of the host, so that a rank with slow compilations gets the others' idle cores."""
    return cores_of_rank(_SHARES)


def compile_cores() -> list[int]:
    """Those that this rank may compile on. A container may see far more cores than it has memory to compile on."""
    return sorted(os.sched_getaffinity(0))[: _COMPILERS * ranks_on_this_host()]


def _first_count(*variables: str) -> int:
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdecimal()), 0)
