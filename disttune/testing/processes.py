"""Starting and ending a pool's processes.

An MPI launcher that loses a rank kills its whole process group, and a process can't start MPI twice. So the
`MPIPoolExecutor` lives in a process of its own, which can be replaced, and each rank has a socket to the test.
"""

import contextlib
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path

from disttune.testing.rank import SOCKET, STACK_SIGNAL, output_file

_START_LIMIT_S, _STOP_LIMIT_S, _STACKS_S = 300.0, 10.0, 0.5
# These describe a job that has started the tests.
_INHERITED = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "MPI_LOCAL", "SLURM_", "TORCHELASTIC_")
_TORCHRUNS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_DEFAULTS = {
    "OMP_NUM_THREADS": "1",  # as under torchrun
    # Ranks would otherwise listen on the outer interface.
    "GLOO_SOCKET_IFNAME": "lo",
    "HYDRA_IFACE": "lo",
    "UCX_TLS": "self,sm",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    # Open MPI 4 and 5 would refuse more ranks than cores.
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


class Processes:
    def __init__(self, size: int, backend: str) -> None:
        self.connections: dict[int, Connection] = {}
        self._size, self._backend = size, backend
        self._folder = Path(tempfile.mkdtemp(prefix="disttune-"))
        self._children: list[subprocess.Popen[bytes]] = []
        self._pids: dict[int, int] = {}
        self._variables = _variables()
        self._read: Counter[int | None] = Counter()

    def start(self) -> str | None:
        """Returns why it failed, if it did."""
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self._folder / SOCKET))
            listener.listen(self._size)
            if self._backend == "mpi":
                self._launch({})
            for rank in range(self._size) if self._backend == "gloo" else ():
                self._launch(dict(zip(_TORCHRUNS, map(str, (rank, self._size) * 2), strict=True)))
            deadline = time.monotonic() + _START_LIMIT_S
            while len(self.connections) < self._size:
                if select.select([listener], [], [], 0.1)[0]:
                    connection = Connection(listener.accept()[0].detach())
                    rank, pid = connection.recv()
                    self.connections[rank], self._pids[rank] = connection, pid
                elif time.monotonic() > deadline or any(child.poll() is not None for child in self._children):
                    return f"the {self._backend} ranks didn't start:\n{self.new_output(None)}"
        return None

    def changed_variables(self) -> dict[str, str | None]:
        """Since the last call. None is for one that has been removed."""
        before, self._variables = self._variables, _variables()
        return {name: self._variables.get(name) for name, _ in before.items() ^ self._variables.items()}

    def new_output(self, rank: int | None) -> str:
        """None is for the launcher, and for ranks that are starting."""
        with open(output_file(self._folder, rank), "rb") as file:
            file.seek(self._read[rank])
            text = file.read().decode(errors="replace")
            self._read[rank] = file.tell()
        return text

    def print_stacks(self, ranks: list[int]) -> None:
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pids[rank], STACK_SIGNAL)
        time.sleep(_STACKS_S)

    def stop(self) -> None:
        try:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                for connection in self.connections.values():
                    connection.send_bytes(b"")
                for child in self._children:
                    child.wait(_STOP_LIMIT_S)
                self._pids.clear()
        finally:
            self.kill()

    def kill(self) -> None:
        # Each rank leads a process group, which has what it has started.
        for pid in {*self._pids.values(), *(child.pid for child in self._children)}:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        for child in self._children:
            child.wait()
        for connection in self.connections.values():
            connection.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _launch(self, variables: dict[str, str]) -> None:
        code = f"from disttune.testing.rank import main; main({str(self._folder)!r}, {self._backend!r}, {self._size})"
        with open(output_file(self._folder, None), "ab") as output:
            child = subprocess.Popen(
                [sys.executable, "-c", code],
                env=self._variables | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._children.append(child)


def _variables() -> dict[str, str]:
    own = {
        name: text for name, text in os.environ.items() if not name.startswith(_INHERITED) and name not in _TORCHRUNS
    }
    # MPI starts its helpers by name, and hangs if it can't find them.
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    return _DEFAULTS | own | {"PATH": path, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUNBUFFERED": "1"}
