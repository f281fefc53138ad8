"""The parent's handle on one worker process."""

import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from disttune.isolation.compilers import session_is_compiling
from disttune.isolation.errors import CannotIsolateError, LaunchTimeoutError, WorkerCrashError
from disttune.isolation.protocol import Phase, Says
from disttune.isolation.transfer import Packed
from disttune.log import Notices, describe_error
from disttune.startup import JOB_VARIABLE

SETUP_LIMIT_S = 600.0  # for start-up, and for a launch's time inside a compiler that is recognised
FIRST_CALL_ALLOWANCE_S = 10.0  # on top of the timeout, for one that isn't

# With these, importing mpi4py would make the worker join the job as a second copy of this rank.
# With the last, it would tune for the command as if the program had started it.
_LAUNCHER_VARIABLES = ("PMI", "OMPI_", "PRTE_", "HYDRA", "MPI_LOCAL", JOB_VARIABLE)
_POLL_S = 0.02
_SCAN_EVERY_S = 0.1  # of silence, so that short launches are timed undisturbed
_EXIT_WAIT_S = 30.0  # the driver has to tear down a kernel that is still spinning

# Before the slow imports, it asks Linux to kill it with its parent, which works even while it is hung.
_START = """
import ctypes, json, os, sys
descriptor, parent, sys.path[:] = json.loads(sys.argv[1])
ctypes.CDLL(None).prctl(1, 9)
if os.getppid() == parent:
    from disttune.collector import lasting_imports
    with lasting_imports():
        from disttune.isolation.child import serve
    serve(descriptor)
"""

_notices = Notices()


def read_surroundings() -> tuple[dict[str, str], list[str]]:
    """The environment and the import path for a worker."""
    environment = {name: text for name, text in os.environ.items() if not name.startswith(_LAUNCHER_VARIABLES)}
    return environment, [os.path.abspath(entry) for entry in sys.path] + [str(Path(__file__).parents[3])]


def _spawn(command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
    """From a thread that lasts as long as the process, since the parent that Linux kills it with is a thread."""
    started: Future[subprocess.Popen[bytes]] = Future()

    def parent() -> None:
        try:
            process = subprocess.Popen(command, **options)
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result(process)
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)

    threading.Thread(target=parent, name="disttune-worker-parent", daemon=True).start()
    return started.result()


class Worker:
    def __init__(self) -> None:
        if sys.platform != "linux":
            raise CannotIsolateError("the worker needs Linux")
        ours, theirs = socket.socketpair()
        environment, path = read_surroundings()
        with ours, theirs:
            try:
                self._process = _spawn(
                    [sys.executable, "-c", _START, json.dumps([theirs.fileno(), os.getpid(), path])],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # so that its compilers can be killed with it, and Ctrl-C spares it
                )
            except OSError as error:
                raise CannotIsolateError(f"no worker could be started ({describe_error(error)})") from error
            self._connection = Connection(ours.detach())
        self._compiling = False
        self._lacked_ops: list[tuple[str, str]] = []
        self.alive = True

    def request(self, packed: Packed, timeout_s: float) -> Any:
        """The result of a request. If the worker had to be given up, it is dead by the time this raises."""
        self._lacked_ops.clear()
        try:
            self._connection.send(packed)
            kind, content = self._await_answer(timeout_s)
        except (EOFError, OSError):
            self._await_exit(1.0)
            self.kill()
            raise WorkerCrashError(f"The launch ended the worker process {_how(self._process.returncode)}") from None
        except BaseException:
            self.kill()
            raise
        if kind is Says.RUINED:
            self.kill()
            raise WorkerCrashError(content)
        if kind is Says.UNREADABLE:
            raise CannotIsolateError(f"a worker can't rebuild it ({content})")
        for namespace, name in self._lacked_ops:
            if hasattr(getattr(torch.ops, namespace), name):
                raise CannotIsolateError(f"no module that the worker imports registers the op {namespace}::{name}")
        if kind is Says.RAISED:
            raise content
        return content

    def kill(self) -> None:
        if not self.alive:
            return
        self.alive = False
        # Not reaped yet, so the id is still its own.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WAIT_S)

    def _await_answer(self, timeout_s: float) -> tuple[Says, Any]:
        limits_s = {
            Phase.BETWEEN_LAUNCHES: SETUP_LIMIT_S,
            Phase.FIRST_CALL: timeout_s + FIRST_CALL_ALLOWANCE_S,
            Phase.LAUNCH: timeout_s,
        }
        phase, running_s, compiling_s, last = Phase.BETWEEN_LAUNCHES, 0.0, 0.0, time.monotonic()
        next_scan, runs_compiler = last + _SCAN_EVERY_S, False
        while True:
            has_news = self._connection.poll(_POLL_S)
            now = time.monotonic()
            step_s, last = min(now - last, 1.0), now  # more, and this process was suspended
            if now >= next_scan:
                next_scan, runs_compiler = now + _SCAN_EVERY_S, session_is_compiling(self._process.pid)
            if self._compiling or runs_compiler:
                compiling_s += step_s
            else:
                running_s += step_s
            if has_news:
                kind, content = pickle.loads(self._connection.recv_bytes())
                if kind is Says.PHASE:
                    phase, running_s, compiling_s = content, 0.0, 0.0
                    next_scan, runs_compiler = now + _SCAN_EVERY_S, False
                elif kind is Says.COMPILING:
                    self._compiling = content
                elif kind is Says.LACKS_OP:
                    self._lacked_ops.append(content)
                elif kind is Says.WARNING:
                    _notices.warn(content, "%s", content)
                else:
                    return kind, content
            elif self._has_exited():  # a process that it forked may be holding the connection open
                raise EOFError
            elif compiling_s > SETUP_LIMIT_S or (running_s > SETUP_LIMIT_S and phase is Phase.BETWEEN_LAUNCHES):
                raise LaunchTimeoutError(f"Start-up or compilation exceeded timeout of {SETUP_LIMIT_S:g} s")
            elif running_s > limits_s[phase]:
                extra = f", with {FIRST_CALL_ALLOWANCE_S:g} s more to compile" if phase is Phase.FIRST_CALL else ""
                raise LaunchTimeoutError(f"The launch exceeded timeout of {timeout_s:g} s{extra}")

    def _has_exited(self) -> bool:
        try:
            return os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        except ChildProcessError:  # the program ignores SIGCHLD
            return True

    def _await_exit(self, limit_s: float) -> None:
        """Let a dying worker finish, so that its own status is reported and not our kill."""
        deadline = time.monotonic() + limit_s
        while not self._has_exited() and time.monotonic() < deadline:
            time.sleep(0.005)


def _how(status: int | None) -> str:
    if status is not None and -status in set(signal.Signals):
        return f"by {signal.Signals(-status).name}"
    return f"with status {status}"
