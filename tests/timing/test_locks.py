"""The lock by which processes take turns on a GPU. Two locks on one path exclude each other as processes do."""

import contextlib
import fcntl
import os
import subprocess
import sys
import threading

import pytest

from disttune.timing import locks
from disttune.timing.locks import ProcessLock

HOLD = "import fcntl, sys; f = open(sys.argv[1], 'w'); fcntl.flock(f, 2); print(flush=True); input()"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "gpu.lock"


class Polling:
    """The lock's clock, which moves only when a waiter sleeps. `meanwhile` runs at each such sleep."""

    def __init__(self):
        self.waited_s = 0.0
        self.meanwhile = lambda: None

    def monotonic(self):
        return self.waited_s

    def sleep(self, seconds):
        self.waited_s += seconds
        self.meanwhile()


@pytest.fixture(autouse=True)
def polling(monkeypatch):
    monkeypatch.setattr("disttune.timing.locks._POLL_S", 1)
    monkeypatch.setattr(locks, "time", polling := Polling())
    return polling


def is_held(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_it_is_held_until_the_outermost_exit(path, polling):
    turn, entered = ProcessLock(path), []

    def enter():
        with turn:
            entered.append(True)

    with turn:
        with turn:
            thread = threading.Thread(target=enter, daemon=True)
            thread.start()
            thread.join()
            assert entered and not polling.waited_s
        assert is_held(path)
    assert not is_held(path)


def test_it_dies_with_its_holder(path, polling, caplog):
    with subprocess.Popen([sys.executable, "-c", HOLD, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        polling.meanwhile = lambda: (holder.kill(), holder.wait())
        with ProcessLock(path):
            assert polling.waited_s == 1 and is_held(path)
    assert not caplog.records


def test_a_stuck_holder_costs_one_wait_and_one_warning(path, polling, caplog):
    waiter = ProcessLock(path, wait_s=8)
    with ProcessLock(path):
        for _ in range(20):
            with waiter:
                pass
        assert polling.waited_s == 8
    assert len(caplog.records) == 1
    with waiter:
        assert is_held(path)
    assert not is_held(path)


def test_other_users_can_open_it_whatever_the_umask(path):
    previous = os.umask(0o077)
    try:
        with ProcessLock(path):
            assert path.stat().st_mode & 0o666 == 0o666
    finally:
        os.umask(previous)


def test_timing_goes_on_where_the_lock_cannot_be_made(tmp_path, caplog):
    turn = ProcessLock(tmp_path / "missing" / "gpu.lock")
    for _ in range(2):
        with turn:
            pass
    assert caplog.text.count("Can't take turns") == 1


def test_untimed_work_keeps_clear_of_timing_but_not_of_other_untimed_work(path, polling, caplog):
    with contextlib.ExitStack() as untimed:
        for _ in range(2):
            untimed.enter_context(ProcessLock(path, wait_s=0).shared())
        polling.meanwhile = untimed.close
        with ProcessLock(path):
            assert polling.waited_s == 1
    assert not caplog.records


def test_it_locks_where_an_exclusive_lock_needs_a_file_that_is_open_for_writing(path, monkeypatch, caplog):
    monkeypatch.setattr(fcntl, "flock", fcntl.lockf)  # what Linux makes of it on NFS
    for _ in ("a new file", "an existing one"):
        with ProcessLock(path):
            assert path.exists()
    assert not caplog.records


def test_it_locks_a_file_that_this_user_may_only_read(path, monkeypatch):
    path.touch(0o444)
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write any file
    with ProcessLock(path):
        assert is_held(path)
