"""How this host's cores are shared."""

import os

_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")
_SHARES = 3


def ranks_on_this_host() -> int:
    sizes = (os.environ.get(name, "") for name in _LOCAL_SIZE_VARIABLES)
    return max(next((int(size) for size in sizes if size.isdecimal()), 1), 1)


def compile_threads() -> int:
    """More than this rank's share of the host, so that a rank with slow compilations gets the others' idle cores."""
    allowed = len(os.sched_getaffinity(0))
    return max(min(allowed, _SHARES * (os.cpu_count() or 1) // ranks_on_this_host()), 1)
