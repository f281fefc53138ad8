"""Savers that no lock keeps apart, as on two hosts. Threads stand for them, each with a lock of its own."""

import contextlib
import errno
import fcntl
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from disttune.cache import CacheError, read_cache, revise, save_entries, sidecars, store, temporaries
from tests.cache.samples import make_entry, names_in

OURS, THEIRS = make_entry(1), make_entry(2)


@pytest.fixture(params=["no locks", "locks local to a host"])
def apart(request, monkeypatch):
    monkeypatch.setattr(store, "locked", lambda *_: contextlib.nullcontext())
    if request.param == "no locks":
        request.getfixturevalue("no_locks")
    else:
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)


SAVES = {
    "save": lambda path: save_entries(path, [OURS]),
    "revise": lambda path: revise(path, lambda stored: stored._replace(entries=[*stored.entries, OURS])),
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("step", [(store, "_read"), (store, "_render"), (os, "fsync"), (os, "replace")])
def test_a_saver_that_stalls_at_any_step_loses_nothing(path, apart, monkeypatch, step, save):
    monkeypatch.setattr(temporaries, "WAIT_S", 0)
    original = getattr(*step)

    def overtaken(*args):
        monkeypatch.setattr(*step, original)
        save_entries(path, [THEIRS])
        return original(*args)

    monkeypatch.setattr(*step, overtaken)
    SAVES[save](path)
    assert read_cache(path, strict=True) == [OURS, THEIRS]
    assert names_in(path.parent) == [path.name]


def test_many_savers_with_slow_renames_all_finish(path, apart, monkeypatch, warnings):
    def slow(*paths, replace=os.replace):
        time.sleep(0.003)
        replace(*paths)

    monkeypatch.setattr(os, "replace", slow)
    saved = [make_entry(size) for size in range(40)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda entry: save_entries(path, [entry]), saved, timeout=200))
    assert read_cache(path, strict=True) == saved
    assert names_in(path.parent) == [path.name] and warnings == []


def test_the_temporary_of_a_job_that_died_on_another_host_only_delays_a_save(path, no_locks, monkeypatch):
    sidecars.beside(path, "tmp-00000000-1-00000000").touch()
    with pytest.raises(CacheError, match="another job is still writing"):
        save_entries(path, [OURS], lock_timeout_s=0)
    monkeypatch.setattr(temporaries, "WAIT_S", 0.01)
    save_entries(path, [OURS])
    assert read_cache(path) == [OURS] and names_in(path.parent) == [path.name]


def test_a_temporary_that_another_nfs_client_removed_is_written_again(path, monkeypatch):
    def stale(fd, fsync=os.fsync):
        monkeypatch.setattr(os, "fsync", fsync)
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(os, "fsync", stale)
    save_entries(path, [OURS])
    assert read_cache(path) == [OURS]
