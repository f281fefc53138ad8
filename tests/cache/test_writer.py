import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from disttune.cache import CacheError, CacheWriter, read_cache, save_entries, sidecars
from disttune.cache import writer as writer_module
from disttune.cache.locks import locked
from tests.cache.samples import make_entry, names_in

A, B, C = (make_entry(size) for size in (1, 2, 4))


def in_main_file(path):
    return path.read_text().count('"tuning_id"')


def closed_journal(path, *entries):
    before = sidecars.find(path, "journal")
    writer = CacheWriter(path, owns_file=False)
    writer.add(entries)
    writer.close()
    (journal,) = set(sidecars.find(path, "journal")) - set(before)
    return journal


def test_an_idle_writer_makes_nothing(path):
    writer = CacheWriter(path, owns_file=True)
    writer.add([])
    assert writer.leftovers() == []
    writer.save([])
    writer.close()
    assert names_in(path.parent) == []


def test_the_owner_saves_at_once_and_then_journals(path, monkeypatch):
    monkeypatch.setattr(writer_module, "monotonic", lambda: 0.0)
    writer = CacheWriter(path, owns_file=True)
    writer.add([A])
    writer.add([B])
    assert in_main_file(path) == 1
    assert read_cache(path) == [A, B]
    writer.save([C])
    assert in_main_file(path) == 3
    assert names_in(path.parent) == [path.name]


def test_saving_takes_a_small_share_of_the_time(path, monkeypatch):
    now = saving = 0.0
    saved = []

    def slow_save(path, entries, **options):
        nonlocal now, saving
        saved.extend(entries)
        now += 0.002 * len(saved)
        saving += 0.002 * len(saved)

    monkeypatch.setattr(writer_module, "monotonic", lambda: now)
    monkeypatch.setattr(writer_module, "save_entries", slow_save)
    writer = CacheWriter(path, owns_file=True)
    for size in range(2000):
        now += 0.1
        writer.add([make_entry(size)])
    writer.close()
    assert len(saved) > 1000
    assert saving / now < 0.05


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_save_absorbs_all_journals_and_removes_the_closed_ones(path, request, has_locks):
    if not has_locks:
        request.getfixturevalue("no_locks")
    closed = closed_journal(path, A)
    live = CacheWriter(path, owns_file=False)
    live.add([B])
    assert not path.exists()
    save_entries(path, [])
    assert in_main_file(path) == 2
    assert not closed.exists()
    assert len(sidecars.find(path, "journal")) == 1
    live.discard()
    assert names_in(path.parent) == [path.name]


def test_leftovers_come_from_ended_runs_and_discard_removes_only_those_reported(path):
    path.write_text("{}")  # reading this would raise
    closed_journal(path, A)
    live, writer = CacheWriter(path, owns_file=False), CacheWriter(path, owns_file=False)
    live.add([B])
    writer.add([C])
    assert writer.leftovers() == [A]
    live.close()
    writer.discard()
    writer.discard()
    assert writer.leftovers() == [B]


def test_another_cache_in_the_folder_keeps_its_journals(path):
    other = path.with_name(path.name + ".journal")
    closed_journal(other, A)
    save_entries(path, [B])
    assert (read_cache(path), read_cache(other)) == ([B], [A])


def test_a_torn_last_line_is_ignored_quietly(path, warnings):
    journal = closed_journal(path, A, B)
    data = journal.read_bytes()
    end_of_first = data.index(b"\n", data.index(b"linear-1")) + 1
    for cut in 0, 9, end_of_first - 20, end_of_first, end_of_first + 20:
        journal.write_bytes(data[:cut])
        assert read_cache(path) == ([A] if cut >= end_of_first else [])
    assert warnings == []


def test_a_bad_line_is_named_and_skipped(path, warnings):
    journal = closed_journal(path, A, B)
    journal.write_bytes(journal.read_bytes().replace(b"linear-1", b"\xff"))
    assert read_cache(path) == [B]
    assert len(warnings) == 1 and "line 2" in warnings[0]


def test_a_newer_journal_is_left_alone(path, warnings):
    journal = closed_journal(path, A)
    journal.write_text(journal.read_text().replace('"format_version": 1', '"format_version": 2'))
    save_entries(path, [B])
    assert read_cache(path) == [B]
    assert journal.exists()
    assert len(warnings) == 1 and "format version" in warnings[0]


def test_a_journal_that_was_removed_is_started_again(path):
    writer = CacheWriter(path, owns_file=False)
    writer.add([A])
    sidecars.find(path, "journal")[0].unlink()
    writer.add([B])
    assert read_cache(path) == [B]
    writer.close()


def test_a_full_disk_warns_once_and_loses_nothing(path, warnings, monkeypatch):
    write = os.write

    def full(fd, data):
        write(fd, data[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    writer = CacheWriter(path, owns_file=False)
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", full)
        writer.add([A])
        writer.add([B])
    writer.add([C])
    assert read_cache(path) == [C]
    writer.save([])
    assert read_cache(path) == [A, B, C]
    assert len(warnings) == 1 and "No space left" in warnings[0]


def test_a_failed_save_keeps_the_journal(path, warnings):
    path.write_text("{}")
    writer = CacheWriter(path, owns_file=True)
    writer.add([A])
    assert len(warnings) == 1 and "not a disttune cache" in warnings[0]
    with pytest.raises(CacheError):
        writer.save([])
    writer.close()
    path.unlink()
    assert read_cache(path) == [A]


def test_a_busy_lock_does_not_hold_up_tuning(path, warnings):
    writer = CacheWriter(path, owns_file=True)
    with locked(path, sidecars.beside(path, "lock"), 1):
        writer.add([A])
    assert not path.exists()
    writer.save([])
    assert read_cache(path) == [A]
    assert warnings == []


def test_threads_share_a_writer(path):
    entries = [make_entry(size) for size in range(100)]
    writer = CacheWriter(path, owns_file=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda entry: writer.add([entry]), entries, timeout=60))
    assert sorted(read_cache(path)) == entries
    writer.close()


def test_a_change_of_directory_does_not_move_the_file(tmp_path, path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer = CacheWriter(path.name, owns_file=True)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    writer.save([A])
    assert read_cache(path) == [A]
