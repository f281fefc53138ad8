"""Real processes that save to one file, and get killed."""

import os
import random
import select
import signal
import subprocess
import sys
import time

import pytest

from disttune.cache import CacheError, CacheWriter, read_cache, save_entries, sidecars
from tests.cache.job import SAVES
from tests.cache.samples import ROOT, make_entry, names_in

TIMEOUT_S = 60


class Job(subprocess.Popen):
    def next_line(self):
        assert select.select([self.stdout], [], [], TIMEOUT_S)[0], "the job went silent"
        return self.stdout.readline().decode().strip()

    def go(self):
        assert self.next_line() == "ready"
        self.stdin.write(b"\n")
        return self

    def stop_at_random(self, rng, until):
        """Freeze the job at random moments, and leave it frozen at the first one where `until` holds."""
        for _ in range(500):
            time.sleep(rng.uniform(0, 0.02))
            self.send_signal(signal.SIGSTOP)
            assert os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED
            if until():
                return
            self.send_signal(signal.SIGCONT)
        pytest.fail("the job was never found at such a moment")

    def kill_and_wait(self):
        self.kill()
        self.wait(TIMEOUT_S)


@pytest.fixture
def start(path):
    jobs = []

    def start(mode, op, **options):
        command = [sys.executable, "-m", "tests.cache.job", mode, str(path), op]
        jobs.append(Job(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill_and_wait()
        job.stdin.close()
        job.stdout.close()


def stored(path):
    return {(entry.key.op, entry.key.shapes[0][0]) for entry in read_cache(path, strict=True)}


def test_four_jobs_save_and_one_is_killed_mid_write(path, start):
    victim, survivors = start("stall", "victim"), [start("finish", op) for op in "abc"]
    assert victim.go().next_line() == "mid-write"
    for job in survivors:
        job.go()
    assert len(sidecars.find(path, "tmp")) == 1
    with pytest.raises(CacheError, match="held the lock"):
        save_entries(path, [make_entry()], lock_timeout_s=0.1)
    victim.kill_and_wait()

    assert [job.wait(TIMEOUT_S) for job in survivors] == [0, 0, 0]
    assert stored(path) == {("victim", 0), ("victim", 1)} | {(op, size) for op in "abc" for size in range(SAVES)}
    assert names_in(path.parent) == [path.name]


def test_fifty_kills_at_random_moments_of_a_save(path, start, warnings):
    rng = random.Random(0)
    saved = {("linear", size) for size in range(20)}
    save_entries(path, [make_entry(size) for _, size in saved])
    lock = sidecars.beside(path, "lock")  # there only during a save
    upcoming = start("endless", "job0")
    for number in range(50):
        job, upcoming = upcoming.go(), start("endless", f"job{number + 1}")
        finished = [job.next_line()]
        job.stop_at_random(rng, until=lock.exists)
        job.kill_and_wait()
        assert lock.exists(), "the kill missed the save"
        finished += job.stdout.read().split()
        saved |= {(f"job{number}", int(size)) for size in finished}

        assert stored(path) >= saved
        if number % 2:  # otherwise the next job meets the debris
            save_entries(path, [])
            assert names_in(path.parent) == [path.name]
    assert stored(path) >= saved
    assert warnings == []


def test_a_child_that_outlives_a_killed_job_holds_none_of_its_locks(path, start):
    child_end, our_end = os.pipe()
    try:
        job = start("stall-with-child", "victim", pass_fds=[child_end], env=os.environ | {"CHILD_PIPE": str(child_end)})
        assert {job.go().next_line(), job.next_line()} == {"child", "mid-write"}
        job.kill_and_wait()
        assert CacheWriter(path, owns_file=False).leftovers() == [make_entry(1, "victim")]
        save_entries(path, [])
        assert names_in(path.parent) == [path.name]
    finally:
        os.close(child_end)
        os.close(our_end)  # ends the child


def test_without_locks_a_writer_is_dead_when_its_process_is(path, start, no_locks):
    job = start("stall", "victim").go()
    assert job.next_line() == "mid-write"
    assert CacheWriter(path, owns_file=False).leftovers() == []
    job.kill_and_wait()
    save_entries(path, [])
    assert stored(path) == {("victim", 0), ("victim", 1)}
    assert names_in(path.parent) == [path.name]
