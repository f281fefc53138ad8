"""Running checks in a child process, so that one that crashes or hangs costs only its own result."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from disttune.cli.doctor.checks import run_check
from disttune.cli.doctor.findings import Result
from disttune.cli.job.spawn import die_with_parent
from disttune.comm.launcher import Launch
from disttune.log import describe_error

_LAUNCHER_VARIABLES = ("PMI", "OMPI_", "PRTE_", "HYDRA", "MPI_LOCAL")
_START = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from disttune.cli.doctor.probe import serve; serve()"
_EXIT_WAIT_S = 2.0  # a process that is stuck in the driver doesn't end even when killed


class Probe:
    """Starts its process when needed, and again after `close` or after losing it."""

    def __init__(self, launch: Launch, limit_s: float) -> None:
        self._launch, self._limit_s = launch, limit_s
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, check: str) -> Result:
        try:
            process = self._process = self._process or self._start()
        except OSError as error:
            return {"error": f"it couldn't be run ({describe_error(error)})"}
        self._output.seek(0)
        self._output.truncate()
        local_rank = self._launch.rank if self._launch.local_rank is None else self._launch.local_rank
        with contextlib.suppress(EOFError, OSError):  # its status says why
            self._connection.send((check, local_rank))
            if self._connection.poll(self._limit_s):
                return dict(self._connection.recv())
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_WAIT_S)
        failure = self._describe_loss(process.returncode)
        self.close()
        return {"error": failure}

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait(_EXIT_WAIT_S)
            self._connection.close()
            self._output.close()

    def _start(self) -> "subprocess.Popen[bytes]":
        dropped = () if self._launch.launcher == "none" else _LAUNCHER_VARIABLES
        path = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[3])]
        self._output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - it lasts as long as the process
        self._connection, theirs = Pipe()
        with theirs:
            return subprocess.Popen(
                [sys.executable, "-P", "-c", _START, json.dumps(path), str(theirs.fileno())],
                env={name: text for name, text in os.environ.items() if not name.startswith(dropped)},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                start_new_session=True,  # so that the tools that it runs can be killed with it
            )

    def _describe_loss(self, status: int | None) -> str:
        if status is None:
            return f"it didn't finish within {self._limit_s:g} s"
        how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        self._output.seek(0)
        said = self._output.read(4096).decode(errors="replace")
        if "Traceback (most recent call last)" in said:
            said = said.strip().rpartition("\n")[2]
        said = " ".join(word for word in said.split() if word.strip("-*="))[:240]
        return f"its process {how}" + (f", saying: {said}" if said else "")


def serve() -> None:
    die_with_parent()
    connection = Connection(int(sys.argv[2]))
    os.set_inheritable(connection.fileno(), False)  # or a daemon of MPI's would hide this process's death
    while True:
        connection.send(run_check(*connection.recv()))
