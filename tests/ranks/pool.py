"""The pytest side of the worker pool. Every wait has a limit, so that a deadlock fails tests instead of hanging."""

import os
import signal
import sys
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from unittest import mock

import cloudpickle
import pytest

from tests.launch.jobs import ROOT

WORKERS = 4
TASK_LIMIT_S = 60  # a worker interrupts its own task after this
_START_LIMIT_S = 180
_LOOPBACK = {"UCX_TLS": "self,sm", "HYDRA_IFACE": "lo", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


class Pool:
    def __init__(self):
        self.is_stuck = False
        self._pids = []

    def start(self):
        # MPI starts its helpers by name, and hangs if it can't find them.
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        with mock.patch.dict(os.environ, _LOOPBACK, PATH=path, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES=""):
            from mpi4py.futures import MPIPoolExecutor

            _use_cloudpickle()
            self._executor = MPIPoolExecutor(
                WORKERS, initializer=_use_cloudpickle, path=[str(ROOT)], main=False, backoff=0.005
            )
            self._pids = self.on_each(_in_worker, "process_id", limit_s=_START_LIMIT_S)
            self.on_each(_in_worker, "set_up", limit_s=_START_LIMIT_S)
        return self._executor

    def on_each(self, function, *args, limit_s=TASK_LIMIT_S + 30):
        if self.is_stuck:
            pytest.fail("an earlier test left the pool's workers stuck", pytrace=False)
        self.is_stuck = True  # stays so if pytest interrupts the wait
        futures = [self._executor.submit(function, *args) for _ in range(WORKERS)]
        if wait(futures, limit_s).not_done:
            pytest.fail(f"the pool's workers didn't finish within {limit_s} s", pytrace=False)
        self.is_stuck = False
        return [future.result() for future in futures]

    def stop(self):
        if not self.is_stuck:
            self.on_each(_in_worker, "tear_down")
            self._executor.shutdown()

    def kill(self):
        # The launcher goes first: on losing a worker it kills its process group, which is also pytest's caller's.
        launchers = [pid for worker in self._pids[:1] for pid in _started_between_us_and(worker)]
        for pid in (*launchers, *self._pids):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


class Ranks:
    def __init__(self, pool, backend):
        self._pool, self.backend = pool, backend

    def run(self, body, size=WORKERS):
        """What `body(job)` returns on each rank, in the order of the ranks. An exception on any fails the test."""
        reports = sorted(self._pool.on_each(_in_worker, "run", body, self.backend, size))[:size]
        if failures := [f"rank {rank}: {failure}" for rank, failure, _ in reports if failure]:
            pytest.fail("\n".join(failures), pytrace=False)
        return [result for _, _, result in reports]


def _started_between_us_and(pid):
    """The ancestors of `pid` below this process, eldest first. Empty unless it descends from this one."""
    ancestors = []
    with suppress(OSError):
        while (pid := int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])) != os.getpid():
            ancestors.insert(0, pid)
        return ancestors
    return []


def _use_cloudpickle():
    from mpi4py import MPI

    MPI.pickle.__init__(cloudpickle.dumps, cloudpickle.loads)


def _in_worker(name, *args):
    from mpi4py.futures import get_comm_workers

    from tests.ranks import worker

    # No worker is free for a second task until each has one.
    worker.finish(get_comm_workers().Ibarrier())
    return getattr(worker, name)(*args)
