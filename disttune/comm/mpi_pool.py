"""Ranks that this process starts itself."""

from collections.abc import Callable
from concurrent.futures import as_completed
from typing import Any

from disttune.comm.mpi import load_mpi


def run_on_workers(size: int, function: Callable[..., None], *args: Any) -> None:
    """Each worker of a new `MPIPoolExecutor` calls `function(rank, *args)`. None may return before all have begun."""
    mpi = load_mpi()
    from mpi4py.futures import MPIPoolExecutor

    # Without `mpi_info`, MPI may start fewer.
    with MPIPoolExecutor(size, main=False, mpi_info={}, backoff=0.02) as executor:
        for future in as_completed([executor.submit(_with_rank, function, *args) for _ in range(size)]):
            if (error := future.exception()) is not None:
                print(error.__cause__, flush=True)
                mpi.COMM_WORLD.Abort(1)  # the others would never return


def _with_rank(function: Callable[..., None], *args: Any) -> None:
    function(load_mpi().COMM_WORLD.Get_rank(), *args)
