"""Runs commands with a deadline, on loopback, and apart from any job that started the tests."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT_S = 180
_INHERITED = (
    "PMI",
    "OMPI_",
    "HYDRA",
    "MPI_LOCAL",
    "SLURM_",
    "DISTTUNE_",
    "MASTER_",
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
)


def environment(**changes):
    env = {name: value for name, value in os.environ.items() if not name.startswith(_INHERITED)}
    return env | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}",
        "PYTHON": sys.executable,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")])),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",  # "Nodes" on one host would take the same GPU, which NCCL refuses.
        "UCX_TLS": "self,sm",
        "HYDRA_IFACE": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        **{name: str(value) for name, value in changes.items()},
    }


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def started(command, cwd, env):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=cwd, env=env, text=True, start_new_session=True, **streams) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                # SIGTERM first: launchers put ranks in groups of their own, and only they can end those.
                os.killpg(process.pid, signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(10)
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def run_together(commands, cwd, *, status=0, **env):
    """Check that each command exits with `status`, and return their output."""
    outputs = []
    with ExitStack() as stack:
        processes = [stack.enter_context(started(command, cwd, environment(**env))) for command in commands]
        for process in processes:
            outputs.append(process.communicate(timeout=TIMEOUT_S)[0])
            assert process.returncode == status, outputs[-1]
    return "".join(outputs)


def run(command, cwd=ROOT, *, status=0, **env):
    return run_together([command], cwd, status=status, **env)
