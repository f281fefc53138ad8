"""The MPI back end. mpi4py is imported on first use, because importing it starts MPI."""

import atexit
import contextlib
import ctypes
import importlib.util
import inspect
import re
import sys
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from disttune.comm.communicator import DEFAULT_TIMEOUT_S, Communicator, check_seconds
from disttune.comm.errors import DistributedError
from disttune.comm.launcher import detect_launch
from disttune.comm.mapping import Mapping, fit_mapping
from disttune.comm.transport import Receipt, Transport
from disttune.log import logger

_MAX_LIBRARY_VERSION_STRING = 8192  # MPICH's; Open MPI's is smaller


def load_mpi() -> Any:
    if "mpi4py.MPI" not in sys.modules and detect_launch().launcher == "Open MPI":
        _refuse_mpich()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DistributedError(
            f"the MPI back end needs mpi4py and an MPI library ({str(error).splitlines()[0]}): install disttune's "
            f"'mpi' extra, or its 'mpich' extra if the machine has no MPI"
        ) from error
    return MPI


def _refuse_mpich() -> None:
    """Under Open MPI's launcher it aborts the process in MPI_Init, so it is asked for its name before the import."""
    version = ctypes.create_string_buffer(_MAX_LIBRARY_VERSION_STRING)
    with contextlib.suppress(ImportError, RuntimeError, OSError):  # the import reports these
        if spec := importlib.util.find_spec("mpi4py.MPI"):
            ctypes.CDLL(spec.origin).MPI_Get_library_version(version, ctypes.byref(ctypes.c_int()))
    if vendor := re.match(r"MPICH|MVAPICH|Intel\(R\) MPI", version.value.decode(errors="replace")):
        raise DistributedError(
            f"Open MPI started this job, but mpi4py loads {vendor[0]}: use the mpirun that belongs to that library"
        )


def keep_mpi_running() -> None:
    """For the command, which starts MPI before the script and needs it afterwards. mpi4py finalizes it at exit."""
    mpi: Any = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized():
        mpi.Init = mpi.Finalize = lambda: None
        mpi.Init_thread = lambda required=None: mpi.Query_thread()


class MPIDist(Communicator):
    """A `Communicator` over MPI. All members of `comm` construct it together.

    Args:
        mapping: How the job's ranks are grouped.
        comm: An mpi4py communicator, by default `COMM_WORLD`. Tuning uses a private duplicate of it.
        timeout_s: How long a rank may stay silent, as in `init`.
        grace_s: How long a rank waits for its whole group, as in `init`.

    >>> from mpi4py import MPI
    >>> world = MPI.COMM_WORLD
    >>> mapping = disttune.Mapping(world.size, world.rank, tp_size=world.size)
    >>> disttune.AutoTuner.get().setup_distributed_state(mapping, disttune.MPIDist(mapping))
    """

    def __init__(
        self, mapping: Mapping, comm: Any = None, *, timeout_s: float = DEFAULT_TIMEOUT_S, grace_s: float | None = None
    ) -> None:
        mpi = load_mpi()
        given = mpi.COMM_WORLD if comm is None else comm
        if not isinstance(given, mpi.Intracomm) or not given:
            raise TypeError(f"comm must be an mpi4py intracommunicator that this rank belongs to, not {comm!r}")
        mapping = fit_mapping(mapping, given.Get_rank(), given.Get_size(), whole_job=comm is None)
        super().__init__(MPITransport(given, check_seconds(timeout_s, "timeout_s")), mapping, timeout_s, grace_s)


class MPITransport(Transport):
    """Only non-blocking calls: blocking ones spin, hold off signal handlers, and have no deadline."""

    can_abort_job = True

    def __init__(self, comm: Any, timeout_s: float) -> None:
        self._mpi = load_mpi()
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self.allows_threads = self._mpi.Query_thread() == self._mpi.THREAD_MULTIPLE
        if not self.allows_threads and self.rank == 0:
            logger.warning("MPI was started without MPI_THREAD_MULTIPLE, so a rank that is busy for longer than "
                           "timeout_s can't be told from a dead one")  # fmt: skip
        # Never freed: a later communicator could reuse its context, and receive its stale messages.
        self._comm = _duplicate(comm, timeout_s)
        self._isend = inspect.unwrap(type(self._comm).Isend)  # tuning's own messages pass `communication_barred`
        self._sending: list[list[Any]] = []
        self._receiving: dict[int, deque[tuple[Any, bytearray]]] = defaultdict(deque)
        atexit.register(self._drain)

    def send(self, peers: Sequence[int], data: bytes, *, last: bool = False) -> Receipt:
        try:
            requests = [self._isend(self._comm, [data, self._mpi.BYTE], peer) for peer in peers]
        except self._mpi.Exception as error:
            raise DistributedError(f"MPI failed on rank {self.rank}: {error}") from error
        self._sending.append(requests)
        self._reap_sends()
        return lambda: not any(requests)  # a finished request is false

    def poll(self) -> list[tuple[int, bytes]]:
        if self._mpi.Is_finalized():
            raise DistributedError("MPI was finalized while disttune was still using it")
        try:
            self._reap_sends()
            status = self._mpi.Status()
            while (message := self._comm.Improbe(status=status)) is not None:
                buffer = bytearray(status.Get_count(self._mpi.BYTE))
                self._receiving[status.Get_source()].append((message.Irecv([buffer, self._mpi.BYTE]), buffer))
            arrived = []
            for sender, queue in self._receiving.items():
                while queue and queue[0][0].Test():
                    arrived.append((sender, bytes(queue.popleft()[1])))
            return arrived
        except self._mpi.Exception as error:
            raise DistributedError(f"MPI failed on rank {self.rank}: {error}") from error

    def abort_job(self, status: int) -> None:
        self._mpi.COMM_WORLD.Abort(status)

    def _reap_sends(self) -> None:
        self._sending = [requests for requests in self._sending if not self._mpi.Request.Testall(requests)]

    def _drain(self) -> None:
        # Some libraries complain in MPI_Finalize about messages that nobody read, such as late answers to pings.
        with contextlib.suppress(DistributedError):
            self.poll()
            self.poll()


def _duplicate(comm: Any, timeout_s: float) -> Any:
    duplicate, request = comm.Idup()
    deadline = time.monotonic() + timeout_s
    while not request.Test():
        if time.monotonic() > deadline:
            raise DistributedError(
                f"timed out on rank {comm.Get_rank()}: not all {comm.Get_size()} ranks called init() or MPIDist() "
                f"within {timeout_s:g} s"
            )
        time.sleep(0.0005)
    return duplicate
