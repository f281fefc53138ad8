"""The processes that compile while the program goes on, here with jobs that only leave traces."""

import fcntl
import os
import signal
import subprocess
import sys
import time

import pytest

from disttune.timing import compile_pool
from disttune.timing.claims import try_claim
from disttune.timing.compile_pool import CompilePool, Job
from tests.isolation.processes import ENVIRONMENT, is_running, wait_until


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Its pools have two cores of their own."""
    monkeypatch.setattr(compile_pool, "compile_cores", lambda: [f"{tmp_path} {n}" for n in range(2)])
    pools = []
    yield lambda urgent, others: pools.append(CompilePool(urgent, others, lambda: None)) or pools[-1]
    for pool in pools:
        pool.close()


def job(folder, name, then=lambda: None):
    def run():
        (folder / f"{name}.{os.getpid()}").touch()
        then()

    return Job(f"{folder} {name}", run)


def started(folder):
    return sorted(path.stem for path in folder.iterdir())


def forever():
    time.sleep(60)


def test_a_job_that_raises_or_crashes_stops_no_other(start, tmp_path):
    ends = {"a": lambda: 1 / 0, "b": lambda: os.kill(os.getpid(), 9), "c": sys.exit, "d": int, "e": int}
    start([], [job(tmp_path, name, end) for name, end in ends.items()])
    wait_until(lambda: started(tmp_path) == list(ends))


def test_pools_share_the_cores_and_urgent_jobs_need_none(start, tmp_path):
    first = start([], [job(tmp_path, name, forever) for name in "abc"])
    wait_until(lambda: started(tmp_path) == ["a", "b"])
    start([job(tmp_path, "urgent")], [job(tmp_path, "later")])
    wait_until(lambda: started(tmp_path) == ["a", "b", "urgent"])
    first.close()
    wait_until(lambda: not any(is_running(path.suffix[1:]) for path in tmp_path.glob("[ab].*")), 20)
    wait_until(lambda: started(tmp_path) == ["a", "b", "later", "urgent"])


def test_what_another_process_is_compiling_is_skipped(start, tmp_path):
    taken, *free = (job(tmp_path, name) for name in "abc")
    with try_claim(taken.claim):
        start([], [taken, *free])
        wait_until(lambda: started(tmp_path) == ["b", "c"])


def test_it_holds_none_of_the_programs_locks(start, tmp_path):
    with (tmp_path / "lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        start([job(tmp_path, "a", forever)], [])
        wait_until(lambda: "a" in started(tmp_path))
    with (tmp_path / "lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_no_compiler_outlives_a_program_that_is_killed(tmp_path):
    script = f"""
import os, subprocess, time
from disttune.timing.compile_pool import CompilePool, Job
compiler = lambda: subprocess.run(["sh", "-c", "touch worker.$PPID compiler.$$; exec sleep 60"])
pool = CompilePool([Job("{tmp_path}", compiler)], [], int)
try:
    os.wait()
except ChildProcessError:  # they aren't the program's to wait for
    open("alone.0", "w")
time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=ENVIRONMENT) as program:
        try:
            wait_until(lambda: started(tmp_path) == ["alone", "compiler", "worker"])
        finally:
            program.send_signal(signal.SIGKILL)
        wait_until(lambda: not any(is_running(path.suffix[1:]) for path in tmp_path.iterdir()), 20)
