"""Starts the command under each launcher, and reads what it leaves."""

import json
import sys
import textwrap
import time
from pathlib import Path

import pytest

from disttune.cache import read_cache
from tests.launch import jobs

CACHE = "disttune-cache.json"
HEADER = "import os, signal, sys, time\nimport torch\nimport disttune\nfrom tests.cli.job.ops import *\n"


def command(launcher, *arguments, ranks=2):
    tune = ["-m", "disttune.tune"]
    if launcher == "mpirun":
        pytest.importorskip("mpi4py")
        if not (mpirun := Path(sys.executable).with_name("mpirun")).exists():
            pytest.skip("needs the mpich extra")
        return [mpirun, "-n", str(ranks), sys.executable, *tune, *arguments]
    if launcher == "torchrun":
        meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", *meeting, "--nproc-per-node", str(ranks)]
        return [*torchrun, *tune, *arguments]
    return [sys.executable, *tune, *(["-n", str(ranks)] if launcher == "-n" else []), *arguments]


def write_script(folder, body, name="job.py"):
    (folder / name).write_text(HEADER + textwrap.dedent(body))
    return name


def take_reports(folder):
    paths = sorted(folder.glob("rank*.report"))
    reports = [json.loads(path.read_text()) for path in paths]
    for path in paths:
        path.unlink()
    return reports


def saved_ops(path):
    return sorted(entry.key.op for entry in read_cache(path))


def messages(output):
    """The command's own lines, less the progress bar."""
    lines = [line.removeprefix("disttune: ") for line in output.splitlines() if line.startswith("disttune: ")]
    return [line for line in lines if " buckets, " not in line and not line.startswith("tune_module routes")]


def wait_until(condition, what):
    deadline = time.monotonic() + jobs.TIMEOUT_S / 3
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)


def is_running(pid):
    try:
        # An orphan stays a zombie where nothing reaps it, as in a container.
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def assert_gone(pids):
    assert pids
    wait_until(lambda: not any(map(is_running, pids)), f"processes {pids} had ended")
