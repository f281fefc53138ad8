"""The lock by which processes take turns on a GPU. Two `Turn`s on one path exclude each other as processes do."""

import os
import subprocess
import sys
import threading
import time

import pytest

from disttune.timing.turns import Turn

HOLD = "import fcntl, sys, time; f = open(sys.argv[1], 'w'); fcntl.flock(f, 2); print(flush=True); time.sleep(30)"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "gpu.lock"


def enter_in_thread(turn):
    entered = threading.Event()

    def enter():
        with turn:
            entered.set()

    threading.Thread(target=enter, daemon=True).start()
    return entered


def test_it_is_held_until_the_outermost_exit(path):
    turn = Turn(path)
    with turn:
        with turn:
            assert enter_in_thread(turn).wait(5)
        rival = enter_in_thread(Turn(path))
        assert not rival.wait(0.1)
    assert rival.wait(5)


def test_it_dies_with_its_holder(path, caplog):
    with subprocess.Popen([sys.executable, "-c", HOLD, path], stdout=subprocess.PIPE) as holder:
        try:
            holder.stdout.readline()
            waiter = enter_in_thread(Turn(path))
            assert not waiter.wait(0.1)
        finally:
            holder.kill()
    assert waiter.wait(5)
    assert not caplog.records


def test_a_stuck_holder_costs_one_wait_and_one_warning(path, caplog):
    waiter = Turn(path, wait_s=0.2)
    with Turn(path):
        start = time.monotonic()
        for _ in range(20):
            with waiter:
                pass
        assert 0.2 <= time.monotonic() - start < 2
    assert len(caplog.records) == 1
    with waiter:
        rival = enter_in_thread(Turn(path))
        assert not rival.wait(0.1)
    assert rival.wait(5)


def test_other_users_can_open_it_whatever_the_umask(path):
    previous = os.umask(0o077)
    try:
        with Turn(path):
            assert path.stat().st_mode & 0o444 == 0o444
    finally:
        os.umask(previous)


def test_timing_goes_on_where_the_lock_cannot_be_made(tmp_path, caplog):
    turn = Turn(tmp_path / "missing" / "gpu.lock")
    for _ in range(2):
        with turn:
            pass
    assert caplog.text.count("Can't take turns") == 1


def test_untimed_work_keeps_clear_of_timing_but_not_of_other_untimed_work(path, caplog):
    with Turn(path).shared(), Turn(path, wait_s=0).shared():
        rival = enter_in_thread(Turn(path))
        assert not rival.wait(0.1)
    assert rival.wait(5) and not caplog.records
