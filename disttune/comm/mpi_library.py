"""Starting MPI in steps, for a diagnosis: the library can be named even where starting it hangs or aborts."""

import os
import warnings
from typing import Any

from disttune.comm.mpi import load_mpi

_LEVELS = ("single", "funneled", "serialized", "multiple")


def load_library() -> dict[str, Any]:
    """Load the library without starting MPI. Raises what mpi4py raises."""
    import mpi4py

    mpi4py.rc.initialize = False
    from mpi4py import MPI

    vendor, version = MPI.get_vendor()
    return {"vendor": vendor, "version": ".".join(map(str, version)), "mpi4py": mpi4py.__version__}


def start_library() -> dict[str, Any]:
    """Start MPI as importing mpi4py would have. It waits for every rank, with no deadline, and holds the GIL."""
    mpi = load_mpi()
    levels = {name: getattr(mpi, f"THREAD_{name.upper()}") for name in _LEVELS}
    if not mpi.Is_initialized():
        with warnings.catch_warnings(action="ignore"):  # mpi4py's about a foreign launcher, which the size shows
            if os.environ.get("MPI4PY_RC_THREADS", "").lower() in ("0", "no", "off", "false"):
                mpi.Init()
            else:
                mpi.Init_thread(levels.get(os.environ.get("MPI4PY_RC_THREAD_LEVEL", "").lower(), mpi.THREAD_MULTIPLE))
    threads = next(name for name, level in levels.items() if level == mpi.Query_thread())
    world = mpi.COMM_WORLD
    return {"rank": world.Get_rank(), "size": world.Get_size(), "threads": f"MPI_THREAD_{threads.upper()}"}


def stop_library() -> None:
    """Collective, with no deadline."""
    load_mpi().Finalize()
