import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from disttune.timing import bench_local, host, messages

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(autouse=True)
def nothing_said_yet():
    messages._notices.clear()


@pytest.fixture
def no_cuda(monkeypatch):
    """Make a machine that has a GPU look like one that doesn't."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)


class Clock:
    """Time that passes only when a test says so."""

    def __init__(self):
        self.now_ns = 0
        self.log = []

    def step(self, name, microseconds=0):
        """Return a closure that logs its name and takes that long. A list gives the time of each call."""
        durations = iter(microseconds) if isinstance(microseconds, list) else None

        def run():
            self.log.append(name)
            self.now_ns += round(1e3 * (next(durations) if durations else microseconds))

        return run


@pytest.fixture
def clock(monkeypatch, no_cuda):
    clock = Clock()
    monkeypatch.setattr(host, "perf_counter_ns", lambda: clock.now_ns)
    monkeypatch.setattr(bench_local, "perf_counter", lambda: clock.now_ns / 1e9)
    return clock


@pytest.fixture
def run_python():
    """Run a script in fresh processes, which get their rank as an argument, and return what each printed."""

    def run(script, *args, ranks=1):
        environment = {
            **os.environ,
            "PYTHONPATH": f"{ROOT}{os.pathsep}{os.environ['PYTHONPATH']}",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        command = [sys.executable, "-c", textwrap.dedent(script)]
        processes = [
            subprocess.Popen([*command, str(rank), *map(str, args)], env=environment, stdout=subprocess.PIPE, text=True)
            for rank in range(ranks)
        ]
        try:
            outputs = [process.communicate(timeout=90)[0] for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.wait()
        assert [process.returncode for process in processes] == [0] * ranks
        return outputs

    return run
