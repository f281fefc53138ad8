import os
import sys

import pytest

from tests.ranks.pool import Pool, Ranks

_POOL = pytest.StashKey[Pool]()


def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if not needing_gpu:
        return
    import torch

    if not torch.cuda.is_available():
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def mpi_pool_executor(request):
    """An `MPIPoolExecutor` with four workers, which also form a gloo group. It starts once, as that is slow."""
    pool = request.config.stash[_POOL] = Pool()
    yield pool.start()
    pool.stop()


@pytest.fixture(params=["mpi", "gloo"], ids=["MPIDist", "TorchDist"])  # pytest-mpi skips any test with the id "mpi"
def ranks(request, mpi_pool_executor):
    """Runs a function on the pool's workers as the ranks of a job, once for each back end."""
    return Ranks(request.config.stash[_POOL], request.param)


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    pool = config.stash.get(_POOL, None)
    if pool is not None and pool.is_stuck:
        # Python would wait at exit for the executor's thread, and MPI for the workers.
        sys.stdout.flush()
        pool.kill()
        os._exit(pytest.ExitCode.TESTS_FAILED)
