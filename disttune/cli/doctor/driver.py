"""Runs one rank's checks, gathers the findings of all ranks, and prints the report."""

import faulthandler
import os
import socket
import statistics
import time
from contextlib import closing

from disttune.cache.text import one_line
from disttune.cli.doctor.checks import CHECKS, check_mpi_library
from disttune.cli.doctor.findings import Findings, Job, Problem
from disttune.cli.doctor.probe import Probe
from disttune.cli.doctor.problems import OWN_MPIRUN, find_problems, mpi_family
from disttune.cli.doctor.report import render
from disttune.cli.output import write_lines
from disttune.cli.terminal import say
from disttune.comm import Communicator, DistributedError, Mapping, MPIDist
from disttune.comm.bootstrap import find_store
from disttune.comm.launcher import Launch
from disttune.comm.mpi_library import start_library, stop_library
from disttune.comm.torch_dist import meet_at_store
from disttune.log import describe_error

CHECK_LIMIT_S = 90.0  # longer than the wait for a turn on the GPU
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "DISTTUNE_CACHE", "TRITON_INTERPRET")
_GRACE_S = 5.0  # for a wait with a deadline of its own, whose error says more
_MPI_CONNECT_S = 1.0  # MPICH's launcher ends the job for a rank that exits only once that rank has connected to it
_ROUND_TRIPS = 21
_LARGE_BYTES = 1 << 20  # MPI sends large messages another way, which containers often forbid


def _time_round_trip(comm: Communicator) -> float:
    """In µs: from every rank to rank 0, and back."""
    comm.broadcast(bytes(_LARGE_BYTES))
    times = []
    for _ in range(_ROUND_TRIPS):
        start = time.perf_counter()
        comm.barrier()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


class Doctor:
    """One rank of the command. Without a launcher it is the only one."""

    def __init__(self, launch: Launch, timeout_s: float, fatal: Problem | None = None) -> None:
        self._launch, self._timeout_s = launch, timeout_s
        self._check_limit_s = max(timeout_s, CHECK_LIMIT_S)
        variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        self._found = Findings(launch.rank, socket.gethostname(), sorted(os.sched_getaffinity(0)), variables)
        self._job = Job(launch, [self._found], fatal=fatal)
        self._is_first_on_host = not launch.local_rank

    def run(self) -> int:
        self._check_this_rank()
        try:
            comm = self._gather()
        except Exception as error:
            self._job.fatal = _cant_meet(self._launch, error)
            comm = None
        _set_deadline(self._timeout_s + _GRACE_S)
        if comm is None:
            self._report_alone()
            os._exit(1)  # MPI_Finalize would wait for the others
        if comm.rank == 0:
            write_lines(render(self._job).splitlines())
        try:
            comm.barrier()  # a launcher may kill rank 0 as soon as another rank exits with 1
        except DistributedError:
            os._exit(1)
        if self._launch.is_mpi:
            stop_library()
        faulthandler.cancel_dump_traceback_later()
        return 1 if find_problems(self._job) else 0

    def _check_this_rank(self) -> None:
        # Only a rank itself may start its launcher's MPI, and under another launcher nothing needs to.
        left_out = set() if self._launch.launcher == "none" else {"mpi start"}
        if self._launch.is_mpi:
            _set_deadline(self._check_limit_s)
            self._found.results["mpi"] = check_mpi_library()
            faulthandler.cancel_dump_traceback_later()  # the probe limits each of the other checks
        # With variables that make no sense, this may yet be one rank of an MPI job.
        if self._launch.is_mpi or self._launch.launcher == "unknown":
            left_out.add("mpi")
        if self._launch.rank != 0 and not self._is_first_on_host:
            left_out.add("cache")
        with closing(Probe(self._launch, self._check_limit_s)) as probe:
            for name, check in CHECKS.items():
                if name not in left_out and check.applies(self._found):
                    self._found.results[name] = probe.run(name)
                    # MPI hooks the allocator, and a failure may have left CUDA or a profiler in any state.
                    if name == "mpi start" or self._found.error(name):
                        probe.close()

    def _gather(self) -> Communicator | None:
        """None where the findings already say why the ranks can't meet."""
        comm = self._join_mpi() if self._launch.is_mpi else self._join_store()
        if comm is not None and comm.world_size > 1:
            _set_deadline(self._timeout_s + _GRACE_S)
            self._job.ranks = comm.allgather(self._found)
            _set_deadline(self._timeout_s + _GRACE_S)
            self._job.round_trip_us = _time_round_trip(comm)
        return comm

    def _join_mpi(self) -> Communicator | None:
        if (vendor := self._found.of("mpi").get("vendor")) is None:
            return None
        # Said beforehand, since a library may abort the process in MPI_Init under another one's launcher.
        if self._is_first_on_host and mpi_family(vendor) not in (None, self._launch.launcher):
            mismatch = f"the launcher is {self._launch.launcher}'s, but mpi4py loads {vendor}"
            say(f"MPI may fail to start: {mismatch}. {OWN_MPIRUN}")
        _set_deadline(self._timeout_s + _MPI_CONNECT_S)
        started = self._found.results["mpi start"] = start_library()
        if started["size"] != self._launch.world_size:
            return None
        _set_deadline(self._timeout_s + _GRACE_S)
        return MPIDist(Mapping(started["size"], started["rank"]), timeout_s=self._timeout_s)

    def _join_store(self) -> Communicator | None:
        if self._launch.world_size == 1:
            return Communicator()
        if not self._found.of("torch"):
            return None
        host, port = find_store(self._launch, self._timeout_s)
        _set_deadline(self._check_limit_s)
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")  # or each failed connection prints a C++ stack
        import torch.distributed  # noqa: F401

        _set_deadline(self._timeout_s + _GRACE_S)
        return meet_at_store(host, port, Mapping(self._launch.world_size, self._launch.rank), self._timeout_s, None)

    def _report_alone(self) -> None:
        """One report for each host. The other ranks give one line, as theirs may be another cause."""
        if self._is_first_on_host:
            write_lines(render(self._job).splitlines())
        else:
            cause, fix = find_problems(self._job)[0]
            say(one_line(f"rank {self._launch.rank}: {cause}. {fix}"))
        time.sleep(1.0)  # a launcher may kill the other ranks, and drop their output, as soon as one exits


def _set_deadline(limit_s: float) -> None:
    """Unless this is called again in time, the rank prints its stack and exits with 1.

    `MPI_Init` may hang with the GIL held, and faulthandler's thread doesn't need it.
    """
    faulthandler.dump_traceback_later(limit_s, exit=True)


def _cant_meet(launch: Launch, error: Exception) -> Problem:
    cause = str(error) if isinstance(error, DistributedError) else describe_error(error)
    reach = "the hosts can reach each other" if launch.is_mpi else "all can reach MASTER_ADDR on MASTER_PORT"
    return Problem(
        f"the ranks couldn't meet: {cause}",
        f"Check that every rank runs this same command, and that {reach}. If they are only slow, raise --timeout.",
    )
